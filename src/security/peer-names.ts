import { isIP, SocketAddress } from 'node:net';
import type { ExpectedServer, SanMatcher } from '../resources/model/tls';
import { matchesString } from '../resources/string-match';
import { listSome, quote } from '../util/text';
import { type AltName, readAltNames } from './alt-names';
import type { TlsMaterial } from './certificates';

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
