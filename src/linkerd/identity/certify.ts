import { X509Certificate } from 'node:crypto';
import { parseRoots } from '../../resources/tls/pem';
import { readToken } from '../../rpc/call-credentials';
import { ContextCache } from '../../security/certificates/files';
import type { Issued } from '../../security/identity/verify';
import { messageOf } from '../../util/errors';
import { truncate } from '../../util/text';
import { io as answers } from '../../wire/generated/linkerd-identity';
import { io as requests } from '../../wire/generated/linkerd-requests';
import { toNumber } from '../../wire/scalars';

const METHOD = '/io.linkerd.proxy.identity.Identity/Certify';

export interface Certifier {
  call(method: string, request: Uint8Array): Promise<Uint8Array>;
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
