// The local rate limit: token buckets in this process.
import type { HeaderAddition } from '../../resources/model/http';
import type { Regex } from '../../resources/model/matchers';
import type { FilterOverrides, Route } from '../../resources/model/routes';
import { validateRateLimitRules } from '../../resources/route/rate-limit-rules';
import { NONE, type Validation } from '../../resources/validation';
import { applyEdits } from '../../routing/header-edits';
import type { Refusal, Stream } from '../../routing/stream';
import { Secret } from '../../util/secret';
import { envoy } from '../../wire/generated/local-rate-limit';
import type { Filter, FilterType } from '../filter';
import { describe, type RuleChoice } from './descriptors';
import {
  type Bucket,
  type BucketConfig,
  type DescriptorLimit,
  keyOf,
  Limiter,
  type Limits,
} from './limiter';
import {
  addRetryAfter,
  draw,
  type Header,
  overLimit,
  type Share,
  validateAdditions,
  validateHeadersVersion,
  validateHostRules,
  validateShare,
  validateStage,
  validateStatus,
  withAdditions,
} from './settings';

const type = 'envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit';

export const localRateLimit: FilterType<LocalConfig> = {
  type,
  sides: ['outbound', 'inbound'],
  responseFlag: 'RL',
  parse: (bytes, check) => parseLocal(bytes, false, check),
  override: { type, parse: (bytes, check) => parseLocal(bytes, true, check) },
  create(config, { name }) {
    const { fraction, fractionKey } = config.enabled;
    return fraction > 0 || fractionKey ? new LocalFilter(config, name) : undefined;
  },
};

class LocalFilter implements Filter {
  private limiterName: string | undefined;

  constructor(
    private readonly config: LocalConfig,
    private readonly name: string,
  ) {}

  onRequest(stream: Stream): Refusal | undefined {
    const { config, name } = this;
    const { env, request, route } = stream;
    if (!draw(config.enabled, env)) return undefined;
    const { limits } = config;
    const hasDescriptors = limits.exact.size + limits.wildcards.length > 0;
    const descriptors = hasDescriptors ? describe(config, stream) : [];
    if (!Array.isArray(descriptors)) return descriptors;
    this.limiterName ??= JSON.stringify([config.id, name, placeOf(config, name, route)]);
    const owner = (config.perConnection ? request.peer : undefined) ?? env;
    const now = env.clock.now();
    const limiter = limiterFor(owner, this.limiterName, limits, now);
    const { allowed, bucket, rule } = limiter.take(descriptors, now);
    if (!bucket) return undefined;
    const report = (rule?.reportsLimit ?? config.reportsLimit) ? reportOf(bucket) : NONE;
    if (!allowed && draw(config.enforced, env)) {
      const { refusal, responseHeaders, sendsRetryAfter } = config;
      const headers = withAdditions([], responseHeaders, stream);
      if (sendsRetryAfter) addRetryAfter(headers, refusal, bucket.secondsToNextToken);
      return { ...refusal, headers: [...headers, ...report] };
    }
    if (!allowed)
      applyEdits([{ remove: NONE, add: config.requestHeaders }], request.headers, stream);
    for (const [header, value] of report) stream.addResponseHeader(header, value);
    return undefined;
  }
}

function reportOf({ config, remaining, secondsToNextToken }: Bucket): Header[] {
  return [
    ['x-ratelimit-limit', String(config.maxTokens)],
    ['x-ratelimit-remaining', String(remaining)],
    ['x-ratelimit-reset', String(secondsToNextToken)],
  ];
}

// Which requests share a limiter. They are kept by name, so that they outlive a resource's
// versions.

const MIN_SWEEP_SIZE = 64;

interface Scope {
  readonly limiters: Map<string, Limiter>;
  sweepAt: number;
}

/** By client, or by connection. */
const scopes = new WeakMap<object, Scope>();

function limiterFor(owner: object, name: string, limits: Limits, now: number): Limiter {
  let scope = scopes.get(owner);
  if (!scope) scopes.set(owner, (scope = { limiters: new Map(), sweepAt: MIN_SWEEP_SIZE }));
  const { limiters } = scope;
  let limiter = limiters.get(name);
  if (limiter) return limiter;
  if (limiters.size >= scope.sweepAt) {
    for (const [other, { fullAt }] of limiters) if (fullAt <= now) limiters.delete(other);
    scope.sweepAt = Math.max(2 * limiters.size, MIN_SWEEP_SIZE);
  }
  limiters.set(name, (limiter = new Limiter(limits)));
  return limiter;
}

/** Where in its resource `config` is, in terms that other routes' coming and going leave alone. */
function placeOf(config: unknown, filter: string, where: Stream['route']): unknown[] {
  if (!where) return [];
  const { route, virtualHost, cluster } = where;
  const has = (level: { readonly filterOverrides: FilterOverrides }): boolean =>
    level.filterOverrides[filter]?.config === config;
  if (has(virtualHost)) return [virtualHost.name];
  if (has(route)) return [virtualHost.name, nameOf(route)];
  const isWeighted = route.action.kind === 'forward' && route.action.clusters.some(has);
  return isWeighted ? [virtualHost.name, nameOf(route), cluster] : [];
}

/** Names are optional, and need not be unique. */
function nameOf({ name, match: { fraction, ...match } }: Route): string {
  return JSON.stringify([name, match], (key, value: unknown) => {
    if (typeof value === 'bigint') return String(value);
    return key === 'regex' ? (value as Regex).source : value;
  });
}

const { LocalRateLimit } = envoy.extensions.filters.http.local_ratelimit.v3;
type Message = envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit;

const NEVER: Share = { fraction: 0, fractionKey: '' };
const ALWAYS: Share = { fraction: 1, fractionKey: '' };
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

function parseLocal(bytes: Uint8Array, isOverride: boolean, check: Validation): LocalConfig {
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
