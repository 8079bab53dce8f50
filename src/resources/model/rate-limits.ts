import type { ValueMatcher } from './matchers';

/** Makes one descriptor of a request, unless one of its actions has nothing to give. */
export interface RateLimitRule {
  readonly stage: number;
  /** The runtime key that turns it off. It may be empty. */
  readonly disableKey: string;
  readonly actions: readonly RateLimitAction[];
  readonly hitsAddend?: number;
  /** What the service is to allow this descriptor, in place of its own limit. */
  readonly limit?: { readonly requestsPerUnit: number; readonly unit: number };
  /** Whether the `x-ratelimit` headers cover this descriptor. Unset leaves that to the filter. */
  readonly reportsLimit?: boolean;
  /** It stands for rules that could not be read, so a filter that needs them refuses requests. */
  readonly problem?: string;
}

export type RateLimitAction =
  | { readonly kind: 'source_cluster' | 'destination_cluster' | 'remote_address' }
  | { readonly kind: 'masked_remote_address'; readonly v4Bits: number; readonly v6Bits: number }
  | { readonly kind: 'generic_key'; readonly key: string; readonly value: string }
  | {
      readonly kind: 'header' | 'query';
      readonly name: string;
      readonly key: string;
      readonly skipIfAbsent: boolean;
    }
  | {
      readonly kind: 'header_match' | 'query_match';
      readonly key: string;
      readonly value: string;
      readonly expectMatch: boolean;
      readonly matchers: readonly ValueMatcher[];
    };
