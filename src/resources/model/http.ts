// The parts of routes that gRPC's own clients ignore. Most apply to HTTP requests and gRPC calls alike.
import type { Regex, StringMatcher, ValueMatcher } from './matchers';

export interface Substitution {
  readonly regex: Regex;
  readonly substitution: string;
}

/** Literal text, or one of Envoy's `%COMMAND(argument)%` operators. */
export type ValuePart =
  string | { readonly command: string; readonly argument: string; readonly maxLength?: number };

export interface HeaderAddition {
  /** In lower case. */
  readonly name: string;
  readonly value: readonly ValuePart[];
  readonly action: 'append' | 'add_if_absent' | 'overwrite' | 'overwrite_if_present';
  readonly keepEmpty: boolean;
}

/** Removals come first. */
export interface HeaderEdits {
  readonly remove: readonly string[];
  /** It is tried on each header's name. */
  readonly removeMatching?: StringMatcher;
  readonly add: readonly HeaderAddition[];
}

/** What a route configuration, a virtual host, a route and a weighted cluster may each set. */
export interface HttpLevel {
  readonly requestHeaders?: HeaderEdits;
  readonly responseHeaders?: HeaderEdits;
  /** The most specific level that has any is used alone. */
  readonly mirrors?: readonly Mirror[];
  /** How much of a request's body is kept for retries and mirrors. */
  readonly bufferLimitBytes?: number;
  /** Why a setting at this level cannot be honoured, which fails the HTTP requests that reach it. */
  readonly problem?: string;
  /** The same for gRPC calls, which many settings do not concern. */
  readonly grpcProblem?: string;
  /** The field of its host rewrite, if its server is not trusted with one (gRFC A81). */
  readonly untrustedRewrite?: string;
}

export interface HttpRouteConfiguration extends HttpLevel {
  readonly mostSpecificEditWins?: boolean;
  /** Stripped from a gateway's external requests. */
  readonly internalOnlyHeaders?: readonly string[];
  readonly ignorePathParameters?: boolean;
}

export interface HttpVirtualHost extends HttpLevel {
  readonly attemptCountInRequest?: boolean;
  readonly attemptCountInResponse?: boolean;
  readonly timeoutRetryHeader?: boolean;
  readonly cors?: CorsPolicy;
}

export interface HttpWeightedCluster extends HttpLevel {
  readonly hostRewrite?: string;
}

export interface HttpForward {
  /**
   * Set for a route that is not Envoy's. No `x-envoy-*` header is added or obeyed, a timeout that
   * is unset is none, and each one that runs out gives 504.
   */
  readonly plain?: boolean;
  /** From the request's start until its response's headers, over all attempts. Zero is none. */
  readonly answerTimeoutMs?: number;
  /** Until the whole response has come, over all attempts. Zero is none. Unset is Envoy's 15 s. */
  readonly timeoutMs?: number;
  /** Zero is none. Unset leaves it to the connection manager. */
  readonly idleTimeoutMs?: number;
  /** Zero is none. Unset leaves it to the connection manager. */
  readonly maxStreamMs?: number;
  readonly grpcTimeout?: GrpcTimeoutRule;
  readonly internalRedirect?: InternalRedirect;
  /** The route's own, or else its virtual host's. */
  readonly retry?: HttpRetry;
  readonly pathRewrite?: PathRewrite;
  readonly hostRewrite?: HostRewrite;
  readonly appendForwardedHost?: boolean;
  /** All of the route's, if it has one that gRPC does not read. */
  readonly hashPolicies?: readonly HttpHashPolicy[];
  /** Whether each upgrade, by its name in lower case, is allowed. */
  readonly upgrades?: ReadonlyMap<string, boolean>;
  /** Unset is 503. */
  readonly clusterNotFoundStatus?: number;
  readonly cors?: CorsPolicy;
}

/** Makes a request's `grpc-timeout` one of its route's timeouts. */
export interface GrpcTimeoutRule {
  readonly replaces: 'timeout' | 'max_stream_duration';
  /** Zero is no limit. */
  readonly maxMs: number;
  /** Taken off the request's, so that the route gives up before the caller does. */
  readonly offsetMs: number;
}

/** Which of an endpoint's redirects are followed, and never shown to the caller. */
export interface InternalRedirect {
  readonly max: number;
  readonly statuses: readonly number[];
  readonly allowsOtherScheme: boolean;
  /** The headers of the redirect that go into the next request. */
  readonly copiedHeaders: readonly string[];
}

