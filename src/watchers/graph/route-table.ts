import type {
  ConnectionManager,
  Listener,
  RouteConfiguration,
  VirtualHost,
} from '../../resources/model/routes';
import { clustersOf } from '../../resources/route/virtual-hosts';
import type { XdsError } from '../../util/errors';
import type { ClusterHolder, ClusterPool, SharedCell } from './cluster-pool';
import type { Dependency } from './dependency';

/** One version of a connection manager's routes, before a virtual host is chosen. */
export interface Routes {
  readonly listener: Listener;
  readonly http: ConnectionManager;
  readonly routeConfiguration: RouteConfiguration;
  /** The resources that the routes and the virtual host came as, unless they were inline. */
  readonly origin: Readonly<Record<'routes' | 'host', Dependency<unknown> | undefined>>;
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

/** A table that holds its clusters for as long as any host serves or warms it. */
export class SharedTable implements RouteTable, ClusterHolder {
  readonly listener: Listener;
  readonly http: ConnectionManager;
  readonly routeConfiguration: RouteConfiguration;
  readonly origin: Routes['origin'];
  readonly cells = new Map<string, SharedCell>();
  private users = 0;
  /** How many of its users have it as their newest table. */
  private wantedBy = 0;
  private unsettledCells = 0;
  private waiting: Set<{ changed(): void }> | undefined;

  constructor(
    { listener, http, routeConfiguration, origin }: Routes,
    readonly virtualHost: VirtualHost,
    private readonly clusters: ClusterPool,
  ) {
    this.listener = listener;
    this.http = http;
    this.routeConfiguration = routeConfiguration;
    this.origin = origin;
    for (const name of clustersOf(routeConfiguration, virtualHost)) {
      const cell = clusters.hold(name, this);
      this.cells.set(name, cell);
      if (!cell.settled) this.unsettledCells++;
    }
    // Their TTLs hold even once the Listener has left them.
    origin.routes?.retain();
    origin.host?.retain();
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

  join(): void {
    this.users++;
  }

  /** Tells `user` when the table becomes warm, unless it is already. */
  notifyWhenWarm(user: { changed(): void }): void {
    if (!this.warm) (this.waiting ??= new Set()).add(user);
  }

  /** Returns true if that was its last user, and so it has let go of all that it held. */
  leave(user: { changed(): void }): boolean {
    this.waiting?.delete(user);
    if (--this.users > 0) return false;
    this.origin.routes?.cancel();
    this.origin.host?.cancel();
    for (const cell of this.cells.values()) this.clusters.release(cell, this);
    return true;
  }

  /** Whether a removed cluster goes on serving depends on whether a wanted table names it. */
  countWanting(change: 1 | -1): void {
    const wasWanted = this.isWanted;
    this.wantedBy += change;
    if (this.isWanted === wasWanted) return;
    for (const cell of this.cells.values()) if (cell.lingering) cell.changed();
  }

  clusterChanged({ settled }: SharedCell, wasSettled: boolean): void {
    if (settled !== wasSettled) this.unsettledCells += settled ? -1 : 1;
    if (!this.warm) return;
    for (const user of this.waiting ?? []) user.changed();
    this.waiting = undefined;
  }
}
