// The local rate limit: token buckets in this process.
import { NONE } from '../../resources/validation';
import type { Exchange, Filter, FilterDefinition, Refusal } from '../filter';
import type { Bucket } from './bucket';
import { describe } from './descriptors';
import { addRetryAfter, addToRequest, type Header, withAdditions } from './headers';
import { limiterFor, placeOf } from './limiters';
import { type LocalConfig, parseLocal } from './local-config';
import { draw } from './settings';

const type = 'envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit';

export const localRateLimit: FilterDefinition<LocalConfig> = {
  type,
  bothSides: true,
  parse: (bytes, check) => parseLocal(bytes, false, check),
  override: { type, parse: (bytes, check) => parseLocal(bytes, true, check) },
  create(config, _, { name }) {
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

  onRequest(exchange: Exchange): Refusal | undefined {
    const { config, name } = this;
    const { env, request, route } = exchange;
    if (!draw(config.enabled, env)) return undefined;
    const { limits } = config;
    const hasDescriptors = limits.exact.size + limits.wildcards.length > 0;
    const descriptors = hasDescriptors ? describe(config, exchange) : [];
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
    if (!allowed) addToRequest(exchange, config.requestHeaders);
    for (const [header, value] of report) exchange.addResponseHeader?.(header, value);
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
