import { isIP, SocketAddress } from 'node:net';
import { matchesString } from '../resources/matchers';
import type { ExpectedServer, SanMatcher, SanType } from '../resources/model/tls';
import { listSome, quote } from '../util/text';
import type { TlsMaterial } from './certificates';
import { membersOf, split, type Value } from './der';

const EXTENSIONS = 0xa3;
const OTHER_NAME = 0xa0;
const IP_ADDRESS = 0x87;
const TEXT_TYPES: Readonly<Record<number, SanType>> = { 0x81: 'EMAIL', 0x82: 'DNS', 0x86: 'URI' };
/** UTF8String, PrintableString and IA5String. */
const STRING_TAGS = [0x0c, 0x13, 0x16];
/** 2.5.29.17 */
const SUBJECT_ALT_NAME = Buffer.from([0x55, 0x1d, 0x11]);
const MAX_OID_BYTES = 256;

/** A certificate's `*` stands for one whole label, and only the first (gRFC A29). */
function coversHost(pattern: string, host: string): boolean {
  const normalize = (text: string): string => text.toLowerCase().replace(/\.$/, '');
  const [name, wanted] = [normalize(pattern), normalize(host)];
  if (name === wanted) return true;
  const dot = wanted.indexOf('.');
  return dot > 0 && name === `*${wanted.slice(dot)}`;
}

function matchesName({ type, oid, matcher }: SanMatcher, name: AltName): boolean {
  if ((type && type !== name.type) || oid !== name.oid || !name.value) return false;
  if (name.type === 'DNS' && matcher.kind === 'exact') return coversHost(name.value, matcher.value);
  return matchesString(matcher, name.value);
}

/** Why a certificate, in DER, is not one that `matchers` accept. With none, any is accepted. */
export function checkPeerNames(
  certificate: Buffer,
  matchers: readonly SanMatcher[],
): Error | undefined {
  if (matchers.length === 0) return undefined;
  const names = readAltNames(certificate);
  if (matchers.some(matcher => names.some(name => matchesName(matcher, name)))) return undefined;
  const found = listSome(names, ({ type, value }) => `${type} ${quote(value)}`) || 'none';
  const expected = listSome(matchers, describeMatcher);
  return new Error(
    `the peer's certificate has no accepted subject alternative name; it has ${found}; expected ${expected}`,
  );
}

/** Why a certificate, in DER, is not that of the server that was wanted at `address`. */
export function checkServerNames(
  certificate: Buffer,
  { names, hosts, verifiesHost }: ExpectedServer,
  { checksNames, isPublic }: Partial<Pick<TlsMaterial, 'checksNames' | 'isPublic'>>,
  address: string,
): Error | undefined {
  const isMatched = names.length > 0 || checksNames;
  // Anyone can get a certificate from public roots, so they alone prove nothing.
  const needsHost = verifiesHost === 'always' || (!isMatched && (verifiesHost ?? isPublic));
  const mismatch = checkPeerNames(certificate, names);
  if (mismatch || !needsHost) return mismatch;
  return checkPeerNames(certificate, (hosts ?? [address]).map(hostMatcher));
}

function hostMatcher(host: string): SanMatcher {
  const version = isIP(host);
  // An IPv6 address has many spellings.
  const value = version === 6 ? new SocketAddress({ address: host, family: 'ipv6' }).address : host;
  return {
    type: version ? 'IP_ADDRESS' : 'DNS',
    matcher: { kind: 'exact', value, ignoreCase: false },
  };
}

function describeMatcher({ type, matcher }: SanMatcher): string {
  const text = quote(matcher.kind === 'regex' ? matcher.regex.source : matcher.value);
  return [type, matcher.kind !== 'exact' && matcher.kind, text].filter(Boolean).join(' ');
}

export interface AltName {
  readonly type: SanType;
  readonly value: string;
  /** Only an `OTHER_NAME` has one. */
  readonly oid?: string;
}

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

/**
 * Reads a certificate's subject alternative names from its DER (RFC 5280, 4.2.1.6). Node offers
 * them only as one line of text, in which a name may itself hold commas and quotes. A name that
 * cannot be read is left out, so it matches nothing.
 */
export function readAltNames(certificate: Buffer): AltName[] {
  const [signed] = membersOf(certificate);
  const extensions = split(signed?.body).find(({ tag }) => tag === EXTENSIONS);
  const extension = membersOf(extensions?.body)
    .map(({ body }) => split(body))
    .find(([id]) => id?.body.equals(SUBJECT_ALT_NAME));
  return membersOf(extension?.at(-1)?.body).flatMap(value => readName(value) ?? []);
}
