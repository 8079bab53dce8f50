// Warms routes for a host: virtual host, clusters, endpoints (gRFC A74). Resources may arrive in
// any order.
import type { ConfigSource } from '../../resources/model/config-source';
import type {
  ConnectionManager,
  Listener,
  RouteConfiguration,
  VirtualHost,
} from '../../resources/model/routes';
import { findVirtualHost, noVirtualHost } from '../../resources/route/virtual-hosts';
import { RouteConfigurationType, VirtualHostType } from '../../resources/types';
import { isOutage, type XdsError } from '../../util/errors';
import type { Resources } from '../store/store';
import type { ClusterPool } from './cluster-pool';
import { type Dependency, dependOn, isRemoval, RemovalGrace } from './dependency';
import { type Routes, type Routing, SharedTable } from './route-table';

const NO_VIRTUAL_HOST: VirtualHost = { name: '', domains: [], routes: [], filterOverrides: {} };

/** What hosts need of their Listener's graph. */
export interface HostOwner {
  readonly clusters: ClusterPool;
  /** Asks for the host's `refresh`, and then its `publish`, to be called soon. */
  touch(host: HostRoutes): void;
}

export interface HostObserver {
  /** Its table, error or `paused` may have changed, or its table may have become warm. */
  hostChanged(host: HostRoutes): void;
}

/** The routes that a connection manager or a scope gives, inline or by name. */
interface RouteSpecifier {
  readonly listener: Listener;
  readonly http: ConnectionManager;
  readonly routes: RouteConfiguration | string | undefined;
  readonly source: ConfigSource | undefined;
}

let nextId = 0;

/** Follows the RouteConfiguration of one connection manager or scope, for all of its hosts. */
export class RouteSource {
  readonly id = nextId++;
  /** The target's own host. */
  readonly host: HostRoutes;
  /** The hosts that HTTP requests have asked for. */
  requestHosts: Set<HostRoutes> | undefined;
  /** Set while there is no Listener to serve under, or it has no use for these routes. */
  abandoned = true;
  /** Its hosts go on following it, but only until other routes are warm. */
  superseded = false;
  rds: Dependency<RouteConfiguration> | undefined;
  /** The newest table of each virtual host. A lone host has nobody to share with, and does without. */
  private tables: Map<VirtualHost, SharedTable> | undefined;
  private specifier: RouteSpecifier | undefined;
  private reason: XdsError | undefined;

  constructor(
    readonly graph: HostOwner,
    authority: string | undefined,
    observer?: HostObserver,
  ) {
    this.host = new HostRoutes(this, authority, observer);
  }

  get resources(): Resources {
    return this.graph.clusters.resources;
  }

  /** Why it has no routes, if that is known. */
  get error(): XdsError | undefined {
    return this.reason ?? this.rds?.error;
  }

  follow(next: RouteSpecifier): void {
    const old = this.specifier;
    if (old?.listener === next.listener && old.http === next.http && old.routes === next.routes) {
      return;
    }
    this.set(next, false, undefined);
  }

  /** Asks for nothing, but lets its hosts serve what they have while its successor warms. */
  linger(): void {
    if (this.specifier) this.set(undefined, false, undefined);
  }

  /** Asks for nothing, and serves nothing. */
  abandon(reason: XdsError | undefined): void {
    if (!this.abandoned || reason !== this.reason) this.set(undefined, true, reason);
  }

  /** Subscribes to the routes if they are named, and returns them if they have arrived. */
  read(): Routes | undefined {
    const { listener, http, routes, source } = this.specifier ?? {};
    const named = typeof routes === 'string' ? { name: routes, source } : undefined;
    this.rds = dependOn(RouteConfigurationType, named, this, this.rds);
    const routeConfiguration = typeof routes === 'object' ? routes : this.rds?.value;
    if (!listener || !http || !routeConfiguration) return undefined;
    return { listener, http, routeConfiguration, origin: { routes: this.rds, host: undefined } };
  }

