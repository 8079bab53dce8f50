import { LRUCache } from 'lru-cache';
import { createHash } from 'node:crypto';
import type { RateLimitRule } from '../../resources/model/http';
import type { Descriptor, Entry } from './descriptors';

const MAX_KEY_LENGTH = 128;

export interface DescriptorLimit extends BucketConfig {
  /** An empty value matches any, and gives each its own bucket. */
  readonly entries: readonly Entry[];
  /** It counts, and refuses nothing. */
  readonly shadow: boolean;
}

export interface Limits {
  readonly bucket: BucketConfig | undefined;
  readonly alwaysTakesDefault: boolean;
  /** By `keyOf`. */
  readonly exact: ReadonlyMap<string, DescriptorLimit>;
  readonly wildcards: readonly DescriptorLimit[];
  /** How many buckets each wildcard keeps. */
  readonly maxDynamic: number;
}

export interface Outcome {
  readonly allowed: boolean;
  /** The one that refused, or else the slowest to fill. */
  readonly bucket: Bucket | undefined;
  /** The rule that led to that bucket, unless it is the filter's default one. */
  readonly rule: RateLimitRule | undefined;
}

interface Match {
  readonly bucket: Bucket;
  readonly rule?: RateLimitRule;
}

/** Callers choose the values, so a long key is kept as its digest. */
export function keyOf(entries: readonly Entry[]): string {
  const text = JSON.stringify(entries.map(({ key, value }) => [key, value]));
  return text.length > MAX_KEY_LENGTH ? createHash('sha256').update(text).digest('base64') : text;
}

/** The buckets of one configuration, each made when it is first used. */
export class Limiter {
  /** From then on it is as good as new. */
  fullAt = 0;
  private fallback: Bucket | undefined;
  private exact: Map<string, Bucket> | undefined;
  private dynamic: Map<DescriptorLimit, WildcardBuckets> | undefined;

  constructor(private readonly limits: Limits) {}

  /** Takes from the slowest bucket first, and keeps what it took before one refused. */
  take(descriptors: readonly Descriptor[], now: number): Outcome {
    const matches = descriptors.flatMap(({ entries, rule }): Match | [] => {
      const bucket = this.find(entries, now);
      return bucket ? { bucket, rule } : [];
    });
    matches.sort((a, b) => a.bucket.tokensPerMs - b.bucket.tokensPerMs);
    const { bucket: config, alwaysTakesDefault } = this.limits;
    if (config && (alwaysTakesDefault || matches.length === 0)) {
      matches.push({ bucket: (this.fallback ??= new Bucket(config, now)) });
    }
    for (const { bucket, rule } of matches) {
      const taken = bucket.take(rule?.hitsAddend ?? 1, now);
      this.fullAt = Math.max(this.fullAt, bucket.fullAt);
      const isShadow = 'shadow' in bucket.config && bucket.config.shadow === true;
      if (!taken && !isShadow) return { allowed: false, bucket, rule };
    }
    return { allowed: true, bucket: matches[0]?.bucket, rule: matches[0]?.rule };
  }

  private find(entries: readonly Entry[], now: number): Bucket | undefined {
    const key = keyOf(entries);
    const { exact, wildcards, maxDynamic } = this.limits;
    const fixed = exact.get(key);
    if (fixed) {
      let bucket = this.exact?.get(key);
      if (!bucket) (this.exact ??= new Map()).set(key, (bucket = new Bucket(fixed, now)));
      return bucket;
    }
    const wildcard = wildcards.find(each => covers(each.entries, entries));
    if (!wildcard) return undefined;
    let buckets = this.dynamic?.get(wildcard);
    if (!buckets) {
      buckets = new WildcardBuckets(wildcard, maxDynamic);
      (this.dynamic ??= new Map()).set(wildcard, buckets);
    }
    return buckets.get(key, now);
  }
}

/**
 * A bucket for each value of a wildcard, within a limit on memory. An unknown value may be one that
 * was forgotten, so it starts with no more than the emptiest forgotten bucket would have by now.
 */
class WildcardBuckets {
  private readonly buckets: LRUCache<string, Bucket>;
  private forgottenFullAt = -Infinity;

  constructor(
    private readonly config: BucketConfig,
    maxSize: number,
  ) {
    // `max` would allocate every place at once.
    this.buckets = new LRUCache({
      maxSize,
      sizeCalculation: () => 1,
      dispose: ({ fullAt }) => (this.forgottenFullAt = Math.max(this.forgottenFullAt, fullAt)),
    });
  }

  get(key: string, now: number): Bucket {
    const { buckets } = this;
    let bucket = buckets.get(key);
    if (bucket) return bucket;
    // A full bucket is as good as none, so memory follows the number of recent callers.
    const [oldest] = buckets.rvalues();
    if (oldest && oldest.fullAt < now) buckets.pop();
    buckets.set(key, (bucket = new Bucket(this.config, now, this.forgottenFullAt)));
    return bucket;
  }
}

function covers(pattern: readonly Entry[], entries: readonly Entry[]): boolean {
  return (
    pattern.length === entries.length &&
    pattern.every(
      ({ key, value }, i) => key === entries[i]?.key && (!value || value === entries[i].value),
    )
  );
}

export interface BucketConfig {
  readonly maxTokens: number;
  readonly tokensPerFill: number;
  readonly fillMs: number;
}

/** Absorbs the rounding of many small refills. */
const SLACK = 1e-9;

/** Starts full and fills evenly, as Envoy's does. It needs no timer. */
export class Bucket {
  private tokens: number;

  /** With a later `fullAt`, it starts with as few tokens as would fill it by then. */
  constructor(
    readonly config: BucketConfig,
    private at: number,
    fullAt = at,
  ) {
    this.tokens = config.maxTokens - Math.max(fullAt - at, 0) * this.tokensPerMs;
  }

  get tokensPerMs(): number {
    return this.config.tokensPerFill / this.config.fillMs;
  }

  /** This and the two below are as of the last `take`. */
  get remaining(): number {
    return Math.floor(this.tokens + SLACK);
  }

  /** Zero while it has a token. */
  get secondsToNextToken(): number {
    if (this.remaining > 0) return 0;
    return Math.ceil((1 - this.tokens) / this.tokensPerMs / 1000 - SLACK);
  }

  get fullAt(): number {
    return this.at + (this.config.maxTokens - this.tokens) / this.tokensPerMs;
  }

  /** Takes all or none. */
  take(count: number, now: number): boolean {
    const { maxTokens } = this.config;
    this.tokens = Math.min(this.tokens + (now - this.at) * this.tokensPerMs, maxTokens);
    this.at = now;
    if (this.remaining < count || maxTokens === 0) return false;
    this.tokens -= count;
    return true;
  }
}
