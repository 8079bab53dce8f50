// The process's one instance of XXH64, for ring hash and Maglev.
import type { XXHashAPI } from 'xxhash-wasm' with { 'resolution-mode': 'import' };
import { monotonicNow } from '../../util/clock';
import { isShortage } from '../../util/descriptors';
import { messageOf, XdsError } from '../../util/errors';

export interface Hasher {
  readonly hash: (text: string, seed?: bigint) => bigint;
  readonly hashBytes: (bytes: Uint8Array, seed?: bigint) => bigint;
}

const RETRY_MS = 1000;

let instance: Hasher | XdsError | undefined;
let loading: Promise<void> | undefined;
/** Set after a failure for want of file descriptors, which will pass. */
let retryAt: number | undefined;

/** Undefined until `loadXxhash` has ended: WebAssembly compiles only asynchronously. */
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
    // The package has a CommonJS build, but types only for its ES module.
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
