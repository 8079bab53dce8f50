// Follows one target's resources for as long as it is being explained.
import type { Mesh } from '../../client/mesh';
import type { VirtualHost } from '../../resources/model/routes';
import type { ResolvedCluster } from '../../resources/model/target';
import { VirtualHostType } from '../../resources/on-demand-types';
import { matchHost, noVirtualHost } from '../../routing/domains';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { type CellOwner, ClusterCell } from '../../watchers/graph/cluster-cell';
import type { RouteTable } from '../../watchers/graph/route-table';
import { type Link, relink } from '../../watchers/graph/routes-link';
import type { Resources } from '../../watchers/store/store';
import type { TargetHandle } from '../../watchers/target-watch';
import type { Patience } from './patience';
import type { ExplainedRequest } from './request';

/** It joins the graph that the process's own channels or dispatchers use, if there is one. */
export class ExplainedGraph implements CellOwner {
  readonly env: Environment;
  /** The last table that was seen. For an HTTP request it stops at the routes. */
  seen: RouteTable | undefined;
  /** The virtual host that an HTTP request asked for on demand. */
  discovered: Link<VirtualHost> | undefined;
  private readonly handle: TargetHandle;
  /** Those that the shared graph does not hold. */
  private readonly cells = new Map<string, ClusterCell>();
  private readonly touched = new Set<ClusterCell>();

  /** Throws an XdsError if the target cannot be opened. */
  constructor(
    mesh: Mesh,
    private readonly request: ExplainedRequest,
    private readonly patience: Patience,
  ) {
    this.env = mesh.env;
    const host = request.protocol === 'grpc' ? request.host : undefined;
    this.handle = mesh.openTarget(request.name, host, { targetChanged: patience.wake });
  }

  get resources(): Resources {
    return this.handle.target.resources;
  }

  /** Undefined if time ran out. */
  table(): Promise<RouteTable | XdsError | undefined> {
    return this.patience.until(() => {
      const { table, error, paused } = this.handle.target.routingFor(this.request);
      this.seen = table;
      if (paused) return undefined;
      if (!table) return error;
      return this.request.protocol === 'grpc' ? table : this.forHost(table);
    });
  }

  /** `pending` says what a cluster that has not come in time is waiting for. */
  async clusters(
    names: readonly string[],
    pending: (name: string) => XdsError,
  ): Promise<ResolvedCluster[]> {
    const cells = (): ClusterCell[] => names.map(name => this.cell(name));
    await this.patience.until(
      () => this.handle.target.error ?? cells().every(cell => cell.resolved && !cell.paused),
    );
    const { error } = this.handle.target;
    if (error) return names.map(name => ({ name, error }));
    return cells().map(({ name, resolved }) => resolved ?? { name, error: pending(name) });
  }

  changed(): void {
    this.patience.wake();
  }

  touch(cell: ClusterCell): void {
    if (this.touched.size === 0) queueMicrotask(() => this.refresh());
    this.touched.add(cell);
  }

  isWanted(): boolean {
    return true;
  }

  close(): void {
    for (const cell of this.cells.values()) cell.close();
    this.cells.clear();
    this.discovered?.cancel();
    this.handle.release();
  }

  private refresh(): void {
    const touched = [...this.touched];
    this.touched.clear();
    for (const cell of touched) if (this.cells.has(cell.name)) cell.refresh();
    this.patience.wake();
  }

  private cell(name: string): ClusterCell {
    const shared = this.handle.target.routingFor(this.request).table?.cells.get(name);
    const known = shared ?? this.cells.get(name);
    if (known) return known;
    const cell = new ClusterCell(name, this);
    this.cells.set(name, cell);
    return cell;
  }

  private forHost(table: RouteTable): RouteTable | XdsError | undefined {
    const virtualHost = this.chooseHost(table);
    if (!virtualHost || virtualHost instanceof XdsError) return virtualHost;
    // A dispatcher asks for them all, and a snapshot cache may answer nothing less.
    for (const { action } of virtualHost.routes) {
      for (const { name } of action.kind === 'forward' ? action.clusters : []) this.cell(name);
    }
    return { ...table, virtualHost };
  }

  private chooseHost({
    routeConfiguration: routes,
  }: RouteTable): VirtualHost | XdsError | undefined {
    const { host } = this.request;
    const inline = matchHost(routes, host);
    if (inline || !routes.vhds || !/^[^/*]+$/.test(host)) {
      return inline ?? noVirtualHost(routes, host);
    }
    const wanted = { name: `${routes.name}/${host}`, source: routes.vhds.source };
    this.discovered = relink(this.discovered, VirtualHostType, wanted, this);
    const { value, error } = this.discovered ?? {};
    if (value) {
      return matchHost({ ...routes, virtualHosts: [value] }, host) ?? noVirtualHost(routes, host);
    }
    const isAbsent = error?.code === 'RESOURCE_NOT_FOUND' || error?.code === 'RESOURCE_REMOVED';
    return isAbsent ? noVirtualHost(routes, host, error) : error;
  }
}
