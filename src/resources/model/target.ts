import type { XdsError } from '../../util/errors';
import type { Cluster, Endpoints } from './clusters';
import type { Listener, VirtualHost } from './routes';

/** A cluster with its `endpoints`, an aggregate with its `members`, or an `error`. */
export interface ResolvedCluster {
  readonly name: string;
  /** Set unless `error` is. */
  readonly cluster?: Cluster;
  readonly endpoints?: Endpoints;
  /** Most preferred first, with nested aggregates flattened. */
  readonly members?: readonly ResolvedCluster[];
  /** Why it cannot be used. */
  readonly error?: XdsError;
}

/** Everything that routes a target's calls, with nothing left to arrive. */
export interface TargetSnapshot {
  readonly name: string;
  readonly listener: Listener;
  readonly virtualHost: VirtualHost;
  /** Every cluster that the routes name. */
  readonly clusters: ReadonlyMap<string, ResolvedCluster>;
}
