import type { Listener } from '../../resources/model/routes';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { ClusterCell } from './cluster-cell';
import { RouteSource } from './host-routes';
import type { RouteTable, Routing } from './route-table';
import { type KeyedRequest, Scopes } from './scopes';
import type { ListenerGraph } from './targets';

export interface TargetObserver {
  /**
   * `cells` have changed in place, or have left their scope. The table, the scopes, the error or
   * `paused` may have changed too.
   */
  targetChanged(cells: readonly ClusterCell[]): void;
  /** The clusters that its requests have named, for dumps. */
  readonly namedClusters?: Iterable<ClusterCell>;
}

/** A shared target, for as long as one observer needs it. */
export class TargetHandle {
  isReleased = false;

  constructor(
    readonly target: Target,
    readonly observer: TargetObserver,
    /** Adds the target and the node to an error's message. */
    readonly explain: (error: XdsError) => XdsError,
    private readonly owner: { unused(target: Target): void },
  ) {}

  release(): void {
    if (this.isReleased) return;
    this.isReleased = true;
    const { target } = this;
    target.handles = target.handles.filter(each => each !== this);
    if (target.handles.length === 0) this.owner.unused(target);
  }
}

/**
 * A Listener as one authority sees it: one table, or one for each scope. A target with no authority
 * warms the routes alone, and the hosts of HTTP requests are added to it as they come.
 */
export class Target implements Routing {
  /** Set, in place of `table`, while scoped routes serve. */
  scopes: Scopes | undefined;
  /** As it was first dialled. */
  name: string | undefined;
  /** The list is replaced and never changed, so observers may come and go while it is read. */
  handles: readonly TargetHandle[] = [];
  /** The routes of a Listener that has no scopes. */
  readonly unscoped: RouteSource;
  /** The scopes of the newest Listener, which may still be warming. */
  private newestScopes: Scopes | undefined;
  private publishedRoutes: RouteTable | Scopes | XdsError | undefined;
  private publishedPaused = false;

  constructor(
    readonly graph: ListenerGraph,
    readonly authority: string | undefined,
  ) {
    this.unscoped = new RouteSource(graph, authority);
    graph.changed();
  }

  get listenerName(): string {
    return this.graph.name;
  }

  get table(): RouteTable | undefined {
    return this.scopes ? undefined : this.unscoped.host.table;
  }

  get error(): XdsError | undefined {
    return this.scopes ? undefined : this.unscoped.host.error;
  }

  get paused(): boolean {
    return !this.scopes && this.unscoped.host.paused;
  }

  /** Where the routes of `request` come from. Asking starts to fetch those of an on-demand scope. */
  sourceFor(request: KeyedRequest): RouteSource | XdsError {
    return this.scopes?.find(request) ?? this.unscoped;
  }

  /** The routes that apply to `request`, for the target's own authority. */
  routingFor(request: KeyedRequest): Routing {
    if (!this.scopes) return this.unscoped.host;
    const found = this.scopes.find(request);
    return found instanceof XdsError
      ? { table: undefined, error: found, paused: false }
      : found.host;
  }

  /** Whether calls may be routed to `cell`. */
  serves(cell: ClusterCell): boolean {
    return (this.scopes ?? this.table)?.cells.get(cell.name) === cell;
  }

  /** Takes in the Listener, or the reason that there is none. */
  follow(listener: Listener | XdsError | undefined): void {
    if (!listener || listener instanceof XdsError) return this.abandon(listener ?? this.error);
    const http = listener.http ?? listener.tcp;
    if (!http) {
      const problem = `Listener ${quote(listener.name)} ${listener.unusable ?? 'has no api_listener'}, so it cannot be dialled`;
      return this.abandon(new XdsError('NO_ROUTE', problem));
    }
    if (http.scoped) {
      this.newestScopes ??= this.scopes ?? new Scopes(this.graph, this.authority);
      return this.newestScopes.follow(listener, http, http.scoped);
    }
    if (!this.scopes) this.newestScopes?.close();
    this.newestScopes = undefined;
    this.scopes?.supersede(true);
    this.unscoped.follow({ listener, http, routes: http.routes, source: http.routesSource });
  }

  /** Tells its observers what has changed. `cells` are all those of the graph that have. */
  publish(cells: readonly ClusterCell[], always: boolean): void {
    this.handOver();
    const { scopes, paused } = this;
    const routes = scopes ?? this.table ?? this.error;
    const retired = scopes?.takeChanges();
    const differs = routes !== this.publishedRoutes || paused !== this.publishedPaused;
    this.publishedRoutes = routes;
    this.publishedPaused = paused;
    const changed = cells.filter(cell => this.serves(cell)).concat(retired ?? []);
    if (!always && !differs && !retired && changed.length === 0) return;
    for (const handle of this.handles)
      if (!handle.isReleased) handle.observer.targetChanged(changed);
  }

  /** Any observers that remain are told `reason`. */
  close(reason?: XdsError): void {
    this.closeScopes();
    this.unscoped.close(reason);
    this.publish([], true);
  }

  /** When a Listener gains or loses scopes, its old routes serve until the new are warm or broken. */
  private handOver(): void {
    const { newestScopes: next, unscoped } = this;
    if (!next) {
      if (this.scopes && unscoped.host.settled) this.closeScopes();
    } else if (this.table && !next.settled) {
      unscoped.linger();
    } else {
      this.scopes = next.listed ? next : undefined;
      unscoped.abandon(next.error);
    }
  }

  private abandon(error: XdsError | undefined): void {
    this.closeScopes();
    this.unscoped.abandon(error);
  }

  private closeScopes(): void {
    (this.scopes ?? this.newestScopes)?.close();
    this.scopes = this.newestScopes = undefined;
  }
}
