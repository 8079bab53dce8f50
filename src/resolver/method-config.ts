import type { MethodConfig, RetryPolicy as GrpcRetryPolicy } from '@grpc/grpc-js';
import type { RetryPolicy } from '../resources/model/routes';
import { MAX_TIMEOUT_MS } from '../util/clock';

export const PLAIN_METHOD: MethodConfig = { name: [] };

/** grpc-js adds up to a fifth as jitter, and Node would run too long a timer at once. */
const MAX_BACKOFF_MS = Math.floor(MAX_TIMEOUT_MS / 1.2);

/** A route's timeout and retries, which grpc-js carries out. */
export function methodConfigFor(timeoutMs: number, retry: RetryPolicy | undefined): MethodConfig {
  const config: MethodConfig = { name: [] };
  // grpc-js runs no timer past Node's longest, and throws on a deadline too far off to encode.
  if (timeoutMs > 0 && timeoutMs <= MAX_TIMEOUT_MS) {
    config.timeout = { seconds: Math.floor(timeoutMs / 1000), nanos: (timeoutMs % 1000) * 1e6 };
  }
  if (retry) config.retryPolicy = retryPolicyFor(retry);
  return config.timeout || retry ? config : PLAIN_METHOD;
}

/** grpc-js reads a call's retryable codes each time that an attempt ends. */
export function retryingOn(config: MethodConfig, retryableStatusCodes: number[]): MethodConfig {
  const { retryPolicy } = config;
  return retryPolicy
    ? { ...config, retryPolicy: { ...retryPolicy, retryableStatusCodes } }
    : config;
}

function retryPolicyFor(retry: RetryPolicy): GrpcRetryPolicy {
  const seconds = (ms: number): string => `${(Math.min(ms, MAX_BACKOFF_MS) / 1000).toFixed(6)}s`;
  return {
    maxAttempts: retry.retries + 1,
    initialBackoff: seconds(retry.baseBackoffMs),
    maxBackoff: seconds(retry.maxBackoffMs),
    backoffMultiplier: 2,
    retryableStatusCodes: [...retry.grpcCodes],
  };
}
