import type { RouteConfiguration, VirtualHost } from '../../resources/model/routes';
import { VirtualHostType } from '../../resources/on-demand-types';
import { matchHost, noVirtualHost } from '../../routing/domains';
import type { ClusterRef } from '../../upstream/http';
import { isOutage, type XdsError } from '../../util/errors';
import { Grace } from '../../watchers/graph/grace';
import type { RouteGraph } from '../../watchers/graph/route-graph';
import type { RouteTable } from '../../watchers/graph/route-table';
import { type Link, relink } from '../../watchers/graph/routes-link';
import type { TargetUse } from '../../watchers/graph/target';
import type { Resources } from '../../watchers/store/store';
import type { TablePlans } from '../router/plan';
import type { ListenerRoutes } from './listener-routes';
import type { NamedClusters } from './named-clusters';
import type { SharedTable, TableUser } from './shared-table';
import { Pending } from './waiting';

/** The routes of one host at one moment. */
export interface Found {
  readonly table: RouteTable;
  /** Where the router keeps the table's, to save looking them up. */
  plans?: TablePlans | undefined;
  /** One of the table's clusters, or else any other by name. */
  cluster(name: string): ClusterRef;
  /** Adds the target and the node to an error's message. */
  explain(error: XdsError): XdsError;
  /** Keeps the host from being forgotten while a request is in flight, until one `release`. */
  hold(): void;
  release(): void;
}

class Served implements Found {
  readonly table: RouteTable;
  plans: TablePlans | undefined = undefined;

  constructor(
    readonly shared: SharedTable,
    private readonly host: HostRoutes,
  ) {
    this.table = shared.table;
  }

  cluster(name: string): ClusterRef {
    return this.shared.clusters.get(name) ?? this.host.named.get(name);
  }

  explain(error: XdsError): XdsError {
    return this.host.explain(error);
  }

  hold(): void {
    this.host.hold();
  }

  release(): void {
    this.host.release();
  }
}

/** Which table one host uses in one scope. A new one takes over only once it is warm. */
export class HostRoutes extends Pending implements TableUser {
  private served: Served | undefined;
  private warming: SharedTable | undefined;
  private error: XdsError | undefined;
  /** The virtual host that was asked for on demand, if one was. */
  private discovered: Link<VirtualHost> | undefined;
  /** Runs from the removal of that virtual host, in case another is about to take its place. */
  private grace: Grace | undefined;
  private closed = false;

  constructor(
    private readonly name: string,
    readonly listener: ListenerRoutes,
    private readonly graph: RouteGraph,
    readonly named: NamedClusters,
  ) {
    super();
    listener.hosts.add(this);
    this.refresh();
  }

  get resources(): Resources {
    return this.graph.resources;
  }

  get newest(): SharedTable | undefined {
    return this.warming ?? this.served?.shared;
  }

  /** Itself, if requests have to wait. */
  current(): Found | XdsError | this {
    if (this.graph.paused || this.grace?.over === false) return this;
    return this.served ?? (this.error ? this.explain(this.error) : this);
  }

  explain(error: XdsError): XdsError {
    return this.listener.explain(error);
  }

  inUse(): TargetUse['hosts'][number] {
    return { name: this.name, graph: this.graph, table: this.served?.table, error: this.error };
  }

  /** All the changes of one response are taken together. */
  changed(): void {
    queueMicrotask(() => this.refresh());
  }

  refresh(): void {
    if (this.closed) return;
    if (this.served?.shared.expired || this.discovered?.expired) this.use(undefined, this.warming);
    const routes = this.graph.table;
    if (routes) this.follow(routes);
    else this.abandon(this.graph.error);
    this.wake();
  }

  close(): void {
    this.closed = true;
    this.listener.hosts.delete(this);
    this.abandon(undefined);
    this.wake();
  }

  private follow(routes: RouteTable): void {
    const virtualHost = this.choose(routes.routeConfiguration);
    if (!virtualHost) return this.lack(routes.routeConfiguration);
    this.endGrace();
    this.error = undefined;
    const table = this.listener.tableFor(this.graph, routes, virtualHost);
    const serving = this.served?.shared;
    if (!serving || serving === table || table.warm) this.use(table, undefined);
    else this.use(serving, table);
  }

  /**
   * As in Envoy, a host is asked for only if no inline one covers it, and then takes precedence.
   */
  private choose(routes: RouteConfiguration): VirtualHost | undefined {
    const inline = matchHost(routes, this.name);
    const { vhds } = routes;
    if (!vhds && !this.discovered) return inline;
    const name = `${routes.name}/${this.name}`;
    // The server splits the name at its last slash.
    const asks = vhds && /^[^/*]+$/.test(this.name) && (!inline || this.discovered?.name === name);
    const wanted = asks ? { name, source: vhds.source } : undefined;
    this.discovered = relink(this.discovered, VirtualHostType, wanted, this);
    const found = this.discovered?.value;
    return (found && matchHost({ ...routes, virtualHosts: [found] }, this.name)) ?? inline;
  }

  private lack(routes: RouteConfiguration): void {
    if (!this.discovered || this.discovered.value) {
      return this.fail(noVirtualHost(routes, this.name));
    }
    const { error } = this.discovered;
    if (this.served && error?.code === 'RESOURCE_REMOVED') {
      this.grace ??= new Grace(this.graph.env.clock, () => this.changed());
      if (!this.grace.over) return;
    }
    this.endGrace();
    if (this.served && (!error || isOutage(error))) return;
    const isAbsent = error?.code === 'RESOURCE_NOT_FOUND' || error?.code === 'RESOURCE_REMOVED';
    this.fail(isAbsent ? noVirtualHost(routes, this.name, error) : error);
  }

  private abandon(error: XdsError | undefined): void {
    this.discovered?.cancel();
    this.discovered = undefined;
    this.fail(error);
  }

  private fail(error: XdsError | undefined): void {
    this.endGrace();
    this.use(undefined, undefined);
    this.error = error;
  }

  private use(serving: SharedTable | undefined, warming: SharedTable | undefined): void {
    const before = [this.served?.shared, this.warming];
    if (serving !== before[0]) this.served = serving && new Served(serving, this);
    this.warming = warming;
    serving?.join(this);
    warming?.join(this);
    if (warming !== before[1]) serving?.reviewRemovals();
    for (const table of before) if (table !== serving && table !== warming) table?.leave(this);
  }

  private endGrace(): void {
    this.grace?.cancel();
    this.grace = undefined;
  }
}
