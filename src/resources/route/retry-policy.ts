import type * as wire from '../../wire/config';
import type { RetryPolicy } from '../model/routes';
import type { Validation } from '../validation';

const BASE_BACKOFF_MS = 25;
export const GRPC_CODES = new Map([
  ['cancelled', 1],
  ['deadline-exceeded', 4],
  ['resource-exhausted', 8],
  ['internal', 13],
  ['unavailable', 14],
]);

/** What gRFC A44 reads of a policy. Undefined for one that retries no gRPC status. */
export function validateRetryPolicy(
  message: wire.RetryPolicy,
  check: Validation,
): RetryPolicy | undefined {
  return check.within('retry_policy', () => {
    const retries = message.numRetries?.value ?? 1;
    if (retries === 0 && !check.rules.allowsZeroRetries) {
      check.reject('num_retries', 'must be at least 1');
    }
    const backoff = check.within('retry_back_off', () => validateBackoff(message, check));
    const conditions = new Set(message.retryOn.split(',').map(text => text.trim().toLowerCase()));
    const grpcCodes = [...GRPC_CODES].flatMap(([name, code]) => (conditions.has(name) ? code : []));
    return retries > 0 && grpcCodes.length > 0 ? { retries, grpcCodes, ...backoff } : undefined;
  });
}

export function validateBackoff(
  { retryBackOff: backoff }: wire.RetryPolicy,
  check: Validation,
): Pick<RetryPolicy, 'baseBackoffMs' | 'maxBackoffMs'> {
  const interval = (field: string, value: wire.Duration | null | undefined): number | undefined => {
    const ms = check.duration(field, value);
    if (ms === 0) check.reject(field, 'must be above zero');
    return ms && Math.max(ms, 1);
  };
  if (backoff && !backoff.baseInterval) check.reject('base_interval', 'is required');
  const baseBackoffMs = interval('base_interval', backoff?.baseInterval) ?? BASE_BACKOFF_MS;
  const maxBackoffMs = interval('max_interval', backoff?.maxInterval) ?? 10 * baseBackoffMs;
  if (maxBackoffMs < baseBackoffMs) check.reject('max_interval', 'is less than `base_interval`');
  return { baseBackoffMs, maxBackoffMs };
}
