// What the generated codecs run on. This is the main path's only import of protobufjs.
import { isUtf8 } from 'node:buffer';
import { BufferReader, Writer } from 'protobufjs/minimal';
import { quote } from '../util/text';
import { asBuffer } from './scalars';

const MAX_DEPTH = 100;
/** An empty message is two bytes on the wire and a hundred in memory, so bytes are no limit. */
export const MAX_FIELDS = 2_000_000;
const MAX_SKIPPED = 100_000;
const KEY_TAG = 10;
/** Follows the path of a skipped setting that HTTP requests do use. */
export const FOR_GRPC = ' (for gRPC calls)';

/** The defaults of absent fields, which every message shares. */
export const NO_ITEMS: readonly never[] = Object.freeze([]);
export const NO_ENTRIES: Readonly<Record<string, never>> = Object.freeze(
  Object.create(null) as never,
);
export const NO_BYTES = Buffer.alloc(0);

export type Read<M> = (reader: MessageReader, end: number, message?: M) => M;

/** A field that was on the wire but has no decoder. */
export interface UnreadField {
  /** From the outermost message, spelt as in the schema. An undeclared field is `#number`. */
  path: string;
  /** Set if it is not safe to skip. */
  readonly problem: string | undefined;
}

export class MessageReader extends BufferReader {
  unread: UnreadField[] | undefined;
  private depth = 0;
  protected fields = 0;
  /** Counts those past the limit of `unread` too. */
  protected unreadFields = 0;
  private fieldStart = 0;

  /** Whether `unread` reached its limit, and leaves some out. */
  get isUnreadCut(): boolean {
    return this.unreadFields > (this.unread?.length ?? 0);
  }

  field(): number {
    if (++this.fields > MAX_FIELDS) throw new Error(`it is over the limit of ${MAX_FIELDS} fields`);
    this.fieldStart = this.pos;
    return this.tag();
  }

  /** protobufjs's builds short strings piece by piece, and decodes long ones with a TextDecoder. */
  override stringVerify(): string {
    const end = this.size() + this.pos;
    if (end > this.len) throw new RangeError('a string runs past the end of its message');
    const bytes = this.buf as Buffer;
    const text = bytes.toString(undefined, this.pos, end);
    if (text.includes('\ufffd') && !isUtf8(bytes.subarray(this.pos, end))) {
      throw new Error('a string is not valid UTF-8');
    }
    this.pos = end;
    return text;
  }

  /**
   * A message that appears twice is merged into `earlier`. `index` is -1 unless it is in a list.
   */
  nested<M>(read: Read<M>, name: string, index: number, earlier?: M | null): M {
    const before = this.unread?.length ?? 0;
    const outer = this.enter();
    const message = read(this, this.len, earlier ?? undefined);
    this.leave(outer);
    if (this.unread) this.prefix(before, index < 0 ? name : `${name}[${index}]`);
    return message;
  }

  /** Reads one entry into a map. Without a `zero`, the values are messages. */
  entry<V>(
    map: Record<string, V>,
    name: string,
    valueTag: number,
    read: Read<V>,
    zero?: V,
  ): Record<string, V> {
    const before = this.unread?.length ?? 0;
    const outer = this.enter();
    let key = '';
    let value = zero;
    while (this.pos < this.len) {
      const tag = this.field();
      if (tag === KEY_TAG) key = this.stringVerify();
      else if (tag !== valueTag) this.skipType(tag & 7, this.depth, tag >>> 3);
      else if (zero !== undefined) value = read(this, this.len);
      else {
        const entryEnd = this.enter();
        value = read(this, this.len, value);
        this.leave(entryEnd);
      }
    }
    this.leave(outer);
    if (this.unread) this.prefix(before, `${name}[${quote(key)}]`);
    const entries = map === NO_ENTRIES ? (Object.create(null) as typeof map) : map;
    entries[key] = value ?? read(this, this.pos);
    return entries;
  }

  packed<V>(list: V[], read: () => V): V[] {
    const items = list.length > 0 ? list : [];
    const outer = this.enter();
    while (this.pos < this.len) {
      if (++this.fields > MAX_FIELDS) this.field();
      items.push(read());
    }
    this.leave(outer);
    return items;
  }

