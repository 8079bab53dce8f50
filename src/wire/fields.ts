// Picks fields out of a message by number, whatever else is in it.
import { MAX_FIELDS, MessageReader } from './runtime';
import { asBuffer } from './scalars';

const LENGTH_DELIMITED = 2;

/**
 * Views of every message, string or bytes at the end of a path of field numbers. Where the framing
 * breaks, the rest of that message is left out.
 */
export function fieldsAt(bytes: Uint8Array, ...path: number[]): Buffer[] {
  const found: Buffer[] = [];
  collect(new MessageReader(asBuffer(bytes)), path, 0, found);
  return found;
}

/** One reader serves for the whole path, since a view and a reader for each step would cost far more. */
function collect(reader: MessageReader, path: number[], depth: number, found: Buffer[]): void {
  const { len } = reader;
  const number = path[depth];
  if (number === undefined)
    return void found.push((reader.buf as Buffer).subarray(reader.pos, len));
  try {
    while (seek(reader, (number << 3) | LENGTH_DELIMITED)) {
      const length = reader.uint32();
      const start = reader.pos;
      const end = reader.skip(length).pos;
      reader.pos = start;
      reader.len = end;
      collect(reader, path, depth + 1, found);
      reader.pos = end;
      reader.len = len;
    }
  } catch {
    // Saying what is wrong with it is the decoder's job.
  }
}

/** Empty if it is not set. */
export function stringAt(bytes: Uint8Array, ...path: number[]): string {
  return (
    fieldsAt(bytes, ...path)
      .at(-1)
      ?.toString() ?? ''
  );
}

export function flagAt(bytes: Uint8Array, number: number): boolean {
  const reader = new MessageReader(asBuffer(bytes));
  let flag = false;
  try {
    while (seek(reader, number << 3)) flag = reader.bool();
  } catch {
    // As above, the decoder reports it.
  }
  return flag;
}

/** Moves past the next tag that is the one wanted, if there is one. Throws if the framing breaks. */
function seek(reader: MessageReader, wanted: number): boolean {
  while (reader.pos < reader.len) {
    const tag = reader.field();
    if (tag === wanted) return true;
    reader.skipType(tag & 7);
  }
  return false;
}

/** A valid message's bytes as Latin-1, less its fields with these numbers. */
export function textWithout(bytes: Uint8Array, ...numbers: number[]): string {
  const buffer = asBuffer(bytes);
  const reader = new MessageReader(buffer);
  let text = '';
  let keptFrom = 0;
  while (reader.pos < reader.len) {
    const start = reader.pos;
    const tag = reader.field();
    reader.skipType(tag & 7, 0, tag >>> 3);
    if (!numbers.includes(tag >>> 3)) continue;
    text += buffer.toString('latin1', keptFrom, start);
    keptFrom = reader.pos;
  }
  return text + buffer.toString('latin1', keptFrom);
}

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
