import type { XdsError } from '../../util/errors';
import type { Cluster, Endpoints } from './clusters';
import type { Listener, VirtualHost } from './routes';

/** A cluster with its endpoints, or the reason that it cannot be used. */
export type ResolvedCluster =
  | {
      readonly name: string;
      readonly cluster: Cluster;
      readonly endpoints: Endpoints;
      readonly error?: undefined;
    }
  | {
      readonly name: string;
      readonly cluster?: undefined;
      readonly endpoints?: undefined;
      readonly error: XdsError;
    };

/** Everything that routes a target's calls, with nothing left to arrive. */
export interface TargetSnapshot {
  readonly name: string;
  readonly listener: Listener;
  readonly virtualHost: VirtualHost;
  /** Every cluster that the routes name. */
  readonly clusters: ReadonlyMap<string, ResolvedCluster>;
}
