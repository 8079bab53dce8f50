import type { BackoffPolicy } from '../util/backoff';
import type * as wire from '../wire/config';
import type { Validation } from './validation';

interface BackoffStrategy {
  readonly baseInterval?: wire.Duration | null;
  readonly maxInterval?: wire.Duration | null;
}

/** Reads Envoy's BackoffStrategy. With no `defaultMs`, it must have a `base_interval`. */
export function validateBackoff(
  message: BackoffStrategy | null | undefined,
  check: Validation,
  defaultMs = 0,
): BackoffPolicy {
  const initialMs = check.duration('base_interval', message?.baseInterval) ?? defaultMs;
  const maxMs = check.duration('max_interval', message?.maxInterval) ?? 10 * initialMs;
  if (initialMs < 1) check.reject('base_interval', 'must be at least 1 ms');
  if (maxMs < initialMs) check.reject('max_interval', 'is less than base_interval');
  return { initialMs, maxMs, multiplier: 2 };
}
