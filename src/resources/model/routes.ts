import type { ConfigSource } from './config-source';
import type {
  DirectResponse,
  GrpcTimeoutRule,
  HttpForward,
  HttpLevel,
  HttpRouteConfiguration,
  HttpVirtualHost,
  HttpWeightedCluster,
  RateLimitRule,
  Redirect,
} from './http';
import type { HttpSettings } from './http-settings';
import type { ExtensionSource, SocketListener, TcpProxy } from './listener';
import type { PathMatcher, Regex, ValueMatcher } from './matchers';
import type { AlpnOverrides } from './tls';

export interface Listener {
  readonly name: string;
  /** Unset for a Listener that has no routes for a client, such as a TCP proxy. */
  readonly http: ConnectionManager | undefined;
  /**
   * Set if its connection manager comes by ECDS. Only a target's Listener then has `http`.
   * @internal
   */
  readonly discovery?: ExtensionSource;
  /** @internal It takes the place of `http` for a target, if the Listener is a TCP proxy. */
  readonly tcp?: ConnectionManager | undefined;
  /** Why `http` is unset, if its filter chains were read. */
  readonly unusable?: string;
  /** @internal The setting that we lack, if that is why an API listener is unusable. */
  readonly problem?: string;
  /** @internal It is set unless this is an API listener. */
  readonly socket?: SocketListener;
  /** @internal It changes with the Listener's TLS and authorization settings, and with no others. */
  readonly securityId?: string;
}

export interface ConnectionManager {
  /**
   * The routes themselves, or the name of the RouteConfiguration that has them. Unset with scopes.
   */
  readonly routes?: RouteConfiguration | string;
  /** @internal */
  readonly scoped?: ScopedRoutes;
  /** @internal */
  readonly routesSource?: ConfigSource;
  /** In order. The router that ends every chain is left out, unless it has settings. */
  readonly filters: readonly HttpFilter[];
  /** For routes that set no timeout of their own. Zero is none. */
  readonly timeoutMs: number;
  /** @internal Unset if all are at their defaults. */
  readonly settings?: HttpSettings;
  /** @internal It is set if this stands for a TCP proxy. Its first route then has the clusters. */
  readonly tcp?: TcpProxy;
  /** @internal */
  readonly alpn?: AlpnOverrides;
  /** @internal Whether it has `tracing`. We make no spans, but send the headers that go with them. */
  readonly traces?: true;
}

export interface FilterConfig {
  /**
   * The message name of the filter's configuration in a chain. Empty if it is only turned on or
   * off.
   */
  readonly type: string;
  readonly config: unknown;
  readonly disabled: boolean;
  /** @internal What we lack in it, which fails the requests that reach it. */
  readonly unsupported?: string | undefined;
}

export interface HttpFilter extends FilterConfig {
  readonly name: string;
  /**
   * Set if its configuration comes by ECDS. Only a target's Listener has that filled in.
   * @internal
   */
  readonly discovery?: ExtensionSource;
  /** @internal Whether channels and dispatchers go without it. It is set only if it guards callers. */
  readonly waived?: boolean | undefined;
  /** @internal Why it has no configuration, which fails the calls that reach it. */
  readonly problem?: string;
  /**
   * @internal The target's discovered filters as they are now, by name. Routes may serve on while
   * newer ones warm, and a config's change or expiry must not wait for that.
   */
  readonly latest?: () => ReadonlyMap<string, HttpFilter>;
  /** @internal The `FilterDefinition` of a filter that no xDS resource can name. */
  readonly definition?: () => unknown;
}

/** By filter name. The most specific level wins. */
export type FilterOverrides = Readonly<Record<string, FilterConfig | undefined>>;

export interface RouteConfiguration {
  readonly name: string;
  readonly virtualHosts: readonly VirtualHost[];
  /** @internal Set if a host that none of them covers is asked for on demand. */
  readonly vhds?: { readonly source: ConfigSource | undefined };
  readonly ignorePort: boolean;
  /** @internal If so, the domains are in lower case. */
  readonly ignoreCase: boolean;
  /** @internal */
  readonly http?: HttpRouteConfiguration;
  /** @internal */
  readonly filterOverrides: FilterOverrides;
}

export interface VirtualHost {
  readonly name: string;
  /** In lower case. */
  readonly domains: readonly string[];
  readonly routes: readonly Route[];
  /** @internal */
  readonly http?: HttpVirtualHost;
  /** @internal */
  readonly rateLimits?: readonly RateLimitRule[];
  /** @internal */
  readonly filterOverrides: FilterOverrides;
}

export interface Route {
  readonly name: string;
  /** What a Linkerd tap shows and matches. @internal */
  readonly labels?: Readonly<Record<string, string>>;
  readonly match: RouteMatch;
  readonly action: RouteAction;
  /** @internal */
  readonly http?: HttpLevel;
  /** @internal */
  readonly filterOverrides: FilterOverrides;
  /** @internal An encoded Metadata message, which only a filter that asks for it decodes. */
  readonly metadata?: Uint8Array;
  /** @internal The name of its spans, which a connection manager that `traces` passes on. */
  readonly operation?: string;
}

