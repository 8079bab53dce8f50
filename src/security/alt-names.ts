// Reads a certificate's subject alternative names from its DER (RFC 5280, 4.2.1.6). Node offers
// them only as one line of text, in which a name may itself hold commas and quotes.
import { SocketAddress } from 'node:net';
import type { SanType } from '../resources/model/tls';

export interface AltName {
  readonly type: SanType;
  readonly value: string;
  /** For `OTHER_NAME`. */
  readonly oid?: string;
}

interface Value {
  readonly tag: number;
  readonly body: Buffer;
}

const EXTENSIONS = 0xa3;
const OTHER_NAME = 0xa0;
const IP_ADDRESS = 0x87;
const TEXT_TYPES: Readonly<Record<number, SanType>> = { 0x81: 'EMAIL', 0x82: 'DNS', 0x86: 'URI' };
/** UTF8String, PrintableString and IA5String. */
const STRING_TAGS = [0x0c, 0x13, 0x16];
/** 2.5.29.17 */
const SUBJECT_ALT_NAME = Buffer.from([0x55, 0x1d, 0x11]);
const MAX_OID_BYTES = 256;

/** The values that lie side by side in `bytes`. None, if their framing is broken. */
function split(bytes: Buffer | undefined): Value[] {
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
const membersOf = (bytes: Buffer | undefined): Value[] => split(split(bytes)[0]?.body);

function formatOid(bytes: Buffer): string {
  const arcs: bigint[] = [];
  let arc = 0n;
  for (const byte of bytes) {
    arc = (arc << 7n) | BigInt(byte & 0x7f);
    if (byte >= 0x80) continue;
    arcs.push(arc);
    arc = 0n;
  }
  const [packed = 0n, ...rest] = arcs;
  const first = packed < 80n ? packed / 40n : 2n;
  return [first, packed - first * 40n, ...rest].join('.');
}

function readName({ tag, body }: Value): AltName | undefined {
  const type = TEXT_TYPES[tag];
  if (type) return { type, value: body.toString('latin1') };
  if (tag === IP_ADDRESS && body.length === 4) return { type: 'IP_ADDRESS', value: body.join('.') };
  if (tag === IP_ADDRESS && body.length === 16) {
    const address = body.toString('hex').replace(/.{4}(?!$)/g, '$&:');
    return { type: 'IP_ADDRESS', value: new SocketAddress({ address, family: 'ipv6' }).address };
  }
  if (tag !== OTHER_NAME) return undefined;
  const [id, wrapper] = split(body);
  const [text] = split(wrapper?.body);
  if (!id || id.body.length > MAX_OID_BYTES || !text || !STRING_TAGS.includes(text.tag)) {
    return undefined;
  }
  return { type: 'OTHER_NAME', oid: formatOid(id.body), value: text.body.toString() };
}

/** A name that can't be read is left out, so it matches nothing. */
export function readAltNames(certificate: Buffer): AltName[] {
  const [signed] = membersOf(certificate);
  const extensions = split(signed?.body).find(({ tag }) => tag === EXTENSIONS);
  const extension = membersOf(extensions?.body)
    .map(({ body }) => split(body))
    .find(([id]) => id?.body.equals(SUBJECT_ALT_NAME));
  return membersOf(extension?.at(-1)?.body).flatMap(value => readName(value) ?? []);
}
