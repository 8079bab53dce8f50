import type { ConnectionManager, RouteConfiguration } from '../../resources/model/routes';
import { findVirtualHost } from '../../resources/virtual-hosts';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { listSome, quote } from '../../util/text';
import type { Subscriber } from '../store/entry';
import type { Resources } from '../store/store';
import { type CellOwner, ClusterCell } from './cluster-cell';
import { followListener, type ListenerLink } from './extensions';
import { Grace } from './grace';
import type { RouteTable } from './route-table';
import { followRoutes, type RoutesLink } from './routes-link';

export interface TargetObserver {
  /** `cells` have changed in place. The table, the error or `paused` may have changed too. */
  targetChanged(cells: readonly ClusterCell[]): void;
}

/**
 * The warming graph of one target: Listener, routes, clusters, endpoints (gRFC A74). Resources may
 * arrive in any order. A new table replaces a serving one only once each of its clusters is settled.
 */
export class Target implements Subscriber<unknown>, CellOwner {
  /** The table that serves. With none before it, its cells may still be warming. */
  table: RouteTable | undefined;
  /** Why there is no table, if that is known. */
  error: XdsError | undefined;
  /** The routes were removed a moment ago, and calls wait to see whether the Listener follows. */
  paused = false;
  readonly observers = new Set<TargetObserver>();
  private readonly listener: ListenerLink;
  private routes: RoutesLink | undefined;
  /** The routes that `table` was made from, whose TTL holds even once the Listener has left them. */
  private servedRoutes: RoutesLink | undefined;
  private warming: { table: RouteTable; unsettled: Set<ClusterCell> } | undefined;
  /** The Listener has moved on to routes that have not arrived. */
  private awaitingRoutes = false;
  private grace: Grace | undefined;
  private routesTouched = true;
  /** Set while a flush is due. */
  private touched: Set<ClusterCell> | undefined;
  private closed = false;

  constructor(
    listenerName: string,
    /** What is matched against the virtual hosts' domains. */
    private readonly authority: string,
    readonly resources: Resources,
    readonly env: Environment,
  ) {
    this.listener = followListener(listenerName, this);
    this.touch();
  }

  changed(): void {
    this.routesTouched = true;
    this.touch();
  }

  /** All the changes of one response are taken together. */
  touch(cell?: ClusterCell): void {
    if (!this.touched) queueMicrotask(() => this.flush());
    this.touched ??= new Set();
    if (cell) this.touched.add(cell);
  }

  isWanted(cell: ClusterCell): boolean {
    return (
      !this.awaitingRoutes && (this.warming?.table ?? this.table)?.cells.has(cell.name) === true
    );
  }

  /** Lets go of every subscription. Any observers that remain are told `reason`. */
  close(reason?: XdsError): void {
    this.closed = true;
    this.listener.cancel();
    this.followRoutes(undefined);
    this.endGrace();
    this.fail(reason);
    this.notify([]);
  }

  private flush(): void {
    const touched = this.touched ?? new Set();
    this.touched = undefined;
    if (this.closed) return;
    const { table, error, paused } = this;
    if (this.routesTouched) {
      this.routesTouched = false;
      if (this.servedRoutes?.error?.code === 'RESOURCE_EXPIRED' && !this.servedRoutes.value) {
        this.replace(undefined, this.warming?.table);
      }
      this.resolveRoutes();
      for (const cell of this.table?.cells.values() ?? []) if (cell.lingering) touched.add(cell);
    }
    const changed: ClusterCell[] = [];
    for (const cell of touched) {
      if (this.cellNamed(cell.name) !== cell || !cell.refresh()) continue;
      if (this.table?.cells.has(cell.name)) changed.push(cell);
      if (cell.settled) this.warming?.unsettled.delete(cell);
      else if (this.warming?.table.cells.has(cell.name)) this.warming.unsettled.add(cell);
    }
    if (this.warming && (!this.table || this.warming.unsettled.size === 0)) {
      this.replace(this.warming.table, undefined);
    }
    const differs = table !== this.table || error !== this.error || paused !== this.paused;
    if (differs || changed.length > 0) this.notify(changed);
  }