export type PathRewrite =
  | { readonly kind: 'prefix'; readonly prefix: string }
  | ({ readonly kind: 'regex' } & Substitution);

export type HostRewrite =
  | { readonly kind: 'literal'; readonly host: string }
  | { readonly kind: 'header'; readonly name: string }
  | { readonly kind: 'endpoint' }
  | ({ readonly kind: 'path' } & Substitution);

export type HttpHashPolicy = { readonly terminal: boolean } & (
  | { readonly kind: 'header'; readonly name: string; readonly rewrite: Substitution | undefined }
  | { readonly kind: 'channel' | 'source_ip' }
  | { readonly kind: 'query'; readonly name: string }
  | {
      readonly kind: 'cookie';
      readonly name: string;
      /** If set, a request without the cookie is given one. Zero makes a session cookie. */
      readonly ttlMs: number | undefined;
      readonly path: string;
      readonly attributes: readonly (readonly [name: string, value: string])[];
    }
);

export interface HttpRetry {
  readonly retries: number;
  /** The words of `retry_on`, such as `5xx` and `unavailable`. */
  readonly conditions: readonly string[];
  readonly statuses: readonly number[];
  readonly responseHeaders: readonly ValueMatcher[];
  readonly requestHeaders: readonly ValueMatcher[];
  /** Zero is none. */
  readonly perTryMs: number;
  readonly perTryIdleMs: number;
  readonly baseBackoffMs: number;
  readonly maxBackoffMs: number;
  /**
   * How many times to pick again while the host is one already tried. Zero allows the same host.
   */
  readonly repicks: number;
  /** After each run of this many attempts, retries leave the priorities that have been tried. */
  readonly leavesPrioritiesEvery?: number;
  readonly rateLimitedBackoff?: {
    readonly headers: readonly { readonly name: string; readonly format: 'seconds' | 'unix' }[];
    readonly maxMs: number;
  };
  /**
   * In place of Envoy's conditions, backoff and limit for each cluster. With these, the last
   * attempt has no `perTryMs`, and a response that comes before the request has ended is not
   * retried.
   */
  readonly rules?: RetryRules;
}

export interface RetryRules {
  coversResponse(status: number, grpcStatus: string | undefined): boolean;
  coversLoss(loss: Loss): boolean;
  /** `retry` counts from 1. */
  delayMs(retry: number, random: () => number): number;
  /** Earned by requests that need no retry, and spent by retries. */
  readonly budget?: { earn(now: number): void; spend(now: number): boolean };
}

/**
 * How an attempt ended without a response. `fail_fast` is a cluster that stayed unready too long.
 */
export type Loss =
  'connect_failure' | 'unsent' | 'refused_stream' | 'reset' | 'timeout' | 'fail_fast';

export interface Mirror {
  /** One of these two is set. */
  readonly cluster?: string;
  readonly clusterHeader?: string;
  readonly fraction: number;
  readonly fractionKey?: string;
  /** Whether `-shadow` is added to the host. */
  readonly marksHost: boolean;
  readonly hostRewrite?: string;
  /** Set if `hostRewrite` is from a server that is not trusted with one (gRFC A81). */
  readonly untrustedRewrite?: boolean;
  readonly requestHeaders?: readonly HeaderEdits[];
}

export interface Redirect {
  readonly kind: 'redirect';
  readonly status: number;
  readonly scheme?: string;
  readonly host?: string;
  readonly port?: number;
  /** Replaces the whole path. Not set together with `pathRewrite`. */
  readonly path?: string;
  /** @internal */
  readonly pathRewrite?: PathRewrite;
  readonly stripQuery: boolean;
}

export interface DirectResponse {
  readonly kind: 'directResponse';
  readonly status: number;
  /** @internal */
  readonly body: Uint8Array;
  /** @internal Whether a gRPC call takes its status, as in Envoy, rather than failing. */
  readonly answersCalls: boolean;
}

/** What one leaves unset is taken from the policy of a less specific level. */
export interface CorsPolicy {
  readonly origins?: readonly StringMatcher[];
  readonly methods?: string;
  readonly headers?: string;
  readonly exposedHeaders?: string;
  readonly maxAge?: string;
  readonly credentials?: boolean;
  readonly privateNetwork?: boolean;
  readonly forwardsOtherPreflights?: boolean;
  /** The share of requests that it applies to. Only the most specific policy's counts. */
  readonly fraction: number;
  readonly fractionKey?: string;
}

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
