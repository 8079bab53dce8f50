// Reads parts of a message without decoding the rest.
import { MAX_FIELDS, MessageReader } from './runtime';
import { asBuffer } from './scalars';

const LENGTH_DELIMITED = 2;
const NAME_TAG = (1 << 3) | LENGTH_DELIMITED;

/** The string in field 1, which is where every Envoy resource keeps its name. */
export function readName(bytes: Uint8Array): string {
  const reader = new MessageReader(asBuffer(bytes));
  let name = '';
  try {
    // Of two names the last counts, as it does for the decoder.
    while (reader.pos < reader.len) {
      const tag = reader.field();
      if (tag === NAME_TAG) name = reader.stringVerify();
      else reader.skipType(tag & 7);
    }
  } catch (error) {
    // The decoder will meet the same fault, and can then report it under the name.
    if (!name) throw error;
  }
  return name;
}

/**
 * Parts a repeated message field from the rest of its message, so that a very long list can be
 * decoded a little at a time. `bounds` has the start and the end of each item in turn. Throws if the
 * framing is broken.
 */
export function splitRepeated(
  bytes: Buffer,
  fieldNumber: number,
): { rest: Buffer; bounds: number[] } {
  const wanted = (fieldNumber << 3) | LENGTH_DELIMITED;
  const reader = new MessageReader(bytes);
  const bounds: number[] = [];
  const others: Buffer[] = [];
  let restStart = 0;
  for (let count = 1; reader.pos < reader.len; count++) {
    if (count > MAX_FIELDS) throw new Error(`it has more than ${MAX_FIELDS} entries`);
    const start = reader.pos;
    const tag = reader.tag();
    if (tag !== wanted) {
      reader.skipType(tag & 7);
      continue;
    }
    if (restStart < start) others.push(bytes.subarray(restStart, start));
    const length = reader.size();
    bounds.push(reader.pos, (restStart = reader.skip(length).pos));
  }
  others.push(bytes.subarray(restStart));
  return { rest: Buffer.concat(others), bounds };
}
