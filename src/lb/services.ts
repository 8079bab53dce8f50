// What a cluster's balancers share, across all the channels of one client.
import type { Cluster, Endpoint, Locality } from '../resources/model/clusters';
import type { OwnTls } from '../resources/model/health-checks';
import type { SlidingCount } from '../util/sliding-count';
import type { Host } from './host';
import type { CallObserver } from './lease';

export interface ClusterServices {
  /** This is set while metrics are wanted. */
  readonly monitor?: ClusterMonitor | undefined;
  /** This loads on first use. */
  readonly health: HealthService;
  /** The share must be closed. */
  join(cluster: Cluster, user?: ClusterUser): ClusterShare;
}

/** Runs active health checks, once for an endpoint however many watch it. */
export interface HealthService {
  /** The cluster must have checks, and the result must be closed. */
  join(cluster: Cluster, ownTls?: OwnTls): ClusterHealth;
}

export interface ClusterHealth {
  /** The watch must be closed. `listener` is called after each probe, and never at once. */
  watch(endpoint: Endpoint, locality: Locality, listener: (passed: boolean) => void): HealthWatch;
  /** The cluster has had a request, so `no_traffic_interval` no longer applies. */
  used(): void;
  close(): void;
}

export interface HealthWatch {
  /** This is unset before the first result, and then the same object until something changes. */
  readonly verdict: Verdict | undefined;
  /** The endpoint has asked, in answer to a request, to be sent no more. */
  exclude(): void;
  close(): void;
}

export interface Verdict {
  /** One that is `DRAINING` has asked to be left out, and is not used even in a panic. */
  readonly health: 'HEALTHY' | 'DEGRADED' | 'UNHEALTHY' | 'TIMEOUT' | 'DRAINING';
  /** The reason, unless it is healthy or degraded. It quotes no header or body. */
  readonly failure?: string;
}

/** One balancer's use of a cluster that has endpoints. */
export interface ClusterUser {
  hosts(): Iterable<Host>;
  monitorChanged(): void;
}

export type EjectionReason =
  | 'success_rate'
  | 'failure_percentage'
  | 'success_rate_local_origin'
  | 'failure_percentage_local_origin'
  | 'consecutive_5xx'
  | 'consecutive_gateway_failure'
  | 'consecutive_local_origin_failure';

/** Hears what happens in every cluster. An aggregate's events come under its members' names. */
export interface ClusterMonitor {
  forCluster(name: string): CallObserver;
  ejected(name: string, reason: EjectionReason): void;
}

export interface ClusterShare {
  /** What the circuit breaker limits: calls in flight, those waiting to connect, retries, and a TCP proxy's connections. */
  readonly requests: {
    active: number;
    pending: number;
    retries: number;
    connections: number;
    /** The requests that began lately, where a retry budget goes by those. */
    recent?: SlidingCount;
  };
  /** This is set if the cluster asks for load reports. */
  readonly load: LoadRecorder | undefined;
  /** Calls in flight may still end afterwards. */
  close(): void;
}

export interface LoadRecorder extends CallObserver {
  /** The circuit breaker's drops have no category. */
  dropped(category: string | undefined): void;
}
