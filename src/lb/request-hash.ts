// A request's hash for ring hash and Maglev, and the process's one instance of XXH64.
import { randomBytes } from 'node:crypto';
import type { HttpHashPolicy } from '../resources/model/http';
import { monotonicNow } from '../util/clock';
import { isShortage } from '../util/descriptors';
import { messageOf, XdsError } from '../util/errors';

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
 * Gives Envoy's hash, or undefined if no policy applies. `self` stands for this process where it is the caller.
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

/** The package has a CommonJS build, but types only for its ES module. */
interface XXHashAPI {
  h64(text: string, seed?: bigint): bigint;
  h64Raw(bytes: Uint8Array, seed?: bigint): bigint;
}

export interface Hasher {
  readonly hash: (text: string, seed?: bigint) => bigint;
  readonly hashBytes: (bytes: Uint8Array, seed?: bigint) => bigint;
}

const RETRY_MS = 1000;

let instance: Hasher | XdsError | undefined;
let loading: Promise<void> | undefined;
/** This is set after a failure for want of file descriptors, which will pass. */
let retryAt: number | undefined;

/** Gives undefined until `loadXxhash` has ended, since WebAssembly compiles only asynchronously. */
export function xxhash(): Hasher | XdsError | undefined {
  if (retryAt !== undefined && monotonicNow() >= retryAt) instance = loading = retryAt = undefined;
  return instance;
}

/** What to wait for before the first hash, if anything. It never rejects. */
export function loadXxhash(): Promise<void> | undefined {
  return xxhash() ? undefined : (loading ??= load());
}

async function load(): Promise<void> {
  try {
    const api = await (require('xxhash-wasm') as () => Promise<XXHashAPI>)();
    instance = {
      hash: (text, seed) => api.h64(text, seed),
      hashBytes: (bytes, seed) => api.h64Raw(bytes, seed),
    };
  } catch (cause) {
    const problem = `Ring hash and Maglev need WebAssembly, which failed: ${messageOf(cause)}`;
    instance = new XdsError('POLICY_FAILED', problem, { cause });
    if (isShortage(cause)) retryAt = monotonicNow() + RETRY_MS;
  }
}

/** Adds one hash policy's hash to that of the policies before it, as Envoy and gRPC both do. */
export function combineHashes(earlier: bigint | undefined, hash: bigint): bigint {
  return (earlier ? BigInt.asUintN(64, earlier << 1n) | (earlier >> 63n) : 0n) ^ hash;
}
