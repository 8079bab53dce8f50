// SPIFFE trust bundle maps (gRFC A87).
import { X509Certificate } from 'node:crypto';
import type { DetailedPeerCertificate } from 'node:tls';
import { isObject } from '../../util/collections';
import { parseDocument } from '../../util/document';
import { quote } from '../../util/text';
import { readAltNames } from '../peer-names';

/** The roots of each trust domain. */
export type BundleMap = ReadonlyMap<string, readonly X509Certificate[]>;

const TRUST_DOMAIN = /^[a-z0-9._-]{1,255}$/;
const SPIFFE_ID = /^spiffe:\/\/([a-z0-9._-]{1,255})(?:\/(?!\.\.?(?:\/|$))[\w.-]+)+$/;
const MAX_ID_LENGTH = 2048;
const MAX_CHAIN_LENGTH = 16;

function parseKey(key: unknown, path: string): X509Certificate[] {
  if (!isObject(key) || typeof key.use !== 'string') throw new Error(`has no ${path}.use`);
  // A bundle also carries the keys that sign JWTs.
  if (key.use !== 'x509-svid') return [];
  const [only, ...others] = Array.isArray(key.x5c) ? (key.x5c as unknown[]) : [];
  if (typeof only !== 'string' || others.length > 0) {
    throw new Error(`must have exactly one certificate in ${path}.x5c`);
  }
  try {
    return [new X509Certificate(Buffer.from(only, 'base64'))];
  } catch {
    throw new Error(`has a damaged certificate in ${path}.x5c`);
  }
}

/** One bad entry spoils the whole map. An empty map is valid, and trusts nobody. */
export function parseBundleMap(text: string): BundleMap {
  const document = parseDocument(text);
  const domains = isObject(document) ? document.trust_domains : undefined;
  if (!isObject(domains)) throw new Error('has no trust_domains object');
  return new Map(
    Object.entries(domains).map(([domain, bundle]) => {
      if (!TRUST_DOMAIN.test(domain))
        throw new Error(`has ${quote(domain)}, which is not a trust domain's name`);
      const path = `trust_domains[${quote(domain)}].keys`;
      if (!isObject(bundle) || !Array.isArray(bundle.keys))
        throw new Error(`has no list at ${path}`);
      return [domain, bundle.keys.flatMap((key, index) => parseKey(key, `${path}[${index}]`))];
    }),
  );
}

function hasSigned(issuer: X509Certificate, subject: X509Certificate): boolean {
  const now = Date.now();
  const isCurrent = Date.parse(issuer.validFrom) <= now && now <= Date.parse(issuer.validTo);
  return isCurrent && issuer.ca && subject.checkIssued(issuer) && subject.verify(issuer.publicKey);
}

/** Node links a chain by names alone, which the peer chooses, so each signature is checked. */
export function leadsTo(roots: readonly X509Certificate[], peer: DetailedPeerCertificate): boolean {
  let subject = new X509Certificate(peer.raw);
  if (roots.some(root => root.raw.equals(peer.raw))) return true;
  for (let link = peer, length = 0; length < MAX_CHAIN_LENGTH; length++) {
    if (roots.some(root => hasSigned(root, subject))) return true;
    const next = link.issuerCertificate as DetailedPeerCertificate | undefined;
    if (!next || next === link) return false;
    const issuer = new X509Certificate(next.raw);
    if (!hasSigned(issuer, subject)) return false;
    [link, subject] = [next, issuer];
  }
  return false;
}

/** OpenSSL has the roots of all domains at once, so it would let one vouch for another's peer. */
export function checkTrustDomain(
  peer: DetailedPeerCertificate,
  bundles: BundleMap,
): Error | undefined {
  const uris = readAltNames(peer.raw).filter(({ type }) => type === 'URI');
  const id = uris[0]?.value;
  if (id === undefined || uris.length > 1) {
    return new Error(
      `the peer's certificate has ${uris.length} URI names, and a SPIFFE certificate has one`,
    );
  }
  const domain = id.length <= MAX_ID_LENGTH ? SPIFFE_ID.exec(id)?.[1] : undefined;
  if (!domain) return new Error(`the peer's name ${quote(id)} is not a SPIFFE ID`);
  const roots = bundles.get(domain);
  if (!roots)
    return new Error(`the trust domain of the peer ${quote(id)} is not in the SPIFFE bundle map`);
  if (!new X509Certificate(peer.raw).ca && leadsTo(roots, peer)) return undefined;
  return new Error(`the certificate of ${quote(id)} is not a leaf issued by its own trust domain`);
}
