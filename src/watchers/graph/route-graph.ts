import type { ConfigSource } from '../../resources/model/config-source';
import type {
  ConnectionManager,
  Listener,
  RouteConfiguration,
  VirtualHost,
} from '../../resources/model/routes';
import { VirtualHostType } from '../../resources/on-demand-types';
import { clustersOf } from '../../resources/route/route-clusters';
import { findVirtualHost } from '../../resources/route/virtual-hosts';
import { RouteConfigurationType } from '../../resources/types';
import { isShortage, SHORTAGE_RETRY_MS } from '../../util/descriptors';
import type { Environment } from '../../util/environment';
import { isOutage, XdsError } from '../../util/errors';
import { listSome, quote } from '../../util/text';
import type { Resources } from '../store/store';
import { type CellOwner, ClusterCell } from './cluster-cell';
import { Grace } from './grace';
import type { RouteTable, Routing } from './route-table';
import { type Link, relink } from './routes-link';

const NO_HOST: VirtualHost = { name: '', domains: [], routes: [], filterOverrides: {} };

/**
 * Warms one set of routes for one host: virtual host, clusters, endpoints (gRFC A74). Resources may
 * arrive in any order. A new table replaces a serving one only once each of its clusters is
 * settled.
 */
export abstract class RouteGraph implements Routing, CellOwner {
  table: RouteTable | undefined;
  error: XdsError | undefined;
  paused = false;
  private routes: Link<RouteConfiguration> | undefined;
  /** The virtual host that was asked for on demand, if one was. */
  private host: Link<VirtualHost> | undefined;
  /** What `table` was made from, whose TTLs hold even once the Listener has left them. */
  private servedRoutes: Link<RouteConfiguration> | undefined;
  private servedHost: Link<VirtualHost> | undefined;
  private warming: { table: RouteTable; unsettled: Set<ClusterCell> } | undefined;
  /** The Listener has moved on to routes that have not arrived. */
  private awaitingRoutes = false;
  private grace: Grace | undefined;
  private routesTouched = true;
  /** Set while a flush is due. */
  private touched: Set<ClusterCell> | undefined;
  /** A flush ran short halfway, so what it had changed may not have been announced. */
  private wasInterrupted = false;
  private closed = false;

  constructor(
    /**
     * What is matched against the virtual hosts' domains. Without one, the graph stops at the
     * routes, and its tables have an empty virtual host.
     */
    readonly authority: string | undefined,
    readonly resources: Resources,
    readonly env: Environment,
  ) {}

  /** Says what to serve, by calling `follow`, `linger` or `abandon`. */
  protected abstract resolve(): void;
  /** Ends each flush. `cells` changed in place; `differs` is for the table, error and `paused`. */
  protected abstract flushed(cells: readonly ClusterCell[], differs: boolean): void;

  /** Whether calls have somewhere to go while a new table warms. */
  protected get serving(): boolean {
    return this.table !== undefined;
  }

  /** Whether its table serves only until routes that have yet to arrive take over. */
  get outgoing(): boolean {
    return this.awaitingRoutes;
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
    return !this.outgoing && (this.warming?.table ?? this.table)?.cells.has(cell.name) === true;
  }

  /** Lets go of every subscription. */
  close(reason?: XdsError): void {
    this.closed = true;
    this.abandon(reason);
  }

  protected follow(
    listener: Listener,
    http: ConnectionManager,
    routes: RouteConfiguration | string | undefined,
    source: ConfigSource | undefined,
  ): void {
    const named = typeof routes === 'string' ? { name: routes, source } : undefined;
    this.routes = relink(this.routes, RouteConfigurationType, named, this);
    this.awaitingRoutes = this.paused = false;
    const routeConfiguration = typeof routes === 'object' ? routes : this.routes?.value;
    if (!routeConfiguration) return this.lack(this.routes?.error);
    const { authority = '' } = this;
    const virtualHost = this.chooseHost(routeConfiguration);
    if (!virtualHost && this.host && !this.host.value) {
      return this.lack(hostMissing(routeConfiguration, authority, this.host.error));
    }
    this.endGrace();
    if (!virtualHost) {
      return this.fail(noVirtualHost(routeConfiguration, authority, this.host?.value));
    }

    this.error = undefined;
    const newest = this.warming?.table ?? this.table;
    const isSame = newest?.routeConfiguration === routeConfiguration && newest.http === http;
    if (isSame && newest.listener === listener && newest.virtualHost === virtualHost) return;
    const cells = new Map<string, ClusterCell>();
    for (const name of clustersOf(routeConfiguration, virtualHost)) {
      cells.set(name, this.cellNamed(name) ?? new ClusterCell(name, this));
    }
    const origin = {
      routes: named,
      host: this.host?.value === virtualHost ? this.host : undefined,
    };
    this.replace(this.table, { listener, http, routeConfiguration, virtualHost, cells, origin });
  }

