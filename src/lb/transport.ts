// All that the engine knows of gRPC or HTTP.
import type { Cluster, Endpoint } from '../resources/model/clusters';

/** `failed` lasts until the endpoint is `ready` again, however often it is retried meanwhile. */
export type ConnectionState = 'idle' | 'connecting' | 'ready' | 'failed';

export interface Connection {
  /** Connects if it is idle. */
  connect(): void;
  /** Requests in flight may finish. Nothing is reported afterwards. */
  close(): void;
}

export interface ConnectionListener {
  /** `idle` means that it needs `connect`: it was lost, or its backoff is over. */
  report(state: ConnectionState, reason?: string): void;
}

export interface Transport<C extends Connection> {
  open(endpoint: Endpoint, cluster: Cluster, listener: ConnectionListener): C;
}
