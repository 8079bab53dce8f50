// How `explain` waits for the warming graph.
import type { ResolvedCluster } from '../../resources/model/target';
import { MAX_TIMEOUT_MS } from '../../util/clock';
import { XdsError } from '../../util/errors';
import type { ClusterHolder, SharedCell } from '../../watchers/graph/cluster-pool';
import type { ResourceReference } from '../../watchers/graph/dependency';
import type { HostRoutes } from '../../watchers/graph/host-routes';
import type { RouteTable } from '../../watchers/graph/route-table';
import type { TargetHandle, TargetObserver } from '../../watchers/graph/target';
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
    private readonly deadline: Deadline,
  ) {
    const host = request.protocol === 'grpc' ? request.host : undefined;
    this.handle = client.openTarget(request.name, host, { targetChanged: deadline.wake });
  }

  get listenerName(): string {
    return this.handle.target.listenerName;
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

/** The one deadline of an explanation. It runs in real time, whatever clock the client has. */
export class Deadline {
  over = false;
  private readonly timer: NodeJS.Timeout;
  private waiting: (() => void)[] = [];

  constructor(
    timeoutMs: number,
    private readonly caller: AbortSignal | undefined,
  ) {
    this.timer = setTimeout(this.end, Math.min(timeoutMs, MAX_TIMEOUT_MS));
    if (caller?.aborted) this.end();
    else caller?.addEventListener('abort', this.end);
  }

  /** Says that something has changed. */
  readonly wake = (): void => {
    const { waiting } = this;
    this.waiting = [];
    for (const resolve of waiting) resolve();
  };

  readonly end = (): void => {
    clearTimeout(this.timer);
    this.caller?.removeEventListener('abort', this.end);
    this.over = true;
    this.wake();
  };

  /** Resolves with what `look` gives after as many changes as it takes, or undefined once time is up. */
  async until<T>(look: () => T | undefined | false): Promise<T | undefined> {
    for (;;) {
      // The graph takes in changes, and what is cached already, in microtasks.
      await new Promise(resolve => setImmediate(resolve));
      const found = look();
      if (found || this.over) return found || undefined;
      await new Promise<void>(resolve => this.waiting.push(resolve));
    }
  }

  /** Resolves with undefined if time is up first. `work` must not reject. */
  async within<T>(work: Promise<T>): Promise<T | undefined> {
    let result: { value: T } | undefined;
    void work.then(value => {
      result = { value };
      this.wake();
    });
    return (await this.until(() => result))?.value;
  }
}
