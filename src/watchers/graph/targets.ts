// The warming graph. A Listener's graph has targets, a target has hosts, the hosts of one virtual
// host share a table, and tables share cluster cells.
import type { Environment } from '../../util/environment';
import type { XdsError } from '../../util/errors';
import type { Resources } from '../store/store';
import { ClusterPool, retryIfShort } from './cluster-pool';
import { ReadyListener } from './extensions';
import type { HostOwner, HostRoutes } from './host-routes';
import { Target, TargetHandle, type TargetObserver } from './target';

/** Where a target is in the graph. */
export interface Located {
  readonly listenerName: string;
  readonly host: string | undefined;
  /** Targets with one key share a graph. By default it is the Listener's name. */
  readonly key?: string;
  /** Changes what a new graph sees of its resources. */
  readonly scope?: (resources: Resources) => Resources;
}

/** All that one Listener leads to. It takes the changes of one response together. */
export class ListenerGraph implements HostOwner {
  /** One for each authority. The list is replaced and never changed, so observers may open more. */
  targets: readonly Target[] = [];
  readonly clusters: ClusterPool;
  private readonly listener: ReadyListener;
  private touched: Set<HostRoutes> | undefined;
  private isDue = false;

  constructor(
    readonly key: string,
    name: string,
    readonly resources: Resources,
    readonly env: Environment,
  ) {
    this.clusters = new ClusterPool(resources, env, this);
    this.listener = new ReadyListener(name, this);
  }

  /** That of its Listener, which for a host and port may be another than was asked for. */
  get name(): string {
    return this.listener.name;
  }

  changed(): void {
    if (!this.isDue) queueMicrotask(() => this.update(false));
    this.isDue = true;
  }

  touch(host: HostRoutes): void {
    (this.touched ??= new Set()).add(host);
    this.changed();
  }

  /** Any observers that remain are told `reason`. */
  close(reason?: XdsError): void {
    const { targets } = this;
    this.targets = [];
    this.listener.cancel();
    for (const target of targets) target.close(reason);
  }

  /**
   * Goes from the Listener down to the clusters before any table is put in service, so that no
   * table is judged by cells that are out of date. A retry cannot know how far its first attempt
   * got, and so takes every cell and target to have changed.
   */
  private update(isRetry: boolean): void {
    const hosts = (this.touched ??= new Set());
    this.isDue = true;
    try {
      const listener = this.targets.length > 0 ? this.listener.read() : undefined;
      for (const target of this.targets) target.follow(listener);
      for (const host of hosts) host.refresh();
      this.touched = undefined;
      this.isDue = false;
      const cells = this.clusters.refresh(isRetry);
      for (const host of hosts) host.promote();
      for (const host of hosts) host.publish();
      for (const target of this.targets) target.publish(cells, isRetry);
    } catch (error) {
      this.isDue = false;
      retryIfShort(error, this.env, () => {
        for (const host of hosts) this.touch(host);
        this.update(true);
      });
    }
  }
}

/** The graphs of one client. All who dial a Listener share its graph, until the last lets go. */
export class Targets {
  private readonly graphs = new Map<string, ListenerGraph>();
  private closed: XdsError | undefined;

  constructor(
    private readonly env: Environment,
    /** Gives a new graph its resources. */
    private readonly newResources: () => Resources,
  ) {}

  *values(): Iterable<Target> {
    for (const graph of this.graphs.values()) yield* graph.targets;
  }

  /** Throws once the client is closed. `explain` adds the target and the node to an error. */
  open(
    { listenerName, host: authority, key = listenerName, scope }: Located,
    observer: TargetObserver,
    explain: TargetHandle['explain'],
  ): TargetHandle {
    if (this.closed) throw this.closed;
    let graph = this.graphs.get(key);
    if (!graph) {
      const resources = this.newResources();
      graph = new ListenerGraph(key, listenerName, scope?.(resources) ?? resources, this.env);
      this.graphs.set(key, graph);
    }
    const known = graph.targets.find(each => each.authority === authority);
    const target = known ?? new Target(graph, authority);
    if (!known) graph.targets = graph.targets.concat(target);
    const handle = new TargetHandle(target, observer, explain, this);
    target.handles = target.handles.concat(handle);
    return handle;
  }

  /** Any observers that remain are told `reason`. */
  close(reason: XdsError): void {
    this.closed = reason;
    const graphs = [...this.graphs.values()];
    this.graphs.clear();
    for (const graph of graphs) graph.close(reason);
  }

  /** Closes a target that nobody holds, and its graph if it was the last. */
  unused(target: Target): void {
    if (this.closed) return;
    const { graph } = target;
    graph.targets = graph.targets.filter(each => each !== target);
    target.close();
    if (graph.targets.length === 0 && this.graphs.delete(graph.key)) graph.close();
  }
}
