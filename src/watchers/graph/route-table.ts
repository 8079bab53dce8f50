import type {
  ConnectionManager,
  Listener,
  RouteConfiguration,
  VirtualHost,
} from '../../resources/model/routes';
import { VirtualHostType } from '../../resources/on-demand-types';
import { clustersOf } from '../../resources/route/virtual-hosts';
import { RouteConfigurationType } from '../../resources/types';
import type { XdsError } from '../../util/errors';
import type { Resources } from '../store/store';
import type { ClusterHolder, ClusterPool, SharedCell } from './cluster-pool';
import { type Dependency, dependOn, type ResourceReference } from './dependency';

/** One version of a connection manager's routes, before a virtual host is chosen. */
export interface Routes {
  readonly listener: Listener;
  readonly http: ConnectionManager;
  readonly routeConfiguration: RouteConfiguration;
  /** The resources that the routes and the virtual host came as, unless they were inline. */
  readonly origin: Readonly<Record<'routes' | 'host', ResourceReference | undefined>>;
}

/** One version of a virtual host's routes. It never changes, though its cells do. */
export interface RouteTable extends Routes {
  readonly virtualHost: VirtualHost;
  readonly cells: ReadonlyMap<string, SharedCell>;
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

/** The tables of one graph, and the cells that they share. */
export interface TablePool {
  readonly clusters: ClusterPool;
  /** The newest table of each virtual host. Only HTTP requests bring hosts enough to need it. */
  tables: Map<VirtualHost, SharedTable> | undefined;
}

/** A table that holds its clusters for as long as any host serves or warms it. */
export class SharedTable implements RouteTable, ClusterHolder {
  readonly listener: Listener;
  readonly http: ConnectionManager;
  readonly routeConfiguration: RouteConfiguration;
  /** These stay subscribed, because their TTLs hold even once the Listener has left them. */
  readonly origin: Readonly<Record<'routes' | 'host', Dependency<unknown> | undefined>>;
  readonly cells = new Map<string, SharedCell>();
  private readonly users = new Set<{ changed(): void }>();
  private unsettledCells = 0;
  /** How many hosts have it as their newest table. */
  private wantedBy = 0;

  private constructor(
    { listener, http, routeConfiguration, origin }: Routes,
    readonly virtualHost: VirtualHost,
    private readonly pool: TablePool,
  ) {
    this.listener = listener;
    this.http = http;
    this.routeConfiguration = routeConfiguration;
    for (const name of clustersOf(routeConfiguration, virtualHost)) {
      const cell = pool.clusters.hold(name, this);
      this.cells.set(name, cell);
      if (!cell.settled) this.unsettledCells++;
    }
    this.origin = {
      routes: dependOn(RouteConfigurationType, origin.routes, this),
      host: dependOn(VirtualHostType, origin.host, this),
    };
  }

  /** The caller must `join` the result. */
  static of(routes: Routes, virtualHost: VirtualHost, pool: TablePool): SharedTable {
    const known = pool.tables?.get(virtualHost);
    if (known?.isFor(routes, virtualHost)) return known;
    const table = new SharedTable(routes, virtualHost, pool);
    pool.tables?.set(virtualHost, table);
    return table;
  }

  get resources(): Resources {
    return this.pool.clusters.resources;
  }

  /** Whether each cluster has a value, or an error of its own. */
  get warm(): boolean {
    return this.unsettledCells === 0;
  }

  get expired(): boolean {
    return Boolean(this.origin.routes?.expired) || Boolean(this.origin.host?.expired);
  }

  get isWanted(): boolean {
    return this.wantedBy > 0;
  }

  isFor({ listener, http, routeConfiguration }: Routes, virtualHost: VirtualHost): boolean {
    return (
      this.listener === listener &&
      this.http === http &&
      this.routeConfiguration === routeConfiguration &&
      this.virtualHost === virtualHost &&
      !this.expired
    );
  }

  /** `user` is told when the table becomes warm, and when it expires. */
  join(user: { changed(): void }): void {
    this.users.add(user);
  }

  leave(user: { changed(): void }): void {
    if (!this.users.delete(user) || this.users.size > 0) return;
    const { tables, clusters } = this.pool;
    if (tables?.get(this.virtualHost) === this) tables.delete(this.virtualHost);
    this.origin.routes?.cancel();
    this.origin.host?.cancel();
    for (const cell of this.cells.values()) clusters.release(cell, this);
  }

  /** Whether a removed cluster goes on serving depends on whether a wanted table names it. */
  countWanting(change: 1 | -1): void {
    const wasWanted = this.isWanted;
    this.wantedBy += change;
    if (this.isWanted === wasWanted) return;
    for (const cell of this.cells.values()) if (cell.lingering) cell.changed();
  }

  clusterChanged({ settled }: SharedCell, wasSettled: boolean): void {
    if (settled === wasSettled) return;
    this.unsettledCells += settled ? -1 : 1;
    if (this.warm) this.tellUsers();
  }

  changed(): void {
    if (this.expired) this.tellUsers();
  }

  private tellUsers(): void {
    for (const user of this.users) user.changed();
  }
}
