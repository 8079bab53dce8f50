// Checks what a certificate authority has issued to us, so that a fault of its own shows here, and
// not at every peer.
import { X509Certificate } from 'node:crypto';
import { type OwnCertificate, parseKeyPair } from '../../resources/tls/pem';
import type { Secret } from '../../util/secret';
import { quote } from '../../util/text';

const MAX_CHAIN = 10;

export interface Issued {
  /** The certificates in DER or PEM, with the leaf first. */
  readonly chain: readonly (Uint8Array | string)[];
  /** The time is in milliseconds since 1970. */
  readonly validUntil?: number | undefined;
}

interface Expected {
  readonly key: Secret;
  readonly anchors: readonly X509Certificate[];
  /** Says whom a certificate, in DER, is for, unless that is us. */
  otherHolder(certificate: Buffer): string | undefined;
}

function parse(encoded: Uint8Array | string): X509Certificate {
  try {
    return new X509Certificate(encoded);
  } catch {
    throw new Error('the answer holds a certificate that is empty or damaged');
  }
}

const endOf = ({ validTo }: X509Certificate): number => Date.parse(validTo);

/** Finds the path to a trust anchor. Of issuers that would do, the longest-lived is taken. */
function pathOf(leaf: X509Certificate, others: X509Certificate[], anchors: Expected['anchors']) {
  const path = [leaf];
  for (let last = leaf; ;) {
    const issuerAmong = (candidates: readonly X509Certificate[]): X509Certificate | undefined =>
      candidates
        .filter(by => by.ca && last.checkIssued(by) && last.verify(by.publicKey))
        .sort((a, b) => endOf(b) - endOf(a))[0];
    const anchor = issuerAmong(anchors);
    if (anchor) return [...path, anchor];
    const issuer = issuerAmong(others.filter(other => !path.includes(other)));
    if (!issuer) {
      const by = quote(last.issuer ?? '');
      throw new Error(`the certificate does not lead to a trust anchor: ${by} is not among them`);
    }
    path.push((last = issuer));
  }
}

/** Throws unless the chain is trusted, valid now, and for our name and key. */
export function verify({ chain, validUntil = Infinity }: Issued, ours: Expected): OwnCertificate {
  if (chain.length > MAX_CHAIN) {
    throw new Error(
      `the answer holds ${chain.length} certificates, above the limit of ${MAX_CHAIN}`,
    );
  }
  const [leaf, ...others] = chain.map(parse);
  if (!leaf) throw new Error('the answer holds no certificate');
  const holder = ours.otherHolder(leaf.raw);
  if (holder) throw new Error(`the certificate that was issued is for ${holder}`);
  const path = pathOf(leaf, others, ours.anchors);
  const startsAt = Math.max(...path.map(({ validFrom }) => Date.parse(validFrom)));
  const expiresAt = Math.min(validUntil, ...path.map(endOf));
  const subject = "the certificate that was issued, or its CA's,";
  if (!(expiresAt > Date.now())) {
    throw new Error(`${subject} expired at ${new Date(expiresAt).toJSON()}`);
  }
  if (startsAt > Date.now()) {
    throw new Error(
      `${subject} is not valid until ${new Date(startsAt).toJSON()}; check the clocks`,
    );
  }
  const own = parseKeyPair(
    { label: 'the certificate that was issued', text: path.slice(0, -1).join('') },
    { label: 'our key', text: ours.key.reveal() },
  );
  return { ...own, expiresAt };
}
