import type { HeaderAddition } from '../../resources/model/http';
import { validateRateLimitRules } from '../../resources/route/rate-limit-rules';
import type { Validation } from '../../resources/validation';
import type { Refusal } from '../../routing/stream';
import { Secret } from '../../util/secret';
import { envoy } from '../../wire/generated/local-rate-limit';
import type { RuleChoice } from './descriptors';
import { validateAdditions } from './headers';
import { type BucketConfig, type DescriptorLimit, keyOf, type Limits } from './limiter';
import {
  overLimit,
  type Share,
  validateHeadersVersion,
  validateHostRules,
  validateShare,
  validateStage,
  validateStatus,
} from './settings';

const { LocalRateLimit } = envoy.extensions.filters.http.local_ratelimit.v3;
type Message = envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit;

const NEVER: Share = { fraction: 0, key: '' };
const ALWAYS: Share = { fraction: 1, key: '' };
const MIN_FILL_MS = 50;
const DEFAULT_DYNAMIC = 100_000;
const MAX_DYNAMIC = 1_000_000;

export interface LocalConfig extends RuleChoice {
  /** The same for equal limits in one resource. */
  readonly id: string;
  readonly limits: Limits;
  readonly enabled: Share;
  readonly enforced: Share;
  readonly perConnection: boolean;
  readonly refusal: Refusal;
  readonly responseHeaders: readonly HeaderAddition[];
  /** For a request that is over the limit, and is let through. */
  readonly requestHeaders: readonly HeaderAddition[];
  readonly reportsLimit: boolean;
  readonly sendsRetryAfter: boolean;
}

export function parseLocal(bytes: Uint8Array, isOverride: boolean, check: Validation): LocalConfig {
  const message = check.decode(LocalRateLimit, bytes);
  if (isOverride && !message.tokenBucket)
    check.reject('token_bucket', 'is required in an override');
  const limits = validateLimits(message, check);
  const identity = JSON.stringify([check.resource, isOverride, limits, [...limits.exact.values()]]);
  const status = validateStatus('status', message.status, 400, check);
  // Envoy's defaults are 0%, under which a bucket limits nothing. Only a trial run marks requests.
  const enabled = limits.bucket || message.descriptors.length > 0 ? ALWAYS : NEVER;
  const enforced = message.requestHeadersToAddWhenNotEnforced.length > 0 ? NEVER : ALWAYS;
  return {
    id: new Secret(identity).fingerprint,
    limits,
    rules: validateRateLimitRules(message.rateLimits, check),
    stage: validateStage(message.stage, check),
    hostRules: validateHostRules(message.vhRateLimits, check),
    enabled: validateShare('filter_enabled', message.filterEnabled, enabled, check),
    enforced: validateShare('filter_enforced', message.filterEnforced, enforced, check),
    perConnection: message.localRateLimitPerDownstreamConnection,
    refusal: {
      ...overLimit(status, message.rateLimitedAsResourceExhausted, 'local_rate_limited'),
      body: 'local_rate_limited',
    },
    responseHeaders: validateAdditions(
      'response_headers_to_add',
      message.responseHeadersToAdd,
      check,
    ),
    requestHeaders: validateAdditions(
      'request_headers_to_add_when_not_enforced',
      message.requestHeadersToAddWhenNotEnforced,
      check,
    ),
    reportsLimit: validateHeadersVersion(message.enableXRatelimitHeaders, check),
    sendsRetryAfter: message.enableRetryAfterHeader,
  };
}

function validateLimits(message: Message, check: Validation): Limits {
  const maxDynamic = message.maxDynamicDescriptors?.value ?? DEFAULT_DYNAMIC;
  if (maxDynamic < 1 || maxDynamic > MAX_DYNAMIC) {
    check.reject('max_dynamic_descriptors', `is ${maxDynamic}, outside 1 to ${MAX_DYNAMIC}`);
  }
  const seen = new Set<string>();
  const exact = new Map<string, DescriptorLimit>();
  const wildcards: DescriptorLimit[] = [];
  check.each('descriptors', message.descriptors, descriptor => {
    const entries = check.each('entries', descriptor.entries, ({ key, value }) => ({
      key: key || check.reject('key', 'is required'),
      value,
    }));
    if (entries.length === 0) check.reject('entries', 'is required');
    const bucket =
      validateBucket(descriptor.tokenBucket, check) ?? check.reject('token_bucket', 'is required');
    const limit = { ...bucket, entries, shadow: descriptor.shadowMode };
    const key = keyOf(entries);
    if (seen.has(key)) check.reject('entries', 'repeats an earlier descriptor');
    seen.add(key);
    if (entries.every(({ value }) => value)) exact.set(key, limit);
    else wildcards.push(limit);
  });
  return {
    bucket: validateBucket(message.tokenBucket, check),
    alwaysTakesDefault: message.alwaysConsumeDefaultTokenBucket?.value ?? true,
    exact,
    wildcards,
    maxDynamic,
  };
}

function validateBucket(
  bucket: Message['tokenBucket'],
  check: Validation,
): BucketConfig | undefined {
  if (!bucket) return undefined;
  const { maxTokens } = bucket;
  const tokensPerFill = bucket.tokensPerFill?.value ?? 1;
  if (tokensPerFill === 0) check.reject('token_bucket.tokens_per_fill', 'must be above zero');
  const field = 'token_bucket.fill_interval';
  const fillMs = check.duration(field, bucket.fillInterval) || check.reject(field, 'is required');
  if (fillMs < MIN_FILL_MS && maxTokens > 0) check.reject(field, `is below ${MIN_FILL_MS} ms`);
  return { maxTokens, tokensPerFill, fillMs };
}
