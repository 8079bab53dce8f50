// What profiles and policies have in common: requests that match go to backends, within limits.
import type { HttpForward, HttpRetry, RetryRules } from '../../resources/model/http';
import type { RetryPolicy, Route, RouteMatch } from '../../resources/model/routes';
import { NONE, type Validation } from '../../resources/validation';
import type { Backoff } from '../balancing/failure-accrual';
import type { Backends } from './backends';
import { hasSteps, overridesFor } from './filter';
import type { Failure, Step } from './steps';
import type * as wire from './wire';

export interface Choice {
  readonly cluster: string;
  /** A backend with no weight is used only while all that have one are empty or down. */
  readonly weight: number;
  /** The rule's filters, and then the backend's own. */
  readonly steps: readonly Step[];
  readonly isInvalid?: boolean;
}

export interface Rule {
  readonly name: string;
  readonly choices: readonly Choice[];
  readonly limits: Limits;
  /** Whether a sidecar would take timeouts and retries from a request's `l5d-*` headers. */
  readonly allowsL5dHeaders?: boolean;
  /** Whether a backend that is empty or down gives way to the others. */
  readonly skipsEmpty: boolean;
}

const MAX_CHOICES = 100_000;

/** Every match gets its own list of backends, so a small message can ask for a great many. */
export function checkChoices(count: number, check: Validation): void {
  if (count <= MAX_CHOICES) return;
  check.reject('routes', `have over the limit of ${MAX_CHOICES} pairs of a match and a backend`);
}

export function failingRule(name: string, failure: Failure, backends: Backends): Rule {
  const choices = [{ cluster: backends.none(), weight: 1, steps: [failure] }];
  return { name, choices, limits: NO_LIMITS, skipsEmpty: false };
}

function hostSetBy(steps: readonly Step[]): string | undefined {
  const edits = steps.flatMap(step => (step.kind === 'request' ? step.edits : []));
  return edits.findLast(({ name }) => name === 'host')?.value;
}

export function routeOf(
  target: string,
  match: RouteMatch,
  rule: Rule,
  prefixLength?: number,
): Route {
  const { timeoutMs, retry, http, bufferLimitBytes } = rule.limits;
  const { allowsL5dHeaders } = rule;
  const clusters = rule.choices.map(({ cluster, weight, steps, isInvalid }) => {
    const hostRewrite = hostSetBy(steps);
    return {
      name: cluster,
      weight,
      ...(isInvalid && { neverSkipped: true }),
      ...(hostRewrite && { http: { hostRewrite } }),
      filterOverrides: overridesFor({ name: target, steps, prefixLength, allowsL5dHeaders }),
    };
  });
  return {
    name: rule.name,
    match,
    action: {
      kind: 'forward',
      clusters,
      timeoutMs,
      retry,
      hashPolicies: NONE,
      rewritesHost: false,
      skipsEmpty: rule.skipsEmpty && clusters.length > 1,
      http,
    },
    ...(bufferLimitBytes !== undefined && { http: { bufferLimitBytes } }),
    filterOverrides: {},
  };
}

/** Whether a route has no filter, timeout or retry. */
export function onlyForwards({ action }: Route): boolean {
  if (action.kind !== 'forward') return false;
  const { maxStreamMs, timeoutMs, idleTimeoutMs, answerTimeoutMs, retry } = action.http ?? {};
  if ([maxStreamMs, timeoutMs, idleTimeoutMs, answerTimeoutMs, retry].some(Boolean)) return false;
  return !action.clusters.some(({ filterOverrides }) => hasSteps(filterOverrides));
}

/** A rule's timeouts and retries, in the form that each adapter takes. */
export interface Limits {
  /** The deadline of gRPC calls, or zero for none. They take their other timeouts from `http`. */
  readonly timeoutMs: number;
  readonly retry: RetryPolicy | undefined;
  readonly http: HttpForward;
  readonly bufferLimitBytes?: number;
}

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

export function readLimits(rule: wire.Rule, check: Validation): Limits {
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
  message: NonNullable<wire.Rule['retry']>,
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
  if (ranges.length > 0) check.skip('conditions.status_ranges (for gRPC calls)');
  if (retries > MAX_GRPC_RETRIES)
    check.skip(`max_retries above ${MAX_GRPC_RETRIES} (for gRPC calls)`);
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
