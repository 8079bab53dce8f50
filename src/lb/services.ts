// What a cluster's balancers share, across all the channels of one client.
import type { Cluster } from '../resources/model/clusters';
import type { Host } from './host';
import type { CallObserver } from './lease';

export interface ClusterServices {
  /** Unset unless metrics are wanted. */
  readonly monitor?: ClusterMonitor | undefined;
  /** Must be closed. */
  join(cluster: Cluster, user?: ClusterUser): ClusterShare;
}

/** One balancer's use of a cluster that has endpoints. */
export interface ClusterUser {
  hosts(): Iterable<Host>;
  monitorChanged(): void;
}

export type EjectionReason =
  | 'success_rate'
  | 'failure_percentage'
  | 'consecutive_5xx'
  | 'consecutive_gateway_failure'
  | 'consecutive_local_origin_failure';

/** Hears what happens in every cluster. An aggregate's events come under its members' names. */
export interface ClusterMonitor {
  forCluster(name: string): CallObserver;
  retried(name: string): void;
  ejected(name: string, reason: EjectionReason): void;
  refused(name: string, code: 'DROPPED' | 'CIRCUIT_OPEN'): void;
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
