// The local rate limit: token buckets in this process.
import type { Regex } from '../../resources/model/matchers';
import type { FilterOverrides, Route } from '../../resources/model/routes';
import { NONE } from '../../resources/validation';
import type { Refusal, Stream } from '../../routing/stream';
import type { Filter, FilterType } from '../filter';
import { describe } from './descriptors';
import { addRetryAfter, addToRequest, type Header, withAdditions } from './headers';
import { type Bucket, Limiter, type Limits } from './limiter';
import { type LocalConfig, parseLocal } from './local-config';
import { draw } from './settings';

const type = 'envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit';

export const localRateLimit: FilterType<LocalConfig> = {
  type,
  sides: ['outbound', 'inbound'],
  parse: (bytes, check) => parseLocal(bytes, false, check),
  override: { type, parse: (bytes, check) => parseLocal(bytes, true, check) },
  create(config, { name }) {
    const { fraction, key } = config.enabled;
    return fraction > 0 || key ? new LocalFilter(config, name) : undefined;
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
      const headers = withAdditions([], responseHeaders);
      if (sendsRetryAfter) addRetryAfter(headers, refusal, bucket.secondsToNextToken);
      return { ...refusal, headers: [...headers, ...report] };
    }
    if (!allowed) addToRequest(stream, config.requestHeaders);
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

export function limiterFor(owner: object, name: string, limits: Limits, now: number): Limiter {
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
export function placeOf(config: unknown, filter: string, where: Stream['route']): unknown[] {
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
