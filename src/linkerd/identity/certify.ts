import { messageOf } from '../../util/errors';
import { quote, truncate } from '../../util/text';
import { MIB, readTextFile } from '../../util/text-file';
import { Reader, Writer } from 'protobufjs/minimal';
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

/** One `Certify` call. What it throws holds nothing of the token, and so has no `cause`. */
export async function certify(
  controller: Certifier,
  { name, tokenFile }: { readonly name: string; readonly tokenFile: string },
  csr: Uint8Array,
): Promise<Issued> {
  const token = readToken(tokenFile);
  const request = Writer.create().uint32(10).string(name).uint32(18).string(token).uint32(26).bytes(csr).finish();
  const answer = await controller.call(METHOD, request).catch((error: unknown) => {
    throw new Error(withoutToken(messageOf(error), token));
  });
  const chain: Uint8Array[] = [];
  for (const reader = Reader.create(answer); reader.pos < reader.len; ) {
    const tag = reader.uint32();
    if (tag === 10 || tag === 18) chain.push(reader.bytes());
    else reader.skipType(tag & 7);
  }
  return { chain, validUntil: undefined };
}
