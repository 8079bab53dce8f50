import type { XdsError } from '../../util/errors';
import type { Cluster, Endpoints } from './clusters';
import type { Listener, ScopedRouteConfiguration, VirtualHost } from './routes';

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

/** A scope with its `virtualHost` or an `error`. One on demand has neither until it is loaded. */
export interface ResolvedScope {
  readonly scope: ScopedRouteConfiguration;
  readonly virtualHost?: VirtualHost;
  readonly error?: XdsError;
}

/** Everything that routes a target's calls, with nothing left to arrive. */
export interface TargetSnapshot {
  readonly name: string;
  readonly listener: Listener;
  /** Set unless `scopes` is. */
  readonly virtualHost?: VirtualHost;
  /** By name, if the Listener has scoped routes. */
  readonly scopes?: ReadonlyMap<string, ResolvedScope>;
  /** Every cluster that the routes name. */
  readonly clusters: ReadonlyMap<string, ResolvedCluster>;
}
