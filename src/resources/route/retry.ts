import { quote } from '../../util/text';
import type * as main from '../../wire/config';
import { envoy } from '../../wire/generated/http-routes';
import * as wire from '../../wire/http-routes';
import { typeNameOf } from '../../wire/scalars';
import { validateHeader } from '../matchers';
import type { HttpRetry } from '../model/http';
import type { RetryPolicy } from '../model/routes';
import type { Validation } from '../validation';
import { decodeDeferred, fromEnum, headerToRead } from './reading';

const BASE_BACKOFF_MS = 25;
export const GRPC_CODES = new Map([
  ['cancelled', 1],
  ['deadline-exceeded', 4],
  ['resource-exhausted', 8],
  ['internal', 13],
  ['unavailable', 14],
]);
export const RETRY_CONDITIONS = new Set([
  '5xx',
  'gateway-error',
  'reset',
  'reset-before-request',
  'connect-failure',
  'envoy-ratelimited',
  'retriable-4xx',
  'refused-stream',
  'retriable-status-codes',
  'retriable-headers',
  'http3-post-connect-failure',
  ...GRPC_CODES.keys(),
]);
const PREVIOUS_HOSTS = [
  'envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate',
  'envoy.retry_host_predicates.previous_hosts',
];
const PREVIOUS_PRIORITIES =
  'envoy.extensions.retry.priority.previous_priorities.v3.PreviousPrioritiesConfig';
const { PreviousPrioritiesConfig } = envoy.extensions.retry.priority.previous_priorities.v3;
/** Picking is synchronous, so a control plane must not be able to ask for it without end. */
const MAX_REPICKS = 100;
const RESET_FORMATS = ['seconds', 'unix'] as const;
const MAX_RATE_LIMITED_MS = 300_000;

/**
 * One with no conditions still counts: it may time each attempt, and a request may bring its own.
 * `lacking` is the field of a setting that would send a retry where we cannot.
 */
export function validateHttpRetry(
  outer: main.RetryPolicy,
  check: Validation,
): { policy: HttpRetry; lacking: string | undefined } {
  return check.within('retry_policy', () => {
    const message = decodeDeferred(wire.route.RetryPolicy, outer, check);
    const { retriableHeaders, retriableRequestHeaders, rateLimitedRetryBackOff: limited } = message;
    const { retryOn } = outer;
    const matcher = (header: main.HeaderMatcher) => validateHeader(header, check);
    const policy = {
      retries: outer.numRetries?.value ?? 1,
      conditions: check.shared('retry_on', retryOn, () => validateConditions(retryOn, check)),
      statuses: message.retriableStatusCodes,
      responseHeaders: check.each('retriable_headers', retriableHeaders, matcher),
      requestHeaders: check.each('retriable_request_headers', retriableRequestHeaders, matcher),
      perTryMs: check.duration('per_try_timeout', message.perTryTimeout) ?? 0,
      perTryIdleMs: check.duration('per_try_idle_timeout', message.perTryIdleTimeout) ?? 0,
      ...validateBackoff(outer, check),
      repicks: validateRepicks(message, check),
      ...validatePriorities(message, check),
      ...(limited && {
        rateLimitedBackoff: check.within('rate_limited_retry_back_off', () =>
          validateRateLimited(limited, check),
        ),
      }),
    };
    const field = policy.retries > 0 ? findLacking(message) : undefined;
    return { policy, lacking: field && `retry_policy.${field}` };
  });
}

function findLacking(message: wire.RetryPolicy): string | undefined {
  if (message.retryPriority && !previousPrioritiesIn(message)) return 'retry_priority';
  if (message.retryOptionsPredicates.length > 0) return 'retry_options_predicates';
  const other = message.retryHostPredicate.findIndex(predicate => !isPreviousHosts(predicate));
  return other < 0 ? undefined : `retry_host_predicate[${other}]`;
}

function isPreviousHosts({
  name,
  typedConfig,
}: wire.RetryPolicy['retryHostPredicate'][number]): boolean {
  return PREVIOUS_HOSTS.includes(typeNameOf(typedConfig?.type_url ?? '') || name);
}

