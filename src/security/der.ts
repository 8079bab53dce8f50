// Reads DER, for the parts of certificates and revocation lists that Node does not show.

export interface Value {
  readonly tag: number;
  readonly body: Buffer;
}

/** The values that lie side by side in `bytes`. None, if their framing is broken. */
export function split(bytes: Buffer | undefined): Value[] {
  const values: Value[] = [];
  for (let at = 0; bytes && at < bytes.length;) {
    const [tag = 0, first = 0x80] = bytes.subarray(at, at + 2);
    const digits = first < 0x80 ? 0 : first - 0x80;
    const start = at + 2 + digits;
    if ((tag & 0x1f) === 0x1f || first === 0x80 || digits > 4 || start > bytes.length) return [];
    at = start + (digits ? bytes.readUIntBE(start - digits, digits) : first);
    if (at > bytes.length) return [];
    values.push({ tag, body: bytes.subarray(start, at) });
  }
  return values;
}

/** The members of the one constructed value in `bytes`. */
export const membersOf = (bytes: Buffer | undefined): Value[] => split(split(bytes)[0]?.body);
