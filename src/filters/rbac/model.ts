import type { StringMatcher, ValueMatcher } from '../../resources/model/matchers';

/**
 * Some questions have no sure answer: a fact is unknown, or Envoy, gRPC and the application would
 * each read it differently. `inDoubt` is the answer to give then, and is the one that counts against
 * the caller at that place in the rules.
 */
interface Doubtful {
  readonly inDoubt: boolean;
}

export type Test =
  /** `prefix` is in the form that `addressBits` gives. `clientIp` is after the trusted hops. */
  | (Doubtful & { readonly kind: 'remoteIp' | 'clientIp' | 'localIp'; readonly prefix: string })
  /** `start` is in the range, `end` is not. */
  | (Doubtful & { readonly kind: 'localPort'; readonly start: number; readonly end: number })
  | (Doubtful & {
      readonly kind: 'path' | 'principal' | 'serverName';
      readonly text: StringMatcher;
    })
  | (Doubtful & { readonly kind: 'header'; readonly header: ValueMatcher })
  /** Whether the connection has TLS, a gateway is asking, or the request carries a token. */
  | { readonly kind: 'secure' | 'gateway' | 'token' };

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
