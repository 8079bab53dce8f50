// A request's hash for ring hash and Maglev, equal to Envoy's for the same request.
import { randomBytes } from 'node:crypto';
import type { HttpHashPolicy } from '../resources/model/http';
import { combineHashes, xxhash } from './policies/xxhash';

/** What hash policies read of an HTTP request or a gRPC call. */
interface HashedRequest {
  readonly headers: { all(name: string): readonly string[] };
  readonly peer?: { readonly remoteAddress: string } | undefined;
  readonly clientAddress?: string | undefined;
  readonly channelId?: number;
  header(name: string): string | undefined;
  queryParameter(name: string): string | undefined;
}

type CookiePolicy = Extract<HttpHashPolicy, { kind: 'cookie' }>;

/**
 * Undefined if no policy applies. `self` stands for this process where it is the caller.
 * `setCookie` is given each cookie that had to be made up.
 */
export function hashRequest(
  policies: readonly HttpHashPolicy[],
  request: HashedRequest,
  self: string,
  setCookie: (header: string) => void,
): bigint | undefined {
  const hasher = xxhash();
  // A policy that needs the hash meets the same failure, and reports it.
  if (!hasher || hasher instanceof Error) return undefined;
  let result: bigint | undefined;
  for (const policy of policies) {
    let hash: bigint | undefined;
    for (const value of valuesOf(policy, request, self, setCookie)) {
      hash = hasher.hashBytes(Buffer.from(value, 'latin1'), hash);
    }
    if (hash !== undefined) result = combineHashes(result, hash);
    if (policy.terminal && result !== undefined) break;
  }
  return result;
}

function valuesOf(
  policy: HttpHashPolicy,
  request: HashedRequest,
  self: string,
  setCookie: (header: string) => void,
): string[] {
  switch (policy.kind) {
    case 'header': {
      const { name, rewrite } = policy;
      const repeated = request.headers.all(name);
      const values = repeated.length > 0 ? repeated : listOf(request.header(name));
      return values
        .map(text => rewrite?.regex.replaceAll(text, rewrite.substitution) ?? text)
        .sort();
    }
    case 'query':
      return listOf(request.queryParameter(policy.name));
    case 'cookie':
      return listOf(readCookie(request, policy.name) || newCookie(policy, setCookie));
    case 'source_ip':
      return [request.clientAddress ?? request.peer?.remoteAddress ?? self];
    case 'channel':
      return request.peer ? [] : [String(request.channelId ?? self)];
  }
}

function listOf(value: string | undefined): string[] {
  return value === undefined ? [] : [value];
}

function readCookie(request: HashedRequest, name: string): string | undefined {
  for (const pair of request.headers.all('cookie').join(';').split(';')) {
    const text = pair.trimStart();
    if (text.startsWith(`${name}=`)) return text.slice(name.length + 1).replace(/^"(.*)"$/, '$1');
  }
  return undefined;
}

function newCookie(
  { name, ttlMs, path, attributes }: CookiePolicy,
  setCookie: (header: string) => void,
): string | undefined {
  if (ttlMs === undefined) return undefined;
  const value = randomBytes(8).toString('hex');
  const parts = [`${name}="${value}"`];
  if (ttlMs > 0) parts.push(`Max-Age=${Math.ceil(ttlMs / 1000)}`);
  if (path) parts.push(`Path=${path}`);
  for (const [key, text] of attributes) parts.push(text ? `${key}=${text}` : key);
  setCookie([...parts, 'HttpOnly'].join('; '));
  return value;
}