  private resolveRoutes(): void {
    const listener = this.listener.value;
    const http = listener?.http;
    this.followRoutes(http);
    const routeConfiguration = typeof http?.routes === 'object' ? http.routes : this.routes?.value;
    const missing = routeConfiguration ? undefined : this.routes?.error;
    if (missing?.code !== 'RESOURCE_REMOVED') this.endGrace();
    this.awaitingRoutes = false;
    this.paused = false;

    if (!listener) return this.fail(this.listener.error ?? this.error);
    if (!http) {
      const problem = `Listener ${quote(listener.name)} ${listener.unusable ?? 'has no api_listener'}, so it cannot be dialled`;
      return this.fail(new XdsError('NO_ROUTE', problem));
    }
    if (!routeConfiguration) return this.lackRoutes(missing);
    this.error = undefined;
    const newest = this.warming?.table ?? this.table;
    if (newest?.listener === listener && newest.routeConfiguration === routeConfiguration) return;

    const virtualHost = findVirtualHost(routeConfiguration, this.authority);
    if (!virtualHost) return this.fail(noVirtualHost(routeConfiguration, this.authority));
    const cells = new Map<string, ClusterCell>();
    for (const { action } of virtualHost.routes) {
      for (const { name } of action.kind === 'forward' ? action.clusters : []) {
        if (!cells.has(name)) cells.set(name, this.cellNamed(name) ?? new ClusterCell(name, this));
      }
    }
    this.replace(this.table, { listener, http, routeConfiguration, virtualHost, cells });
  }

  private lackRoutes(error: XdsError | undefined): void {
    if (!this.table) return this.fail(error);
    if (!error || error.stage === 'connection') {
      this.awaitingRoutes = true;
      return;
    }
    if (error.code === 'RESOURCE_REMOVED')
      this.grace ??= new Grace(this.env.clock, () => this.changed());
    if (this.grace?.over === false) this.paused = true;
    else this.fail(error);
  }

  private fail(error: XdsError | undefined): void {
    this.replace(undefined, undefined);
    this.error = error;
    this.paused = false;
  }

  /** Sets both tables, and closes the cells that neither has. */
  private replace(serving: RouteTable | undefined, next: RouteTable | undefined): void {
    const retired = [this.table, this.warming?.table].filter(old => old !== serving);
    this.table = serving;
    this.holdRoutes(serving?.http);
    this.warming = next && {
      table: next,
      unsettled: new Set([...next.cells.values()].filter(cell => !cell.settled)),
    };
    for (const table of retired) {
      for (const cell of table?.cells.values() ?? []) if (!this.cellNamed(cell.name)) cell.close();
    }
  }

  private cellNamed(name: string): ClusterCell | undefined {
    return this.table?.cells.get(name) ?? this.warming?.table.cells.get(name);
  }

  private followRoutes(http: ConnectionManager | undefined): void {
    this.routes = followRoutes(this.routes, http, this.resources, this);
  }

  private holdRoutes(http: ConnectionManager | undefined): void {
    this.servedRoutes = followRoutes(this.servedRoutes, http, this.resources, this);
  }

  private endGrace(): void {
    this.grace?.cancel();
    this.grace = undefined;
  }

  private notify(cells: readonly ClusterCell[]): void {
    for (const observer of [...this.observers]) {
      if (this.observers.has(observer)) observer.targetChanged(cells);
    }
  }
}

function noVirtualHost(routes: RouteConfiguration, authority: string): XdsError {
  const domains = routes.virtualHosts.flatMap(host => host.domains);
  const offer = domains.length
    ? `Its domains are ${listSome(domains, quote)}`
    : 'It has no domains';
  return new XdsError(
    'NO_VIRTUAL_HOST',
    `No virtual host of RouteConfiguration ${quote(routes.name)} matches ${quote(authority)}. ${offer}`,
  );
}
