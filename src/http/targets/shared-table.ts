import type { RouteConfiguration, VirtualHost } from '../../resources/model/routes';
import { clustersOf } from '../../resources/route/route-clusters';
import { RouteConfigurationType } from '../../resources/types';
import type { RouteGraph } from '../../watchers/graph/route-graph';
import type { RouteTable } from '../../watchers/graph/route-table';
import { type Link, relink } from '../../watchers/graph/routes-link';
import type { Resources } from '../../watchers/store/store';
import type { ClusterHolder, ClusterPool, HeldCluster } from './cluster-pool';

export interface TableUser {
  /** The table that it is warming, or else the one that it serves. */
  readonly newest: SharedTable | undefined;
  refresh(): void;
}

/** One version of one virtual host, with its clusters. All the hosts that it covers share it. */
export class SharedTable implements ClusterHolder {
  readonly table: RouteTable;
  readonly clusters = new Map<string, HeldCluster>();
  readonly resources: Resources;
  private readonly unsettled = new Set<HeldCluster>();
  private readonly users = new Set<TableUser>();
  /** Its routes' TTL holds even once the Listener has left them. */
  private readonly origin: Link<RouteConfiguration> | undefined;

  constructor(
    private readonly graph: RouteGraph,
    private readonly routes: RouteTable,
    virtualHost: VirtualHost,
    private readonly pool: ClusterPool,
    private readonly onClose: () => void,
  ) {
    this.resources = pool.resources;
    for (const name of clustersOf(routes.routeConfiguration, virtualHost)) {
      const cluster = pool.hold(name, this);
      this.clusters.set(name, cluster);
      if (!cluster.cell.settled) this.unsettled.add(cluster);
    }
    const cells = new Map([...this.clusters].map(([name, { cell }]) => [name, cell]));
    this.table = { ...routes, virtualHost, cells };
    this.origin = relink(undefined, RouteConfigurationType, routes.origin.routes, this);
  }

  /** Whether each cluster has a value, or an error of its own. */
  get warm(): boolean {
    return this.unsettled.size === 0;
  }

  get expired(): boolean {
    return this.origin?.expired === true;
  }

  get isNewest(): boolean {
    if (this.graph.outgoing || this.graph.table !== this.routes) return false;
    for (const user of this.users) if (user.newest === this) return true;
    return false;
  }

  join(user: TableUser): void {
    this.users.add(user);
    if (this.users.size === 1) this.reviewRemovals();
  }

  leave(user: TableUser): void {
    if (!this.users.delete(user) || this.users.size > 0) return;
    this.onClose();
    this.origin?.cancel();
    for (const cluster of this.clusters.values()) this.pool.release(cluster, this);
  }

  /** Whether a removed cluster goes on serving depends on whether the newest routes name it. */
  reviewRemovals(): void {
    for (const { cell } of this.clusters.values()) if (cell.lingering) this.pool.touch(cell);
  }

  clusterChanged(cluster: HeldCluster): void {
    if (!cluster.cell.settled) this.unsettled.add(cluster);
    else if (this.unsettled.delete(cluster) && this.warm) this.tellUsers();
  }

  changed(): void {
    if (this.expired) queueMicrotask(() => this.tellUsers());
  }

  private tellUsers(): void {
    for (const user of [...this.users]) user.refresh();
  }
}
