// Holds a chain to revocation lists after a handshake that was made without them, or was resumed.
import type { DetailedPeerCertificate } from 'node:tls';
import { membersOf, split, type Value } from '../der';

const INTEGER = 0x02;
const SEQUENCE = 0x30;
const CERTIFICATE_VERSION = 0xa0;

/** The revoked serial numbers of each issuer that has a list. Both are in hexadecimal. */
type Revoked = ReadonlyMap<string, ReadonlySet<string>>;

const parsed = new WeakMap<readonly string[], Revoked>();

const hexOf = (value: Value | undefined): string => value?.body.toString('hex') ?? '';

/** The fields that are signed in a certificate or a list, less the version that may begin them. */
function signedFields(der: Buffer, versionTag: number): Value[] {
  const fields = split(membersOf(der)[0]?.body);
  return fields[0]?.tag === versionTag ? fields.slice(1) : fields;
}

/** The lists come with the roots, so their signatures would prove no more (RFC 5280, 5.1). */
function readLists(lists: readonly string[]): Revoked {
  const revoked = new Map<string, Set<string>>();
  for (const pem of lists) {
    const der = Buffer.from(pem.split('-----')[2] ?? '', 'base64');
    const [, issuer, ...rest] = signedFields(der, INTEGER);
    const serials = revoked.get(hexOf(issuer)) ?? new Set();
    const entries = split(rest.find(({ tag }) => tag === SEQUENCE)?.body);
    for (const { body } of entries) serials.add(hexOf(split(body)[0]));
    revoked.set(hexOf(issuer), serials);
  }
  return revoked;
}

/** Why `lists`, each in PEM, refuse a chain whose signatures have been checked, if they do. */
export function whyRevoked(
  peer: DetailedPeerCertificate,
  lists: readonly string[],
): string | undefined {
  let revoked = parsed.get(lists);
  if (!revoked) parsed.set(lists, (revoked = readLists(lists)));
  const seen = new Set<DetailedPeerCertificate>();
  let link: DetailedPeerCertificate | undefined = peer;
  for (; link && !seen.has(link); link = link.issuerCertificate) {
    seen.add(link);
    const [serial, , issuer] = signedFields(link.raw, CERTIFICATE_VERSION);
    const serials = revoked.get(hexOf(issuer));
    if (!serials && link === peer) return 'no revocation list covers it';
    if (serials?.has(hexOf(serial))) return 'it or an issuer of it has been revoked';
  }
  return undefined;
}
