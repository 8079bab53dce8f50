/** A 64-bit field as protobufjs decodes it. */
export type Int64 = number | { toNumber(): number; toString(): string };

export function toNumber(value: Int64): number {
  return typeof value === 'number' ? value : value.toNumber();
}

export function toMilliseconds(duration: { seconds: Int64; nanos: number }): number {
  return toNumber(duration.seconds) * 1000 + duration.nanos / 1e6;
}

/** A view of the same memory, not a copy. */
export function asBuffer(bytes: Uint8Array): Buffer {
  if (Buffer.isBuffer(bytes)) return bytes;
  // An absent `bytes` field decodes as an empty array, which has no memory behind it.
  return bytes.length ? Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length) : Buffer.alloc(0);
}

/** The message name in a type URL. What precedes the last slash carries no meaning. */
export function typeNameOf(typeUrl: string): string {
  return typeUrl.slice(typeUrl.lastIndexOf('/') + 1);
}
