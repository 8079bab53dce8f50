import { X509Certificate } from 'node:crypto';
import { type OwnCertificate, parseKeyPair, parseRoots } from '../../resources/tls/pem';
import { parseToken } from '../../rpc/call-credentials';
import { ContextCache } from '../../security/certificates/files';
import { messageOf } from '../../util/errors';
import type { Secret } from '../../util/secret';
import { quote, truncate } from '../../util/text';
import { MIB, readTextFile } from '../../util/text-file';
import { io as answers } from '../../wire/generated/linkerd-identity';
import { io as requests } from '../../wire/generated/linkerd-requests';
import { toNumber } from '../../wire/scalars';
import { otherHolder } from './names';

const METHOD = '/io.linkerd.proxy.identity.Identity/Certify';
const MAX_CHAIN = 10;

export interface Certifier {
  call(method: string, request: Uint8Array): Promise<Uint8Array>;
}

/** The token is read for each call, because the kubelet replaces it. */
function readToken(path: string): string {
  try {
    return parseToken(readTextFile(path, MIB));
  } catch (cause) {
    throw new Error(`the token file ${quote(path)} ${messageOf(cause)}`, { cause });
  }
}

/** A controller may quote the token that it refuses, whole or cut short. */
function withoutToken(text: string, token: string): string {
  return truncate(text.replaceAll(token, '[token]'), 1000).replace(/[\w-]{16,}/g, word =>
    token.includes(word) ? '[token]' : word,
  );
}

/** Makes one `Certify` call. What it throws holds nothing of the token. */
export async function certify(
  controller: Certifier,
  { name, tokenFile }: { readonly name: string; readonly tokenFile: string },
  csr: Uint8Array,
): Promise<Issued> {
  const token = readToken(tokenFile);
  const request = requests.linkerd.proxy.identity.CertifyRequest.encode({
    identity: name,
    token: Buffer.from(token),
    certificateSigningRequest: csr,
  }).finish();
  const answer = await controller.call(METHOD, request).catch((error: unknown) => {
    throw new Error(withoutToken(messageOf(error), token));
  });
  try {
    const { leafCertificate, intermediateCertificates, validUntil } =
      answers.linkerd.proxy.identity.CertifyResponse.decode(answer);
    return {
      chain: [leafCertificate, ...intermediateCertificates],
      validUntil: validUntil ? toNumber(validUntil.seconds) * 1000 : undefined,
    };
  } catch (cause) {
    throw new Error(`the answer cannot be decoded (${messageOf(cause)})`, { cause });
  }
}

export interface Issued {
  /** The certificates in DER, with the leaf first. */
  readonly chain: readonly Uint8Array[];
  /** The time is in milliseconds since 1970. */
  readonly validUntil: number | undefined;
}

function parse(der: Uint8Array): X509Certificate {
  try {
    return new X509Certificate(der);
  } catch {
    throw new Error('the answer holds a certificate that is empty or damaged');
  }
}

const endOf = ({ validTo }: X509Certificate): number => Date.parse(validTo);

/** Finds the path to a trust anchor. Of issuers that would do, the longest-lived is taken. */
function pathOf(leaf: X509Certificate, others: X509Certificate[], anchors: Anchors) {
  const path = [leaf];
  for (let last = leaf; ;) {
    const issuerAmong = (candidates: readonly X509Certificate[]): X509Certificate | undefined =>
      candidates
        .filter(by => by.ca && last.checkIssued(by) && last.verify(by.publicKey))
        .sort((a, b) => endOf(b) - endOf(a))[0];
    const anchor = issuerAmong(anchors.certificates);
    if (anchor) return [...path, anchor];
    const issuer = issuerAmong(others.filter(other => !path.includes(other)));
    if (!issuer) {
      const by = quote(last.issuer ?? '');
      throw new Error(`the certificate does not lead to a trust anchor: ${by} is not among them`);
    }
    path.push((last = issuer));
  }
}

/**
 * Throws unless the chain is trusted, valid now, and for our name and key. A fault of the
 * controller's then shows here, and not at every peer.
 */
export function verify(
  { chain, validUntil = Infinity }: Issued,
  ours: { readonly name: string; readonly key: Secret; readonly anchors: Anchors },
): OwnCertificate {
  if (chain.length > MAX_CHAIN) {
    throw new Error(
      `the answer holds ${chain.length} certificates, above the limit of ${MAX_CHAIN}`,
    );
  }
  const [leaf, ...others] = chain.map(parse);
  if (!leaf) throw new Error('the answer holds no certificate');
  const holder = otherHolder(leaf.raw, { kind: 'dns', name: ours.name });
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

export interface Anchors {
  readonly ca: Buffer;
  readonly certificates: readonly X509Certificate[];
}

/** Throws if `pem` holds no certificate, or a damaged one. */
export function parseAnchors(pem: string): Anchors {
  // Text that has been through YAML is often indented, and OpenSSL would pass over it in silence.
  const text = pem
    .split(/[\r\n]+/)
    .map(line => `${line.trim()}\n`)
    .join('');
  const ca = parseRoots({ label: 'the text of the trust anchors', text });
  const blocks = text.match(
    /-----BEGIN (?:TRUSTED |X509 )?CERTIFICATE-----[^-]+-----END [^-]+-----/g,
  );
  return { ca, certificates: (blocks ?? []).map(block => new X509Certificate(block)) };
}

/** Linkerd speaks no older version of TLS. */
export function linkerdContexts(): ContextCache {
  return new ContextCache({ minVersion: 'TLSv1.3' });
}
