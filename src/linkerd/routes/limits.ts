// A rule's timeouts and retries, in the form that each adapter takes.
import type { HttpForward, HttpRetry, RetryRules } from '../../resources/model/http';
import type { RetryPolicy } from '../../resources/model/routes';
import { NONE, type Validation } from '../../resources/validation';
import type * as wire from './wire';

export interface Limits {
  /** The deadline of gRPC calls. Zero is none. They take their other timeouts from `http`. */
  readonly timeoutMs: number;
  readonly retry: RetryPolicy | undefined;
  readonly http: HttpForward;
  readonly bufferLimitBytes?: number;
}

interface Backoff {
  readonly minMs: number;
  readonly maxMs: number;
  readonly jitter: number;
}

type Rule = wire.HttpRule | wire.GrpcRule;
type Retry = NonNullable<Rule['retry']>;

export const NO_LIMITS: Limits = { timeoutMs: 0, retry: undefined, http: { plain: true } };

const MAX_RETRIES = 65_535;
/** grpc-js's default for `grpc-node.retry_max_attempts_limit` is one more. */
const MAX_GRPC_RETRIES = 4;
const MAX_JITTER = 100;
const NO_BACKOFF: Backoff = { minMs: 0, maxMs: 0, jitter: 0 };
const GRPC_CODES = [
  ['cancelled', 1],
  ['deadineExceeded', 4],
  ['resourceExhausted', 8],
  ['internal', 13],
  ['unavailable', 14],
] as const;

function skipForGrpc(field: string, check: Validation): void {
  check.skip(`${field} (for gRPC calls)`);
}

export function readLimits(rule: Rule, check: Validation): Limits {
  const { timeouts, retry } = rule;
  const requestMs =
    check.duration('timeouts.request', timeouts?.request) ??
    check.duration('requestTimeout', rule.requestTimeout) ??
    0;
  const responseMs = check.duration('timeouts.response', timeouts?.response) ?? 0;
  const idleMs = check.duration('timeouts.idle', timeouts?.idle) ?? 0;
  const retries = retry ? check.within('retry', () => readRetry(retry, check)) : undefined;
  return {
    timeoutMs: requestMs,
    retry: retries?.grpc,
    http: {
      plain: true,
      maxStreamMs: requestMs,
      timeoutMs: responseMs,
      idleTimeoutMs: idleMs,
      ...(retries && { retry: retries.http }),
    },
    ...(retry && { bufferLimitBytes: retry.maxRequestBytes }),
  };
}

function readRetry(
  message: Retry,
  check: Validation,
): { http: HttpRetry; grpc: RetryPolicy | undefined } | undefined {
  const { maxRetries: retries, backoff: given } = message;
  const conditions = message.conditions ?? check.reject('conditions', 'is required');
  if (retries > MAX_RETRIES) check.reject('max_retries', `is ${retries}, above ${MAX_RETRIES}`);
  const perTryMs = check.duration('timeout', message.timeout) ?? 0;
  const backoff = given ? readBackoff(given, check) : NO_BACKOFF;
  if (given?.respectRetryAfterHint) check.skip('backoff.respect_retry_after_hint');
  const isHttp = 'statusRanges' in conditions;
  const ranges = isHttp ? conditions.statusRanges : NONE;
  check.each('conditions.status_ranges', ranges, ({ start, end }) => {
    if (start > 0 && start <= end && end <= 599) return;
    check.reject('', `is from ${start} to ${end}, which is no range of HTTP statuses`);
  });
  if (retries === 0) return undefined;
  const grpcCodes: number[] = isHttp
    ? []
    : GRPC_CODES.flatMap(([key, code]) => (conditions[key] ? code : []));
  const { minMs, maxMs, jitter } = backoff;
  const http = httpRetry(retries, perTryMs, {
    coversResponse: (status, grpcStatus) =>
      grpcCodes.includes(Number(grpcStatus)) ||
      ranges.some(({ start, end }) => status >= start && status <= end),
    coversLoss: loss => loss === 'timeout' || loss === 'refused_stream' || loss === 'fail_fast',
    delayMs(retry, random) {
      const base = Math.min(minMs * 2 ** Math.min(retry - 1, 64), maxMs);
      return Math.min(base * (1 + jitter * random()), maxMs);
    },
  });
  if (ranges.length > 0) skipForGrpc('conditions.status_ranges', check);
  if (retries > MAX_GRPC_RETRIES) skipForGrpc(`max_retries above ${MAX_GRPC_RETRIES}`, check);
  if (grpcCodes.length === 0) return { http, grpc: undefined };
  return { http, grpc: { retries, grpcCodes, baseBackoffMs: minMs, maxBackoffMs: maxMs } };
}

export function httpRetry(retries: number, perTryMs: number, rules: RetryRules): HttpRetry {
  return {
    retries,
    perTryMs,
    rules,
    conditions: NONE,
    statuses: NONE,
    responseHeaders: NONE,
    requestHeaders: NONE,
    perTryIdleMs: 0,
    baseBackoffMs: 0,
    maxBackoffMs: 0,
    repicks: 0,
  };
}

export function readBackoff(message: wire.Backoff, check: Validation): Backoff {
  return check.within('backoff', () => {
    const required = (field: string, value: wire.Backoff['minBackoff']): number =>
      check.duration(field, value) ?? check.reject(field, 'is required');
    const minMs = required('min_backoff', message.minBackoff);
    const maxMs = required('max_backoff', message.maxBackoff);
    const jitter = message.jitterRatio;
    if (maxMs < minMs) check.reject('max_backoff', 'is below min_backoff');
    if (!(jitter >= 0 && jitter <= MAX_JITTER)) {
      check.reject('jitter_ratio', `is ${jitter}, not from 0 to ${MAX_JITTER}`);
    }
    return { minMs, maxMs, jitter };
  });
}
