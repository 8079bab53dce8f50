import type { IstioCluster } from '../../util/environment';
import type { ConfigSource } from './config-source';
import type { ConnectionSettings, Http1Options, Http2Keepalive } from './connections';
import type { ClusterChecks, EndpointChecks } from './health-checks';
import type { HttpHashPolicy } from './http';
import type { ValueMatcher } from './matchers';
import type { HttpFilter } from './routes';
import type { MeshedPeer, UpstreamTls } from './tls';

export interface Cluster {
  readonly name: string;
  readonly discovery: Discovery;
  readonly policy: PolicyConfig;
  readonly connectTimeoutMs: number;
  /** @internal Whether the cluster set that itself. HTTP requests do not use the profile's default. */
  readonly setsConnectTimeout?: true;
  /** @internal Whether a request that came over HTTP/2 stays so, though others use HTTP/1.1. */
  readonly followsCaller?: true;
  /** @internal Set if requests wait this long for a ready endpoint, and then fail as timed out. */
  readonly failFastMs?: number;
  /** The circuit breaker: how many calls may be in flight from one client. */
  readonly maxRequests: number;
  /** @internal How many may wait for a connection. Unset is no limit. */
  readonly maxPendingRequests: number | undefined;
  /**
   * Below this share of healthy endpoints, from 0 to 1, all are used. It is unset without the
   * rule `spillsByHealth`: each call then goes to the best priority that is usable at all.
   * @internal
   */
  readonly panicThreshold: number | undefined;
  /** @internal */
  readonly outlierDetection: OutlierDetection | undefined;
  /** @internal */
  readonly loadReporting: LoadReporting | undefined;
  /** @internal In which states an endpoint keeps the sessions that are tied to it. */
  readonly affinityHealth: readonly Health[];
  /** @internal This is unset if the cluster asks for no TLS. */
  readonly security?: ClusterSecurity;
  /** @internal These apply to gRPC calls and HTTP requests alike. */
  readonly connection?: ConnectionSettings;
  /** @internal These are the settings that only HTTP requests use. */
  readonly http?: ClusterHttp;
  /** @internal */
  readonly healthChecks?: ClusterChecks;
  /** @internal The cluster's own HTTP filters, which run after the Listener's. */
  readonly filters?: readonly HttpFilter[];
  /** @internal */
  readonly istio?: IstioCluster;
  /** @internal They take the place of a route's. */
  readonly hashPolicies?: readonly HttpHashPolicy[];
  /** @internal Whether every connection is renewed when an endpoint comes or goes. */
  readonly reconnectsOnHostChange?: boolean;
  /** @internal Whether a TCP proxy's connections end when their endpoint is ejected or fails its checks. */
  readonly closesOnHealthFailure?: boolean;
  /**
   * A valid setting that this library lacks, beginning with its path. Every request to the cluster
   * fails, and the other properties may be stand-ins.
   */
  readonly unsupported?: string;
}

/** What is unset has Envoy's default. */
export interface ClusterHttp {
  readonly protocol?: HttpProtocol;
  readonly maxConnections?: number | undefined;
  readonly maxConnectionsPerHost?: number | undefined;
  readonly maxPendingRequests?: number | undefined;
  readonly maxRetries?: number | undefined;
  /**
   * In place of `maxRetries`: a share, from 0 to 1, of the requests that are under way, or of those
   * that began in the last `intervalMs` unless that is zero.
   */
  readonly retryBudget?:
    { readonly share: number; readonly minimum: number; readonly intervalMs: number } | undefined;
  /** If it is set, a response counts against its endpoint exactly when it matches all of one list. */
  readonly errors?: readonly (readonly ValueMatcher[])[];
  readonly outlierDetection?: OutlierDetection | undefined;
  /** Why it can take no HTTP request: a setting that we lack or, under `grpc`, an invalid one. */
  readonly problem?: string;
}

export interface HttpProtocol {
  /** `auto` is whichever the TLS handshake agrees on. */
  readonly version: 'http1' | 'http2' | 'auto';
  readonly http1?: Http1Options | undefined;
  /** With zero, an idle connection is never closed. */
  readonly idleTimeoutMs?: number | undefined;
  readonly maxRequestsPerConnection?: number | undefined;
  readonly maxConcurrentStreams?: number | undefined;
}

