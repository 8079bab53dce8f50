import type { BackoffPolicy } from '../util/backoff';

/** Whose defaults apply where gRPC and Envoy read the same resource differently. */
export type Profile = 'grpc' | 'envoy';

/** All that a profile decides. Code asks for a rule, and never for the profile's name. */
export interface Rules {
  // Validation
  /** Whether a resource is NACKed for a filter or a policy that we lack, as the gRFCs say. */
  readonly nacksUnsupported: boolean;
  /** Whether a resource is NACKed for a fault in a setting that gRPC's own clients do not read. */
  readonly validatesProxySettings: boolean;
  /** Whether a server may rewrite hosts, and name files and other servers, without being marked trusted. */
  readonly trustsEveryServer: boolean;

  // Config sources
  readonly streamBackoff: BackoffPolicy;
  /** Whether all Listeners and Clusters are fetched, and not only those that are called. */
  readonly subscribesToAll: boolean;
  readonly usesInitialFetchTimeout: boolean;
  /** Whether routes and endpoints that a Delta response removes serve while anything names them. */
  readonly keepsRemovedWhileNamed: boolean;

  // Routing
  /** Whether an optional RBAC filter fails a client's requests, rather than being skipped. */
  readonly enforcesOptionalFilters: boolean;
  /** Whether gRPC calls meet direct responses, `require_tls` and the route settings that we lack. */
  readonly routesCallsAsHttp: boolean;
  readonly ignoresDomainCase: boolean;
  /** Whether a header matcher with a name alone tests for presence. gRPC has no such form. */
  readonly bareHeaderMatchesPresence: boolean;
  readonly usesRuntimeWeights: boolean;
  readonly allowsZeroRetries: boolean;
  /** The default of a route's `timeout`. Unset if gRPC calls ignore that field (gRFC A31). */
  readonly routeTimeoutMs: number | undefined;
  /** Whether RBAC sees a caller's SNI on a server. gRPC takes it to be empty (gRFC A41). */
  readonly matchesServerName: boolean;

  // Balancing
  /** Whether overprovisioning, degraded endpoints, panic and zone-aware routing apply. */
  readonly spillsByHealth: boolean;
  /** Whether localities are weighed without `locality_weighted_lb_config` (gRFC A27). */
  readonly alwaysWeighsLocalities: boolean;
  /** Whether round robin and least request take notice of endpoints' weights. */
  readonly weighsEndpoints: boolean;
  /** Whether a repeated locality or address, or a gap in priorities, is NACKed (gRFC A27). */
  readonly strictAssignments: boolean;
  /** Whether consecutive failures eject an endpoint of gRPC calls. gRFC A50 has only rates. */
  readonly ejectsOnConsecutiveFailures: boolean;
  /** Least request takes a larger `choice_count` for this (gRFC A48). */
  readonly maxChoiceCount: number;
  /** Ring hash takes a larger size for this, since all clients must build one ring (gRFC A42). */
  readonly maxRingSize: number;
  /** Whether ring hash needs its hash function to be named. */
  readonly requiresHashFunction: boolean;

  // Connections
  readonly connectTimeoutMs: number;
  /** The default of that circuit breaker. Unset is no limit. */
  readonly maxPendingRequests: number | undefined;
  /** Whether a cluster that names no version of HTTP takes its caller's. Envoy's takes HTTP/1.1. */
  readonly followsCallerByDefault: boolean;
  /** Whether `dns_lookup_family: AUTO` tries both families (gRFC A61). */
  readonly dnsTriesBothFamilies: boolean;
  /** Whether the `hostname` of an endpoint found by DNS includes its port (gRFC A81). */
  readonly dnsHostnameHasPort: boolean;
}

export const RULES: Readonly<Record<Profile, Rules>> = {
  grpc: {
    nacksUnsupported: true,
    validatesProxySettings: false,
    trustsEveryServer: false,
    streamBackoff: { initialMs: 1000, maxMs: 120_000, multiplier: 1.6 },
    subscribesToAll: false,
    usesInitialFetchTimeout: false,
    keepsRemovedWhileNamed: false,
    enforcesOptionalFilters: false,
    routesCallsAsHttp: false,
    ignoresDomainCase: false,
    bareHeaderMatchesPresence: false,
    usesRuntimeWeights: false,
    allowsZeroRetries: false,
    routeTimeoutMs: undefined,
    matchesServerName: false,
    spillsByHealth: false,
    alwaysWeighsLocalities: true,
    weighsEndpoints: false,
    strictAssignments: true,
    ejectsOnConsecutiveFailures: false,
    maxChoiceCount: 10,
    maxRingSize: 4096,
    requiresHashFunction: true,
    connectTimeoutMs: 20_000,
    maxPendingRequests: undefined,
    followsCallerByDefault: true,
    dnsTriesBothFamilies: true,
    dnsHostnameHasPort: true,
  },
  envoy: {
    nacksUnsupported: false,
    validatesProxySettings: true,
    trustsEveryServer: true,
    streamBackoff: { initialMs: 500, maxMs: 30_000, multiplier: 2 },
    subscribesToAll: true,
    usesInitialFetchTimeout: true,
    keepsRemovedWhileNamed: true,
    enforcesOptionalFilters: true,
    routesCallsAsHttp: true,
    ignoresDomainCase: true,
    bareHeaderMatchesPresence: true,
    usesRuntimeWeights: true,
    allowsZeroRetries: true,
    routeTimeoutMs: 15_000,
    matchesServerName: true,
    spillsByHealth: true,
    alwaysWeighsLocalities: false,
    weighsEndpoints: true,
    strictAssignments: false,
    ejectsOnConsecutiveFailures: true,
    maxChoiceCount: Infinity,
    maxRingSize: Infinity,
    requiresHashFunction: false,
    connectTimeoutMs: 5_000,
    maxPendingRequests: 1024,
    followsCallerByDefault: false,
    dnsTriesBothFamilies: false,
    dnsHostnameHasPort: false,
  },
};
