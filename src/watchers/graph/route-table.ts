import type { ConfigSource } from '../../resources/model/config-source';
import type {
  ConnectionManager,
  Listener,
  RouteConfiguration,
  VirtualHost,
} from '../../resources/model/routes';
import type { ResolvedCluster, TargetSnapshot } from '../../resources/model/target';
import type { XdsError } from '../../util/errors';
import type { ClusterCell } from './cluster-cell';

/** One version of a target's routes. It never changes, though its cells do. */
export interface RouteTable {
  readonly listener: Listener;
  readonly http: ConnectionManager;
  readonly routeConfiguration: RouteConfiguration;
  readonly virtualHost: VirtualHost;
  readonly cells: ReadonlyMap<string, ClusterCell>;
  /** The resources that its routes and its virtual host came as, unless they were inline. */
  readonly origin: Readonly<
    Record<'routes' | 'host', { name: string; source: ConfigSource | undefined } | undefined>
  >;
}

/** The live state of the routes that a request is to use. */
export interface Routing {
  /** The table that serves. With none before it, its cells may still be warming. */
  readonly table: RouteTable | undefined;
  /** Why there is no table, if that is known. */
  readonly error: XdsError | undefined;
  /** The routes were removed a moment ago, and calls wait to see whether the Listener follows. */
  readonly paused: boolean;
}

/** Undefined while any cluster is still on its way. */
export function snapshotOf(name: string, table: RouteTable): TargetSnapshot | undefined {
  const clusters = new Map<string, ResolvedCluster>();
  for (const cell of table.cells.values()) {
    if (!cell.resolved || !cell.settled) return undefined;
    clusters.set(cell.name, cell.resolved);
  }
  return { name, listener: table.listener, virtualHost: table.virtualHost, clusters };
}
