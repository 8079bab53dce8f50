// What a cluster's balancers share, across all the channels of one client.
import type { Cluster } from '../resources/model/clusters';
import type { CallObserver } from './lease';

export interface ClusterServices {
  /** Must be closed. */
  join(cluster: Cluster): ClusterShare;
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