  /**
   * `markers` lists the message's marker fields, as ` 2~unused 4=skipped 9!rejected`. It begins
   * with `!` if the message is strict. Being text, it costs nothing until it is needed.
   */
  skipField(tag: number, markers: string): void {
    const number = tag >>> 3;
    if (number === 0) throw new Error('invalid field number 0');
    this.skipType(tag & 7, this.depth, number);
    if (markers.includes(` ${number}~`)) return;
    const name = marked(markers, ` ${number}=`);
    const rejected = name ? undefined : marked(markers, ` ${number}!`);
    const isUnsafe = !name && markers.startsWith('!');
    const unknown = isUnsafe ? 'is an unknown field that is not safe to skip' : undefined;
    const problem = rejected ? 'is not supported' : unknown;
    this.note(name ?? rejected ?? `#${number}`, problem);
  }

  /**
   * As `skipField`, but keeps the bytes of one marked ` 5*name`, or ` 5+name` if only HTTP uses it.
   */
  deferField(tag: number, markers: string, kept: Uint8Array[]): Uint8Array[] {
    const number = tag >>> 3;
    const httpOnly = marked(markers, ` ${number}+`);
    if (!httpOnly && !marked(markers, ` ${number}*`)) {
      this.skipField(tag, markers);
      return kept;
    }
    this.skipType(tag & 7, this.depth, number);
    if (httpOnly) this.note(httpOnly + FOR_GRPC, undefined);
    return append(kept, this.buf.subarray(this.fieldStart, this.pos));
  }

  private note(path: string, problem: string | undefined): void {
    this.unreadFields++;
    const unread = (this.unread ??= []);
    // A path has a step for each level, so fewer deep ones are kept.
    const limit = MAX_SKIPPED / Math.max(1, this.depth / 4);
    if (problem && unread.length >= 2 * limit) {
      throw new Error('it has too many fields that are not supported');
    }
    // Each rejection fails its own part of the resource, so none may be dropped.
    if (problem || unread.length < limit) unread.push({ path, problem });
  }

  /** Narrows the reader to the next length-delimited field, and returns the end it had. */
  private enter(): number {
    const { len } = this;
    const end = this.size() + this.pos;
    if (end > len) throw new RangeError('a field runs past the end of its message');
    if (++this.depth > MAX_DEPTH) throw new Error(`it is nested over ${MAX_DEPTH} deep`);
    this.len = end;
    return len;
  }

  private leave(outerEnd: number): void {
    this.depth--;
    this.len = outerEnd;
  }

  private prefix(from: number, step: string): void {
    const { unread = [] } = this;
    for (let i = from, field = unread[i]; field; field = unread[++i]) {
      field.path = `${step}.${field.path}`;
    }
  }
}

function marked(markers: string, key: string): string | undefined {
  const start = markers.indexOf(key) + key.length;
  return start < key.length ? undefined : markers.slice(start, markers.indexOf(' ', start));
}

export function append<V>(list: V[], item: V): V[] {
  if (list.length === 0) return [item];
  list.push(item);
  return list;
}

/** Of a oneof's members, the last on the wire is the one that is set. */
export function choose(message: Record<string, unknown>, oneof: string, member: string): void {
  const previous = message[oneof] as string | undefined;
  if (previous && previous !== member) message[previous] = null;
  message[oneof] = member;
}

export function enumOf(values: Record<string, number>): Record<string, number | string> {
  const both: Record<string, number | string> = values;
  for (const [name, number] of Object.entries(values)) both[number] ??= name;
  return both;
}

export function decoder<M>(read: Read<M>): (input: Uint8Array | MessageReader) => M {
  return input => {
    const reader = input instanceof MessageReader ? input : new MessageReader(asBuffer(input));
    return read(reader, reader.len);
  };
}

/** A `capacity` in bytes saves copying a large message each time that it outgrows its buffer. */
export function encoder<M>(
  write: (message: M, writer: Writer) => Writer,
): (message: M, capacity?: number) => Writer {
  return (message, capacity) => {
    const writer = Writer.create();
    if (capacity) writer.buf = Buffer.allocUnsafe(capacity);
    return write(message, writer);
  };
}