export interface RouteMatch {
  readonly path: PathMatcher;
  readonly headers: readonly ValueMatcher[];
  readonly query: readonly ValueMatcher[];
  /** Matches gRPC requests only. */
  readonly grpcOnly: boolean;
  /** The share of otherwise matching requests that it takes, from 0 to 1. */
  readonly fraction: number;
  /** The runtime key that overrides `fraction`. */
  readonly fractionKey?: string;
  /** @internal Set if gRPC calls pass over the route. */
  readonly httpOnly?: boolean;
  /**
   * Set if it takes only what `require_tls` turns away: any request without TLS, or an external
   * one.
   * @internal
   */
  readonly withoutTls?: 'all' | 'external';
  /** @internal What else a request must meet, that none of the above can say. */
  readonly conditions?: readonly RouteCondition[];
}

/** @internal */
export interface RouteCondition {
  /** For people, such as `method is GET`. */
  readonly description: string;
  matches(request: {
    readonly path: string;
    readonly dynamicMetadata?: ReadonlyMap<string, unknown> | undefined;
    header(name: string): string | undefined;
  }): boolean;
}

export type RouteAction =
  | ForwardAction
  | Redirect
  | DirectResponse
  /** A server gives the request to its application. */
  | { readonly kind: 'nonForwarding' }
  /** It fails the requests that match. `field` is the setting that we lack, or that is invalid. */
  | {
      readonly kind: 'unsupported';
      readonly field: string;
      /** @internal It begins with the field's path. */
      readonly problem: string;
    };

export interface ForwardAction {
  readonly kind: 'forward';
  /** At least one has a weight above zero. One that has none has a `weightKey`. */
  readonly clusters: readonly WeightedCluster[];
  /** From a gRPC call's start. Zero is none. Unset leaves it to the connection manager. */
  readonly timeoutMs: number | undefined;
  /** From the end of a gRPC call's request to the end of its response. Unset or zero is none. */
  readonly responseTimeoutMs?: number;
  /** @internal For gRPC calls. */
  readonly grpcTimeout?: GrpcTimeoutRule;
  /** The route's own, or else its virtual host's. */
  readonly retry: RetryPolicy | undefined;
  /** @internal */
  readonly hashPolicies: readonly HashPolicy[];
  /** Whether a request's authority becomes its endpoint's `hostname`. */
  readonly rewritesHost: boolean;
  /** Set, with no `clusters`, if a request names its cluster in this header. */
  readonly clusterHeader?: string;
  /**
   * @internal Set if a cluster with no endpoints is passed over while another has some. If none
   * with a weight has, the first without a weight that does is used.
   */
  readonly skipsEmpty?: boolean;
  /** @internal */
  readonly http?: HttpForward;
  /** @internal */
  readonly rateLimits?: readonly RateLimitRule[];
  /** @internal Whether the virtual host's rate limits apply as well as the route's own. */
  readonly includesHostRateLimits?: boolean;
}

export interface RetryPolicy {
  /** How many attempts may follow the first. */
  readonly retries: number;
  /** The gRPC statuses that are retried. */
  readonly grpcCodes: readonly number[];
  /** The wait doubles with each retry, from the base to the maximum. */
  readonly baseBackoffMs: number;
  readonly maxBackoffMs: number;
}

/**
 * One part of a request's hash. After a `terminal` one, the rest count only if there is no hash
 * yet.
 */
export type HashPolicy = { readonly terminal: boolean } & (
  | {
      readonly kind: 'header';
      readonly name: string;
      readonly rewrite: { readonly regex: Regex; readonly substitution: string } | undefined;
    }
  | { readonly kind: 'channel' }
);

export interface WeightedCluster {
  readonly name: string;
  readonly weight: number;
  /** The runtime key that overrides `weight`. */
  readonly weightKey?: string;
  /** @internal Set if it keeps its share under `skipsEmpty`, because a filter answers for it. */
  readonly neverSkipped?: boolean;
  /** @internal */
  readonly http?: HttpWeightedCluster;
  /** @internal */
  readonly filterOverrides: FilterOverrides;
}

/** A connection manager's way of choosing a RouteConfiguration for each request. */
export interface ScopedRoutes {
  readonly name: string;
  /** How each part of a request's key is found, in order. */
  readonly fragments: readonly KeyFragment[];
  /** Unset if they are discovered, from `scopesSource`. */
  readonly scopes: readonly ScopedRouteConfiguration[] | undefined;
  readonly scopesSource?: ConfigSource;
  /** For the scopes that name their routes. */
  readonly routesSource?: ConfigSource;
}

export interface KeyFragment {
  /** In lower case. */
  readonly header: string;
  /** What divides the header into elements. If empty, it is all one element. */
  readonly separator: string;
  /** The element at this index, or the value of the first that has this key. */
  readonly element: number | { readonly key: string; readonly separator: string };
}

/** One scope: the routes of the requests that have its key. */
export interface ScopedRouteConfiguration {
  readonly name: string;
  readonly key: readonly string[];
  /** The routes themselves, or the name of the RouteConfiguration that has them. */
  readonly routes: RouteConfiguration | string;
  /** Whether its routes and clusters are left unfetched until a request needs them. */
  readonly onDemand: boolean;
}