/** Wherever `tls` is unset, the channel's fallback credentials apply. */
export interface ClusterSecurity {
  /** This is for the endpoints that none of `matches` selects. */
  readonly tls: UpstreamTls | undefined;
  readonly matches: readonly {
    readonly name: string;
    readonly labels: Labels;
    readonly tls: UpstreamTls | undefined;
  }[];
}

/** Metadata under `envoy.transport_socket_match`. Each value is JSON text. */
export type Labels = Readonly<Record<string, string>>;

/** Where a cluster's endpoints come from. */
export type Discovery =
  | {
      readonly kind: 'eds';
      readonly name: string;
      /** @internal */
      readonly source?: ConfigSource;
    }
  | { readonly kind: 'static'; readonly endpoints: Endpoints }
  | DnsDiscovery
  /** The one endpoint is whatever host and port the target names, unless it has a port of its own. */
  | { readonly kind: 'original_dst'; readonly port?: number }
  /** Other clusters, most preferred first. */
  | { readonly kind: 'aggregate'; readonly clusters: readonly string[] };

export interface DnsDiscovery {
  /** A logical name is one endpoint with several addresses; a strict one, an endpoint for each. */
  readonly kind: 'logical_dns' | 'strict_dns';
  /** Their addresses have host names. */
  readonly endpoints: Endpoints;
  readonly family: 'all' | 'v4' | 'v6' | 'prefer_v4' | 'prefer_v6';
  readonly refreshMs: number;
  /** @internal Up to this is added to each wait between answers, at random. */
  readonly jitterMs: number;
  /** @internal Set if records' TTLs say when to ask again, but no sooner than `minMs`. */
  readonly ttl: { readonly minMs: number } | undefined;
  /** @internal The waits after failures, which double from the first to the second. */
  readonly retryMs: readonly [number, number] | undefined;
  /** @internal */
  readonly resolver: DnsResolver;
}

export interface DnsResolver {
  /** The DNS servers to ask, in place of the system's resolver. */
  readonly servers: readonly string[];
  /** Whether they are asked only if the system has none of its own. */
  readonly isFallback: boolean;
  readonly usesSearchDomains: boolean;
  /** Whether a family is left out if this host has no address in it. */
  readonly routableOnly: boolean;
}

/** Each `enforcing` is the chance, from 0 to 1, that a host that breaks a rule is ejected. */
export interface OutlierDetection {
  readonly intervalMs: number;
  readonly baseEjectionMs: number;
  readonly maxEjectionMs: number;
  /** Up to this is added to each ejection, at random. */
  readonly jitterMs: number;
  readonly maxEjectionPercent: number;
  readonly successRate: EjectionRule & { readonly stdevFactor: number };
  readonly failurePercentage: EjectionRule & { readonly threshold: number };
  /** Envoy's further rules apply to HTTP requests, and under `ejectsOnConsecutiveFailures`. */
  readonly http?: HttpEjection;
}

export interface HttpEjection {
  readonly serverErrors: StreakRule;
  readonly gatewayFailures: StreakRule;
  /** Set if failed connections, resets and timeouts are counted apart from the server's answers. */
  readonly localOrigin: LocalOriginRules | undefined;
  /** Whether one host may be ejected even if that is over `maxEjectionPercent`. */
  readonly alwaysEjectOne: boolean;
}

export interface LocalOriginRules extends RateRules {
  readonly failures: StreakRule;
}

export type RateRules = Pick<OutlierDetection, 'successRate' | 'failurePercentage'>;

export interface StreakRule {
  /** How many failures in a row eject a host. Zero is never. */
  readonly length: number;
  readonly enforcing: number;
}

export interface EjectionRule {
  readonly enforcing: number;
  readonly minimumHosts: number;
  readonly requestVolume: number;
}

export interface LoadReporting {
  /** The server that sent the cluster, by its place in `dump().servers` or `id` in `sources`. */
  readonly server: number;
  /** This is empty unless the cluster sets `service_name`. */
  readonly serviceName: string;
  /** Which of the backends' ORCA metrics to pass on (gRFC A85). */
  readonly metrics: readonly string[];
}

