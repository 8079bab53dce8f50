import { BufferReader, Reader } from 'protobufjs/minimal';
import { quote, snakeCase } from '../util/text';
import { asBuffer } from './scalars';

export interface Decoder<M> {
  decode(reader: Reader): M;
}

/** What the generator attaches to a message's class, from the markers of proto/mesh.proto. */
interface UnreadFields {
  readonly strict: boolean;
  readonly skipped: Readonly<Record<number, string | undefined>>;
  readonly rejected: Readonly<Record<number, string | undefined>>;
}

interface Message {
  readonly $unknowns?: readonly Uint8Array[];
  readonly constructor: { readonly unread?: UnreadFields };
}

/** Told of each field that was on the wire but has no decoder. */
export interface UnreadListener {
  skip(path: string): void;
  reject(path: string, problem: string): void;
}

/** An empty message is two bytes on the wire and a hundred in memory, so bytes are no limit. */
const MAX_FIELDS = 2_000_000;

class WatchfulReader extends BufferReader {
  override discardUnknown = false;
  sawUnread = false;
  private fields = 0;

  override tag(): number {
    if (++this.fields > MAX_FIELDS) throw new Error(`it is over the limit of ${MAX_FIELDS} fields`);
    return super.tag();
  }

  override skipType(wireType: number, depth?: number, fieldNumber?: number): Reader {
    this.sawUnread = true;
    return super.skipType(wireType, depth, fieldNumber);
  }
}

/** Decodes a message. `unread` is true if `reportUnread` would find anything in it. */
export function decode<M>(decoder: Decoder<M>, bytes: Uint8Array): { message: M; unread: boolean } {
  const reader = new WatchfulReader(asBuffer(bytes));
  return { message: decoder.decode(reader), unread: reader.sawUnread };
}

/** Reports every unread field of a decoded message, by its path from that message. */
export function reportUnread(message: object, listener: UnreadListener, prefix = ''): void {
  const { $unknowns = [], constructor } = message as Message;
  const { strict, skipped, rejected } = constructor.unread ?? {};
  for (const field of $unknowns) {
    const number = Reader.create(field).uint32() >>> 3;
    const rejectedName = rejected?.[number];
    const skippedName = skipped?.[number];
    if (rejectedName) listener.reject(prefix + rejectedName, 'is not supported');
    else if (skippedName) listener.skip(prefix + skippedName);
    else if (!strict) listener.skip(`${prefix}#${number}`);
    else listener.reject(`${prefix}#${number}`, 'is an unknown field that is not safe to skip');
  }
  for (const [name, value] of Object.entries(message)) {
    if (!isComposite(value)) continue;
    const path = prefix + snakeCase(name);
    if (Array.isArray(value)) {
      value.forEach((item: unknown, index) => {
        if (isComposite(item)) reportUnread(item, listener, `${path}[${index}].`);
      });
    } else if (Object.getPrototypeOf(value) === Object.prototype) {
      for (const [key, item] of Object.entries(value)) {
        if (isComposite(item)) reportUnread(item, listener, `${path}[${quote(key)}].`);
      }
    } else {
      reportUnread(value, listener, `${path}.`);
    }
  }
}

function isComposite(value: unknown): value is object {
  return typeof value === 'object' && value !== null && !ArrayBuffer.isView(value);
}