  /** Goes on serving its table, while what is to replace it warms elsewhere. */
  protected linger(): void {
    this.unlink();
    this.replace(this.table, undefined);
    this.awaitingRoutes = true;
    this.paused = false;
  }

  /** Serves nothing, and asks for nothing. */
  protected abandon(error: XdsError | undefined): void {
    this.unlink();
    this.fail(error);
  }

  private flush(): void {
    const touched = this.touched ?? new Set();
    this.touched = undefined;
    if (this.closed) return;
    try {
      this.takeIn(touched);
    } catch (error) {
      if (!isShortage(error)) throw error;
      this.env.log.warn(`A change of routes or clusters is put off: ${error.message}`);
      this.env.clock.after(SHORTAGE_RETRY_MS, () => {
        this.wasInterrupted = true;
        this.changed();
        for (const cell of touched) this.touch(cell);
      });
    }
  }

  private takeIn(touched: Set<ClusterCell>): void {
    const { table, error, paused, wasInterrupted } = this;
    this.wasInterrupted = false;
    if (this.routesTouched) {
      this.routesTouched = false;
      if (this.servedRoutes?.expired || this.servedHost?.expired) {
        this.replace(undefined, this.warming?.table);
      }
      this.resolve();
      for (const cell of this.table?.cells.values() ?? []) if (cell.lingering) touched.add(cell);
    }
    const changed: ClusterCell[] = [];
    for (const cell of touched) {
      if (this.cellNamed(cell.name) !== cell || !(cell.refresh() || wasInterrupted)) continue;
      if (this.table?.cells.has(cell.name)) changed.push(cell);
      if (cell.settled) this.warming?.unsettled.delete(cell);
      else if (this.warming?.table.cells.has(cell.name)) this.warming.unsettled.add(cell);
    }
    if (this.warming && (!this.serving || this.warming.unsettled.size === 0)) {
      this.replace(this.warming.table, undefined);
    }
    const differs = table !== this.table || error !== this.error || paused !== this.paused;
    this.flushed(changed, differs || wasInterrupted);
  }

  /**
   * As in Envoy, a host is asked for only if no inline one covers it, and then takes precedence.
   */
  private chooseHost(routes: RouteConfiguration): VirtualHost | undefined {
    if (this.authority === undefined) return NO_HOST;
    const inline = findVirtualHost(routes, this.authority);
    const { vhds } = routes;
    if (!vhds && !this.host) return inline;
    const host = routes.ignoreCase ? this.authority.toLowerCase() : this.authority;
    const name = `${routes.name}/${host}`;
    // The server splits the name at its last slash.
    const asks = vhds && !host.includes('/') && (!inline || this.host?.name === name);
    const wanted = asks ? { name, source: vhds.source } : undefined;
    this.host = relink(this.host, VirtualHostType, wanted, this);
    const found = this.host?.value;
    return (found && findVirtualHost({ ...routes, virtualHosts: [found] }, host)) ?? inline;
  }

  private lack(error: XdsError | undefined): void {
    if (error?.code !== 'RESOURCE_REMOVED') this.endGrace();
    if (!this.serving) return this.fail(error);
    // Routes that the Listener left before they were warm never serve: their TTL is not watched.
    if (this.warming && this.warming.table.origin.routes?.name !== this.routes?.name) {
      this.replace(this.table, undefined);
    }
    if (!error || isOutage(error)) {
      this.awaitingRoutes = true;
      return;
    }
    if (error.code === 'RESOURCE_REMOVED') {
      this.grace ??= new Grace(this.env.clock, () => this.changed());
    }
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
    const origin = serving?.origin;
    this.table = serving;
    this.servedRoutes = relink(this.servedRoutes, RouteConfigurationType, origin?.routes, this);
    this.servedHost = relink(this.servedHost, VirtualHostType, origin?.host, this);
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

  private unlink(): void {
    this.routes?.cancel();
    this.host?.cancel();
    this.routes = this.host = undefined;
    this.endGrace();
  }

  private endGrace(): void {
    this.grace?.cancel();
    this.grace = undefined;
  }
}

function hostMissing(
  { name }: RouteConfiguration,
  authority: string,
  cause: XdsError | undefined,
): XdsError | undefined {
  if (cause?.stage !== 'resource') return cause;
  const problem = `No virtual host of RouteConfiguration ${quote(name)} matches ${quote(authority)}`;
  return new XdsError(cause.code, `${problem}: ${cause.message}`, { cause });
}

function noVirtualHost(
  routes: RouteConfiguration,
  authority: string,
  discovered: VirtualHost | undefined,
): XdsError {
  const domains = routes.virtualHosts.concat(discovered ?? []).flatMap(host => host.domains);
  const offer = domains.length
    ? `Its domains are ${listSome(domains, quote)}`
    : 'It has no domains';
  return new XdsError(
    'NO_VIRTUAL_HOST',
    `No virtual host of RouteConfiguration ${quote(routes.name)} matches ${quote(authority)}. ${offer}`,
  );
}
