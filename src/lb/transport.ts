// All that the engine knows of gRPC or HTTP.
import type { Cluster, Endpoint, Locality } from '../resources/model/clusters';
import type { OwnTls } from '../resources/model/health-checks';
import type { Environment } from '../util/environment';
import type { XdsError } from '../util/errors';
import type { LoadReport } from './load-report';

/** `failed` lasts until the endpoint is `ready` again, however often it is retried meanwhile. */
export type ConnectionState = 'idle' | 'connecting' | 'ready' | 'failed';

export interface Connection {
  /** What holds it up, while that is something other than the endpoint. */
  readonly obstacle?: XdsError | undefined;
  /** Connects if it is idle. */
  connect(): void;
  /** Requests in flight may finish. Nothing is reported afterwards. */
  close(): void;
  /**
   * Asks a ready endpoint for its load at an interval, until the returned function is called. That
   * must happen once it is no longer ready.
   */
  watchLoad?(watcher: LoadWatcher): () => void;
}

export interface LoadWatcher {
  readonly intervalMs: number;
  readonly env: Environment;
  reported(report: LoadReport): void;
}

export interface ConnectionListener {
  /** `idle` means that it needs `connect`: it was lost, or its backoff is over. */
  report(state: ConnectionState, reason?: string | XdsError): void;
}

export interface Transport<C extends Connection> {
  /** The TLS that its connections get where the cluster asks for none, which probes must use too. */
  readonly ownTls?: OwnTls | undefined;
  open(endpoint: Endpoint, cluster: Cluster, listener: ConnectionListener, locality: Locality): C;
}
