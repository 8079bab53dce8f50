// Picks fields out of a message by number, whatever else is in it.
import { MAX_FIELDS, MessageReader } from './runtime';
import { asBuffer } from './scalars';

const LENGTH_DELIMITED = 2;

/**
 * Views of every message, string or bytes at the end of a path of field numbers. Where the framing
 * breaks, the rest of that message is left out.
 */
export function fieldsAt(bytes: Uint8Array, ...path: number[]): Buffer[] {
  return path.reduce(
    (messages, number) => messages.flatMap(message => fieldsOf(message, number)),
    [asBuffer(bytes)],
  );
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
  return scan(asBuffer(bytes), number << 3, reader => reader.bool()).at(-1) ?? false;
}

function fieldsOf(message: Buffer, number: number): Buffer[] {
  return scan(message, (number << 3) | LENGTH_DELIMITED, reader => {
    const length = reader.uint32();
    return message.subarray(reader.pos, reader.skip(length).pos);
  });
}

function scan<T>(message: Buffer, wanted: number, read: (reader: MessageReader) => T): T[] {
  const reader = new MessageReader(message);
  const found: T[] = [];
  try {
    for (let count = 0; reader.pos < reader.len && count < MAX_FIELDS; count++) {
      const tag = reader.uint32();
      if (tag === wanted) found.push(read(reader));
      else reader.skipType(tag & 7);
    }
  } catch {
    // Saying what is wrong with it is the decoder's job.
  }
  return found;
}