export interface PolicyConfig {
  readonly name: string;
  /** @internal Whether a locality is chosen by weight first, and the policy picks within it. */
  readonly byLocality: boolean;
  /** @internal Plain data, read by the policy. */
  readonly settings: unknown;
  /** @internal */
  readonly zoneAware?: ZoneAwareness | undefined;
  /** @internal Set by grpc-js's policy of that name, and takes the place of the cluster's. */
  readonly outlierDetection?: OutlierDetection | undefined;
}

/** Envoy's preference for the caller's own locality. */
export interface ZoneAwareness {
  /** The share of requests that it applies to, from 0 to 1. */
  readonly share: number;
  /** It does not apply to a priority with fewer healthy endpoints. */
  readonly minClusterSize: number;
  /** With this many healthy endpoints, the caller's locality takes every request. */
  readonly forcedFrom: number | undefined;
  /** Whether a locality's size is the weight of its endpoints, rather than their number. */
  readonly byWeight: boolean;
  /** Whether a priority in panic takes no request, rather than using its unhealthy endpoints. */
  readonly failsOnPanic: boolean;
}

/** A ClusterLoadAssignment. */
export interface Endpoints {
  readonly name: string;
  /** Most preferred first. */
  readonly priorities: readonly (readonly Locality[])[];
  readonly drops: readonly Drop[];
  /**
   * A priority or locality takes its full share while this times its healthy share is 1 or more.
   */
  readonly overprovisioning: number;
  /** @internal Whether a priority's healthy share goes by its endpoints' weights. */
  readonly weighsHealth?: boolean;
  /** @internal They may be used for this long after they were last sent. */
  readonly staleAfterMs?: number;
  /** @internal A target fills it in for a zone-aware cluster. */
  readonly callers?: Callers;
  /** A valid setting that this library lacks, beginning with its path. No endpoint is listed. */
  readonly unsupported?: string;
}

/** The fleet that this client belongs to: the bootstrap's local cluster. */
export interface Callers {
  /** The key of this client's own locality. */
  readonly ownLocality: string;
  readonly localities: readonly Locality[];
}

export interface Locality {
  readonly region: string;
  readonly zone: string;
  readonly subZone: string;
  readonly weight: number;
  readonly endpoints: readonly Endpoint[];
  /** @internal Set if its endpoints come in resources of their own. A target has them filled in. */
  readonly leds?: LedsConfig;
  /** @internal */
  readonly socketLabels?: Labels;
}

export interface LedsConfig {
  /** A glob of LbEndpoints if it ends in `/*`, and otherwise an LbEndpointCollection. */
  readonly name: string;
  readonly source: ConfigSource | undefined;
}

export type Health = 'UNKNOWN' | 'HEALTHY' | 'UNHEALTHY' | 'DRAINING' | 'TIMEOUT' | 'DEGRADED';

export interface Endpoint {
  /** `10.0.0.1:80`, `[::1]:80` or `unix:/run/orders.sock`. */
  readonly address: string;
  /** Other ways to reach the same server. */
  readonly additionalAddresses: readonly string[];
  /** The authority for routes with `auto_host_rewrite`. It may be empty. */
  readonly hostname: string;
  /** Stands for the address in a hash ring, if it is not empty. */
  readonly hashKey: string;
  readonly weight: number;
  readonly health: Health;
  /** What Linkerd says of it: its pod, zone and so on. @internal */
  readonly labels?: Readonly<Record<string, string>>;
  /** @internal */
  readonly healthChecks?: EndpointChecks;
  /** @internal What istiod says of its workload, as five names with `;` between them. */
  readonly workload?: string;
  /** @internal */
  readonly socketLabels?: Labels;
  /** @internal Set if it must be called over mutual TLS, whatever its cluster or channel says. */
  readonly peer?: MeshedPeer;
  /** @internal Takes the place of its cluster's. */
  readonly http2Keepalive?: Http2Keepalive;
}

export interface Drop {
  readonly category: string;
  /** From 0 to 1. */
  readonly fraction: number;
}
