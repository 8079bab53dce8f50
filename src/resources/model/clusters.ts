export interface Cluster {
  readonly name: string;
  readonly discovery: Discovery;
  readonly policy: PolicyConfig;
  readonly connectTimeoutMs: number;
}

/** Where a cluster's endpoints come from. */
export type Discovery = { readonly kind: 'eds'; readonly name: string };

export interface PolicyConfig {
  readonly name: string;
  /** Whether a locality is chosen by weight first, and the policy then picks within it. */
  readonly byLocality: boolean;
  /** Plain data, read by the policy. */
  readonly settings: unknown;
}

/** A ClusterLoadAssignment. */
export interface Endpoints {
  readonly name: string;
  /** Most preferred first. */
  readonly priorities: readonly (readonly Locality[])[];
  readonly drops: readonly Drop[];
}

export interface Locality {
  readonly region: string;
  readonly zone: string;
  readonly subZone: string;
  readonly weight: number;
  readonly endpoints: readonly Endpoint[];
}

export type Health = 'UNKNOWN' | 'HEALTHY' | 'UNHEALTHY' | 'DRAINING' | 'TIMEOUT' | 'DEGRADED';

export interface Endpoint {
  /** `10.0.0.1:80` or `[::1]:80`. */
  readonly address: string;
  readonly weight: number;
  readonly health: Health;
}

export interface Drop {
  readonly category: string;
  /** From 0 to 1. */
  readonly fraction: number;
}
