// What a cluster's balancers share, across all the channels of one client.
import type { Cluster } from '../resources/model/clusters';
import type { CallObserver } from './lease';

export interface ClusterServices {
  /** Must be closed. `cluster` is not an aggregate. */
  join(cluster: Cluster): ClusterShare;
}

export interface ClusterShare {
  /** The calls in flight and those waiting for a connection, which the circuit breaker limits. */
  readonly requests: { active: number; pending: number };
  /** Unset unless the cluster asks for load reports. */
  readonly load: LoadRecorder | undefined;
  /** Calls in flight may still end afterwards. */
  close(): void;
}

export interface LoadRecorder extends CallObserver {
  /** The circuit breaker's drops have no category. */
  dropped(category: string | undefined): void;
}
