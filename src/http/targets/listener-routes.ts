import type { Bootstrap } from '../../bootstrap';
import type { TargetName } from '../../client/target-name';
import type { VirtualHost } from '../../resources/model/routes';
import type { Environment } from '../../util/environment';
import type { XdsError } from '../../util/errors';
import type { RouteGraph } from '../../watchers/graph/route-graph';
import type { RouteTable } from '../../watchers/graph/route-table';
import type { Target, TargetObserver, TargetUse } from '../../watchers/graph/target';
import type { Resources } from '../../watchers/store/store';
import type { TargetHandle } from '../../watchers/target-watch';
import { ClusterPool } from './cluster-pool';
import type { HostRoutes } from './host-routes';
import { SharedTable } from './shared-table';
import { Pending } from './waiting';

/** All that finding routes needs of a client. */
export interface TargetSource {
  readonly env: Environment;
  readonly bootstrap: Bootstrap;
  /** Where the clusters that requests name come from. May throw an XdsError. */
  readonly resources: Resources;
  openTarget(name: TargetName, host: undefined, observer: TargetObserver): TargetHandle;
}

/** One Listener, followed as far as its routes. Its hosts share their tables and clusters. */
export class ListenerRoutes extends Pending implements TargetObserver {
  readonly target: Target;
  readonly hosts = new Set<HostRoutes>();
  private readonly handle: TargetHandle;
  private readonly clusters: ClusterPool;
  private readonly tables = new WeakMap<RouteTable, Map<VirtualHost, SharedTable>>();
  private readonly ids = new WeakMap<RouteGraph, number>();
  private nextId = 0;

  constructor(
    readonly name: string,
    targetName: TargetName,
    source: TargetSource,
  ) {
    super();
    this.handle = source.openTarget(targetName, undefined, this);
    this.target = this.handle.target;
    this.clusters = new ClusterPool(this.target.resources, source.env);
  }

  explain(error: XdsError): XdsError {
    return this.handle.explain(error);
  }

  /** Tells its scopes apart. */
  idOf(graph: RouteGraph): number {
    let id = this.ids.get(graph);
    if (id === undefined) this.ids.set(graph, (id = this.nextId++));
    return id;
  }

  /** `routes` is the table of `graph`. The caller must `join` the result. */
  tableFor(graph: RouteGraph, routes: RouteTable, virtualHost: VirtualHost): SharedTable {
    const tables = this.tables.get(routes) ?? new Map<VirtualHost, SharedTable>();
    this.tables.set(routes, tables);
    const table =
      tables.get(virtualHost) ??
      new SharedTable(graph, routes, virtualHost, this.clusters, () => tables.delete(virtualHost));
    tables.set(virtualHost, table);
    return table;
  }

  targetChanged(): void {
    for (const host of [...this.hosts]) host.refresh();
    this.wake();
  }

  inUse(): TargetUse {
    const hosts = [...this.hosts];
    return { hosts: hosts.map(host => host.inUse()), named: hosts[0]?.named ?? [] };
  }

  close(): void {
    for (const host of [...this.hosts]) host.close();
    this.handle.release();
    this.wake();
  }
}