  /** Follows the routes for an HTTP request's host, in lower case, until the result is closed. */
  addHost(name: string, observer: HostObserver): HostRoutes {
    this.tables ??= new Map();
    const host = new HostRoutes(this, name, observer);
    host.refresh();
    host.promote();
    (this.requestHosts ??= new Set()).add(host);
    return host;
  }

  /** The caller must `join` the result, and then `leave` it through this source. */
  tableFor(routes: Routes, virtualHost: VirtualHost): SharedTable {
    const known = this.tables?.get(virtualHost);
    if (known?.isFor(routes, virtualHost)) return known;
    const table = new SharedTable(routes, virtualHost, this.graph.clusters);
    // A virtual host that came on demand is its own host's, which alone hears when it expires.
    if (!routes.origin.host) this.tables?.set(virtualHost, table);
    return table;
  }

  leave(table: SharedTable, host: HostRoutes): void {
    const isShared = this.tables?.get(table.virtualHost) === table;
    if (table.leave(host) && isShared) this.tables?.delete(table.virtualHost);
  }

  changed(): void {
    this.host.changed();
    for (const host of this.requestHosts ?? []) host.changed();
  }

  /** Its hosts fail with `reason` at once, and their observers are told soon. */
  close(reason?: XdsError): void {
    this.abandon(reason);
    for (const host of [this.host, ...(this.requestHosts ?? [])]) host.refresh();
  }

  private set(
    specifier: RouteSpecifier | undefined,
    abandoned: boolean,
    reason: XdsError | undefined,
  ): void {
    this.specifier = specifier;
    this.abandoned = abandoned;
    this.reason = reason;
    this.changed();
  }
}

/** Which table one host uses. A new table replaces a serving one only once it is warm. */
export class HostRoutes implements Routing {
  table: SharedTable | undefined;
  error: XdsError | undefined;
  paused = false;
  /** The virtual host that was asked for on demand, if one was. */
  vhds: Dependency<VirtualHost> | undefined;
  private warming: SharedTable | undefined;
  /** The newest table, unless the Listener has moved on to routes that have yet to take over. */
  private wanted: SharedTable | undefined;
  private grace: RemovalGrace | undefined;
  private closed = false;

  constructor(
    readonly source: RouteSource,
    /** What is matched against domains. Without it, tables have an empty virtual host. */
    readonly name: string | undefined,
    private readonly observer: HostObserver | undefined,
  ) {}

  get resources(): Resources {
    return this.source.resources;
  }

  /** Whether all that it has asked for has a value, or an error of its own. */
  get settled(): boolean {
    return this.table?.warm ?? (this.error !== undefined && !isOutage(this.error));
  }

  changed(): void {
    this.source.graph.touch(this);
  }

  /** Catches up with the routes, and starts to warm a table if they have changed. */
  refresh(): void {
    if (this.closed) return;
    const { source } = this;
    const routes = source.read();
    if (this.table?.expired) this.use(undefined, this.warming);
    this.paused = false;
    let isCurrent = false;
    if (source.abandoned) this.abandon(source.error);
    else isCurrent = routes ? this.follow(routes) : this.lackRoutes();
    this.want(isCurrent && !source.superseded ? (this.warming ?? this.table) : undefined);
  }

  /** With nothing serving, a table serves at once, and a request waits for its own cluster alone. */
  promote(): void {
    if (this.warming && (!this.table || this.warming.warm)) this.use(this.warming, undefined);
    (this.warming ?? this.table)?.notifyWhenWarm(this);
  }

  publish(): void {
    if (!this.closed) this.observer?.hostChanged(this);
  }

  /** Ends a host that `addHost` gave. */
  close(): void {
    this.closed = true;
    this.source.requestHosts?.delete(this);
    this.want(undefined);
    this.abandon(undefined);
  }

