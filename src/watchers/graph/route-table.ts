import type { ConnectionManager, Listener } from '../../resources/model/routes';
import type { RouteConfiguration, VirtualHost } from '../../resources/model/routes';
import type { ResolvedCluster, TargetSnapshot } from '../../resources/model/target';
import type { ClusterCell } from './cluster-cell';

/** One version of a target's routes. It never changes, though its cells do. */
export interface RouteTable {
  readonly listener: Listener;
  readonly http: ConnectionManager;
  readonly routeConfiguration: RouteConfiguration;
  readonly virtualHost: VirtualHost;
  readonly cells: ReadonlyMap<string, ClusterCell>;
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
