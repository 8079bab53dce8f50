import { createHash } from 'node:crypto';
import { LRUCache } from 'lru-cache';
import { Bucket, type BucketConfig } from './bucket';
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
  private dynamic: Map<DescriptorLimit, LRUCache<string, Bucket>> | undefined;

  constructor(private readonly limits: Limits) {}

  /** Takes from the slowest bucket first, and keeps what it took before one refused. */
  take(descriptors: readonly Descriptor[], now: number): Outcome {
    const matches = descriptors.flatMap(({ entries, hits = 1 }) => {
      const bucket = this.find(entries, now);
      return bucket ? { bucket, hits } : [];
    });
    matches.sort((a, b) => a.bucket.tokensPerMs - b.bucket.tokensPerMs);
    const { bucket: config, alwaysTakesDefault } = this.limits;
    if (config && (alwaysTakesDefault || matches.length === 0)) {
      matches.push({ bucket: (this.fallback ??= new Bucket(config, now)), hits: 1 });
    }
    for (const { bucket, hits } of matches) {
      const taken = bucket.take(hits, now);
      this.fullAt = Math.max(this.fullAt, bucket.fullAt);
      const isShadow = 'shadow' in bucket.config && bucket.config.shadow === true;
      if (!taken && !isShadow) return { allowed: false, bucket };
    }
    return { allowed: true, bucket: matches[0]?.bucket };
  }

  private find(entries: readonly Entry[], now: number): Bucket | undefined {
    const key = keyOf(entries);
    const { exact, wildcards } = this.limits;
    const fixed = exact.get(key);
    const limit = fixed ?? wildcards.find(wildcard => covers(wildcard.entries, entries));
    if (!limit) return undefined;
    const buckets = fixed ? (this.exact ??= new Map<string, Bucket>()) : this.bucketsOf(limit);
    let bucket = buckets.get(key);
    if (!bucket) buckets.set(key, (bucket = new Bucket(limit, now)));
    return bucket;
  }

  private bucketsOf(wildcard: DescriptorLimit): LRUCache<string, Bucket> {
    let buckets = this.dynamic?.get(wildcard);
    if (!buckets) {
      // `max` would allocate every place at once.
      buckets = new LRUCache({ maxSize: this.limits.maxDynamic, sizeCalculation: () => 1 });
      (this.dynamic ??= new Map()).set(wildcard, buckets);
    }
    return buckets;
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