  /** Returns false if it serves an old table while it waits for a virtual host. */
  private follow(routes: Routes): boolean {
    const { routeConfiguration } = routes;
    const virtualHost = this.chooseVirtualHost(routeConfiguration);
    const { name = '', vhds } = this;
    if (!virtualHost && vhds && !vhds.value) {
      const { error } = vhds;
      const isAboutHost = error?.stage === 'resource' && !isOutage(error);
      return this.lack(error, isAboutHost ? noVirtualHost(routeConfiguration, name, error) : error);
    }
    this.endGrace();
    if (!virtualHost) {
      this.fail(noVirtualHost(routeConfiguration, name, vhds?.value));
      return true;
    }
    this.error = undefined;
    if ((this.warming ?? this.table)?.isFor(routes, virtualHost)) return true;
    const origin = { ...routes.origin, host: vhds?.value === virtualHost ? vhds : undefined };
    const next = this.source.tableFor({ ...routes, origin }, virtualHost);
    this.use(this.table, next === this.table ? undefined : next);
    return true;
  }

  /** As in Envoy, a host is asked for only if no inline one covers it, and then takes precedence. */
  private chooseVirtualHost(routes: RouteConfiguration): VirtualHost | undefined {
    if (this.name === undefined) return NO_VIRTUAL_HOST;
    // HTTP hosts match in any letter case, even under a profile where gRPC authorities do not.
    const ignoreCase = routes.ignoreCase || this !== this.source.host;
    const inline = findVirtualHost(routes, this.name, ignoreCase);
    if (!routes.vhds && !this.vhds) return inline;
    const host = ignoreCase ? this.name.toLowerCase() : this.name;
    const name = `${routes.name}/${host}`;
    // The server splits the name at its last slash, and a wildcard is no host.
    const asks = routes.vhds && /^[^/*]+$/.test(host) && (!inline || this.vhds?.name === name);
    const wanted = asks ? { name, source: routes.vhds?.source } : undefined;
    this.vhds = dependOn(VirtualHostType, wanted, this, this.vhds);
    const found = this.vhds?.value;
    const covering =
      found && findVirtualHost({ ...routes, virtualHosts: [found] }, host, ignoreCase);
    return covering ?? inline;
  }

  private lackRoutes(): boolean {
    const { host, error } = this.source;
    // A gateway meets new hosts all the time. Each starts from the routes that still serve, which
    // are those of the source's own host once that has caught up.
    if (!this.table && host.table) host.refresh();
    if (!this.table && host.table) {
      this.follow(host.table);
      this.promote();
      if (!this.table) return false;
    }
    const isCurrent = this.lack(error, error);
    if (!this.table) this.abandon(error);
    return isCurrent;
  }

  /**
   * Goes without routes or a virtual host for the reason `cause`, which requests are given as
   * `error`. Returns false if it serves an old table while it waits.
   */
  private lack(cause: XdsError | undefined, error: XdsError | undefined): boolean {
    const { table, source } = this;
    // Routes that the Listener left before they were warm never serve.
    if (this.warming && this.warming.origin.routes?.name !== source.rds?.name) {
      this.use(table, undefined);
    }
    if (table && isRemoval(cause)) {
      // Hosts that have no table yet go by that of the source's own host.
      const affected = this === source.host ? source : this;
      this.grace ??= new RemovalGrace(source.graph.clusters.env.clock, affected);
      this.paused = !this.grace.over;
    } else {
      this.endGrace();
    }
    const waits = table && (!cause || isOutage(cause));
    if (!waits && !this.paused) this.fail(error);
    return !waits;
  }

  private abandon(error: XdsError | undefined): void {
    this.vhds?.cancel();
    this.vhds = undefined;
    this.fail(error);
  }

  private fail(error: XdsError | undefined): void {
    this.endGrace();
    this.use(undefined, undefined);
    this.error = error;
  }

  private use(serving: SharedTable | undefined, warming: SharedTable | undefined): void {
    const before = [this.table, this.warming];
    this.table = serving;
    this.warming = warming;
    if (!before.includes(warming)) warming?.join();
    for (const table of before) {
      if (table && table !== serving && table !== warming) this.source.leave(table, this);
    }
  }

  private want(table: SharedTable | undefined): void {
    table?.countWanting(1);
    this.wanted?.countWanting(-1);
    this.wanted = table;
  }

  private endGrace(): void {
    this.grace?.cancel();
    this.grace = undefined;
  }
}
