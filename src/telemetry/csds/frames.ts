// A protobuf message as a list of fields, which can be changed and joined again.
import { MAX_FIELDS, MessageReader } from '../../wire/runtime';

const LENGTH_DELIMITED = 2;
const START_GROUP = 3;

export interface Frame {
  readonly number: number;
  /** The whole field, with its tag. */
  readonly raw: Buffer;
  /** Set for a string, bytes, a message or a packed list. */
  readonly body: Buffer | undefined;
}

/** Undefined if the bytes are not a message, or hold a group, which proto3 never has. */
export function framesOf(bytes: Buffer): Frame[] | undefined {
  const reader = new MessageReader(bytes);
  const frames: Frame[] = [];
  try {
    while (reader.pos < reader.len) {
      const start = reader.pos;
      const tag = reader.tag();
      if (tag < 8 || (tag & 7) === START_GROUP || frames.length >= MAX_FIELDS) return undefined;
      let body: Buffer | undefined;
      if ((tag & 7) === LENGTH_DELIMITED) {
        const length = reader.size();
        body = bytes.subarray(reader.pos, reader.skip(length).pos);
      } else {
        reader.skipType(tag & 7);
      }
      frames.push({ number: tag >>> 3, raw: bytes.subarray(start, reader.pos), body });
    }
  } catch {
    return undefined;
  }
  return frames;
}

/** Of two, the last counts. */
export function textAt(frames: readonly Frame[], number: number): string {
  return frames.findLast(frame => frame.number === number)?.body?.toString() ?? '';
}

export function lengthDelimited(number: number, body: Buffer): Buffer {
  const head = [...varint(number * 8 + LENGTH_DELIMITED), ...varint(body.length)];
  return Buffer.concat([Buffer.from(head), body]);
}

function varint(value: number): number[] {
  return value < 128 ? [value] : [(value % 128) + 128, ...varint(Math.floor(value / 128))];
}