/** Envoy passes over a word that it does not know, and one in another case. */
function validateConditions(retryOn: string, check: Validation): readonly string[] {
  const words = [...new Set(retryOn.split(',').map(word => word.trim()))];
  const unknown = words.find(word => word && !RETRY_CONDITIONS.has(word));
  if (unknown) check.skip(`retry_on[${quote(unknown)}]`);
  return words.filter(word => RETRY_CONDITIONS.has(word));
}

function previousPrioritiesIn({ retryPriority }: wire.RetryPolicy): Uint8Array | undefined {
  const any = retryPriority?.typedConfig;
  return any && typeNameOf(any.type_url) === PREVIOUS_PRIORITIES ? any.value : undefined;
}

function validatePriorities(
  message: wire.RetryPolicy,
  check: Validation,
): Pick<HttpRetry, 'leavesPrioritiesEvery'> {
  const bytes = previousPrioritiesIn(message);
  if (!bytes) return {};
  return check.within('retry_priority.typed_config', () => {
    const { updateFrequency } = check.decode(PreviousPrioritiesConfig, bytes);
    if (updateFrequency <= 0) check.reject('update_frequency', 'must be above zero');
    return { leavesPrioritiesEvery: updateFrequency };
  });
}

function validateRepicks(message: wire.RetryPolicy, check: Validation): number {
  const attempts = Number(message.hostSelectionRetryMaxAttempts.toString());
  if (attempts < 0) check.reject('host_selection_retry_max_attempts', 'is negative');
  return message.retryHostPredicate.some(isPreviousHosts)
    ? Math.min(attempts || 1, MAX_REPICKS)
    : 0;
}

function validateRateLimited(
  { resetHeaders, maxInterval }: NonNullable<wire.RetryPolicy['rateLimitedRetryBackOff']>,
  check: Validation,
): NonNullable<HttpRetry['rateLimitedBackoff']> {
  if (resetHeaders.length === 0) check.reject('reset_headers', 'is required');
  const maxMs = check.duration('max_interval', maxInterval) ?? MAX_RATE_LIMITED_MS;
  if (maxMs === 0) check.reject('max_interval', 'must be above zero');
  const headers = check.each('reset_headers', resetHeaders, ({ name, format }) => ({
    name: headerToRead('name', name, check),
    format: fromEnum('format', format, RESET_FORMATS, check),
  }));
  return { headers, maxMs };
}

/** What gRFC A44 reads of a policy. Undefined for one that retries no gRPC status. */
export function validateRetryPolicy(
  message: main.RetryPolicy,
  check: Validation,
): RetryPolicy | undefined {
  return check.within('retry_policy', () => {
    const retries = message.numRetries?.value ?? 1;
    if (retries === 0 && !check.rules.allowsZeroRetries) {
      check.reject('num_retries', 'must be at least 1');
    }
    const backoff = check.within('retry_back_off', () => validateBackoff(message, check));
    const grpcCodes = check.shared('codes', message.retryOn, () => grpcCodesIn(message.retryOn));
    return retries > 0 && grpcCodes.length > 0 ? { retries, grpcCodes, ...backoff } : undefined;
  });
}

function grpcCodesIn(retryOn: string): number[] {
  const conditions = new Set(retryOn.split(',').map(text => text.trim().toLowerCase()));
  return [...GRPC_CODES].flatMap(([name, code]) => (conditions.has(name) ? code : []));
}

export function validateBackoff(
  { retryBackOff: backoff }: Pick<main.RetryPolicy, 'retryBackOff'>,
  check: Validation,
  unsetMs = BASE_BACKOFF_MS,
): Pick<RetryPolicy, 'baseBackoffMs' | 'maxBackoffMs'> {
  const interval = (field: string, value: main.Duration | null | undefined): number | undefined => {
    const ms = check.duration(field, value);
    if (ms === 0) check.reject(field, 'must be above zero');
    return ms && Math.max(ms, 1);
  };
  if (backoff && !backoff.baseInterval) check.reject('base_interval', 'is required');
  const baseBackoffMs = interval('base_interval', backoff?.baseInterval) ?? unsetMs;
  const maxBackoffMs = interval('max_interval', backoff?.maxInterval) ?? 10 * baseBackoffMs;
  if (maxBackoffMs < baseBackoffMs) check.reject('max_interval', 'is less than `base_interval`');
  return { baseBackoffMs, maxBackoffMs };
}
