import { LRUCache } from 'lru-cache';
import { Bucket } from '../../filters/rate-limit/limiter';
import type { RateLimit } from './policy';

/** A bucket fills in a second, so one is forgotten early only if this many others call within it. */
const MAX_CALLERS = 10_000;

const bucketOf = (rate: number, now: number): Bucket | undefined =>
  rate > 0 ? new Bucket({ maxTokens: rate, tokensPerFill: rate, fillMs: 1000 }, now) : undefined;

/** The buckets of one HTTPLocalRateLimitPolicy. */
export class Limiter {
  private readonly total: Bucket | undefined;
  private readonly overrides = new Map<string, Bucket | undefined>();
  private readonly callers = new LRUCache<string, Bucket>({ max: MAX_CALLERS });

  constructor(
    readonly limit: RateLimit,
    now: number,
  ) {
    this.total = bucketOf(limit.total, now);
    for (const { rate, identities } of limit.overrides) {
      const bucket = bucketOf(rate, now);
      for (const identity of identities) this.overrides.set(identity, bucket);
    }
  }

  /**
   * Counts a request, and names the limit that it is over. Callers with no identity count as one.
   */
  exceeded(identity: string | undefined, now: number): string | undefined {
    if (this.total?.take(1, now) === false) return 'total';
    if (identity !== undefined && this.overrides.has(identity)) {
      return this.overrides.get(identity)?.take(1, now) === false ? 'override' : undefined;
    }
    const key = identity ?? '';
    let bucket = this.callers.get(key);
    if (!bucket && (bucket = bucketOf(this.limit.identity, now))) this.callers.set(key, bucket);
    return bucket?.take(1, now) === false ? 'identity' : undefined;
  }
}
