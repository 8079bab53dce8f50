// What a cluster's balancers share, across all the channels of one client.
import type { Cluster, Endpoint, Locality } from '../resources/model/clusters';
import type { OwnTls } from '../resources/model/health-checks';
import type { Host } from './host';
import type { CallObserver } from './lease';

export interface ClusterServices {
  /** Unset unless metrics are wanted. */
  readonly monitor?: ClusterMonitor | undefined;
  /** Loads on first use. */
  readonly health: HealthService;
  /** Must be closed. */
  join(cluster: Cluster, user?: ClusterUser): ClusterShare;
}

/** Runs active health checks, once for an endpoint however many watch it. */
export interface HealthService {
  /** For a cluster that has checks. Must be closed. */
  join(cluster: Cluster, ownTls?: OwnTls): ClusterHealth;
}

export interface ClusterHealth {
  /** Must be closed. `listener` is called after each probe, and never at once. */
  watch(endpoint: Endpoint, locality: Locality, listener: (passed: boolean) => void): HealthWatch;
  /** The cluster has had a request, so `no_traffic_interval` no longer applies. */
  used(): void;
  close(): void;
}

export interface HealthWatch {
  /** Unset before the first result. The same object until something changes. */
  readonly verdict: Verdict | undefined;
  /** The endpoint has asked, in answer to a request, to be sent no more. */
  exclude(): void;
  close(): void;
}

export interface Verdict {
  /** One that is `DRAINING` has asked to be left out, and is not used even in a panic. */
  readonly health: 'HEALTHY' | 'DEGRADED' | 'UNHEALTHY' | 'TIMEOUT' | 'DRAINING';
  /** Why, unless it is healthy or degraded. It quotes no header or body. */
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
  /** What the circuit breaker limits: calls in flight, those waiting to connect, and retries. */
  readonly requests: { active: number; pending: number; retries: number };
  /** Unset unless the cluster asks for load reports. */
  readonly load: LoadRecorder | undefined;
  /** Calls in flight may still end afterwards. */
  close(): void;
}

export interface LoadRecorder extends CallObserver {
  /** The circuit breaker's drops have no category. */
  dropped(category: string | undefined): void;
}
