import type { StringMatcher, ValueMatcher } from '../../resources/model/matchers';

/** A question about the connection, whose answer holds for all of its requests. */
export type PeerTest =
  /** `prefix` is in the form that `addressBits` gives. */
  | { readonly kind: 'remoteIp' | 'localIp'; readonly prefix: string }
  /** `start` is in the range, `end` is not. */
  | { readonly kind: 'localPort'; readonly start: number; readonly end: number }
  | { readonly kind: 'serverName'; readonly name: StringMatcher }
  | { readonly kind: 'authenticated'; readonly name: StringMatcher | undefined };

export type Test =
  | PeerTest
  /** Whether a gateway is asking. It knows things about a request that a server does not. */
  | { readonly kind: 'gateway' }
  /** The caller's address after the trusted hops. */
  | { readonly kind: 'clientIp'; readonly prefix: string }
  | { readonly kind: 'path'; readonly path: StringMatcher }
  /** `header` is of a repeated header's joined value, and `headerLine` of any one of its lines. */
  | { readonly kind: 'header' | 'headerLine'; readonly header: ValueMatcher };

/** Permissions and principals alike. */
export type Rule =
  | boolean
  | Test
  | { readonly kind: 'and' | 'or'; readonly rules: readonly Rule[] }
  | { readonly kind: 'not'; readonly rule: Rule };

export interface Policy {
  readonly name: string;
  readonly rule: Rule;
}

export interface RuleSet {
  /** Whether a request must match a policy, or must match none. */
  readonly action: 'allow' | 'deny';
  /** In order of name, so that the one reported does not depend on the encoding. */
  readonly policies: readonly Policy[];
}
