import type { ResolvedCluster } from '../../resources/model/target';
import { XdsError } from '../../util/errors';
import type { ClusterHolder, SharedCell } from '../../watchers/graph/cluster-pool';
import type { ResourceReference } from '../../watchers/graph/dependency';
import type { HostRoutes } from '../../watchers/graph/host-routes';
import type { RouteTable } from '../../watchers/graph/route-table';
import type { TargetHandle, TargetObserver } from '../../watchers/graph/target';
import type { Patience } from './patience';
import type { ExplainedRequest } from './request';

interface TargetOpener {
  openTarget(
    name: ExplainedRequest['name'],
    host: string | undefined,
    observer: TargetObserver,
  ): TargetHandle;
}

/** Waits on the graph that the process's own channels and dispatchers use, as a request would. */
export class ExplainedGraph implements ClusterHolder {
  /** Asking about a cluster must not change what becomes of real requests when it is removed. */
  readonly isWanted = false;
  /** The last routes that were seen, even if no virtual host matched. */
  seen: RouteTable | undefined;
  /** The virtual host that was asked for on demand. */
  discovered: ResourceReference | undefined;
  private readonly handle: TargetHandle;
  private httpHost: HostRoutes | undefined;
  private readonly held = new Set<SharedCell>();

  /** Throws an XdsError if the target cannot be opened. */
  constructor(
    client: TargetOpener,
    private readonly request: ExplainedRequest,
    private readonly deadline: Patience,
  ) {
    const host = request.protocol === 'grpc' ? request.host : undefined;
    this.handle = client.openTarget(request.name, host, { targetChanged: deadline.wake });
  }

  /** Resolves with undefined if time runs out. */
  table(): Promise<RouteTable | XdsError | undefined> {
    return this.deadline.until(() => {
      const host = this.host();
      if (host instanceof XdsError) return host;
      this.seen = host.table ?? host.source.host.table;
      this.discovered = host.vhds;
      return !host.paused && (host.table ?? host.error);
    });
  }

  /** `pending` says what a cluster that has not come in time is waiting for. */
  async clusters(
    names: readonly string[],
    pending: (name: string) => XdsError,
  ): Promise<ResolvedCluster[]> {
    const { target } = this.handle;
    const cells = target.error ? [] : names.map(name => target.graph.clusters.hold(name, this));
    for (const cell of cells) this.held.add(cell);
    await this.deadline.until(
      () => target.error ?? cells.every(cell => cell.resolved && !cell.paused),
    );
    const { error } = target;
    if (error) return names.map(name => ({ name, error }));
    return names.map((name, i) => cells[i]?.resolved ?? { name, error: pending(name) });
  }

  clusterChanged(): void {
    this.deadline.wake();
  }

  close(): void {
    for (const cell of this.held) this.handle.target.graph.clusters.release(cell, this);
    this.httpHost?.close();
    this.handle.release();
  }

  private host(): HostRoutes | XdsError {
    const { request, httpHost } = this;
    const source = this.handle.target.sourceFor(request);
    if (source instanceof XdsError) return source;
    if (request.protocol === 'grpc') return source.host;
    if (httpHost?.source === source) return httpHost;
    httpHost?.close();
    return (this.httpHost = source.addHost(request.host, { hostChanged: this.deadline.wake }));
  }
}
