import { messageOf } from '../../util/errors';
import { quote, truncate } from '../../util/text';
import { MIB, readTextFile } from '../../util/text-file';
import { io as answers } from '../../wire/generated/linkerd-identity';
import { io as requests } from '../../wire/generated/linkerd-requests';
import { toNumber } from '../../wire/scalars';
import type { Issued } from './verify';

export interface Certifier {
  call(method: string, request: Uint8Array): Promise<Uint8Array>;
}

const METHOD = '/io.linkerd.proxy.identity.Identity/Certify';

/** Read for each call, because the kubelet replaces it. */
function readToken(path: string): string {
  let token: string;
  try {
    token = readTextFile(path, MIB).trim();
  } catch (cause) {
    throw new Error(`the token file ${quote(path)} ${messageOf(cause)}`, { cause });
  }
  if (!token) throw new Error(`the token file ${quote(path)} is empty`);
  return token;
}

/** A controller may quote the token that it refuses, whole or cut short. */
function withoutToken(text: string, token: string): string {
  return truncate(text.replaceAll(token, '[token]'), 1000).replace(/[\w-]{16,}/g, word =>
    token.includes(word) ? '[token]' : word,
  );
}

/** One `Certify` call. What it throws holds nothing of the token. */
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
