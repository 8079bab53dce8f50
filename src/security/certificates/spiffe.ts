// Ties a peer's SPIFFE ID to the roots of its own trust domain.
import { X509Certificate } from 'node:crypto';
import type { DetailedPeerCertificate } from 'node:tls';
import type { BundleMap } from '../../resources/tls/bundle-map';
import { quote } from '../../util/text';
import { readAltNames } from '../peer-names';

const SPIFFE_ID = /^spiffe:\/\/([a-z0-9._-]{1,255})(?:\/(?!\.\.?(?:\/|$))[\w.-]+)+$/;
const MAX_ID_LENGTH = 2048;
const MAX_CHAIN_LENGTH = 16;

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
