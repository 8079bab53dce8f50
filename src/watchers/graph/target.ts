import type { ConnectionManager, Listener } from '../../resources/model/routes';
import type { ScopedRoutes } from '../../resources/model/scopes';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { Subscriber } from '../store/entry';
import type { Resources } from '../store/store';
import type { ClusterCell } from './cluster-cell';
import { type ListenerLink, ReadyListener } from './extensions';
import { RouteGraph } from './route-graph';
import type { Routing } from './route-table';
import type { KeyedRequest } from './scope-key';
import { Scopes } from './scopes';

export interface TargetObserver {
  /**
   * `cells` have changed in place, or have left their scope. The table, the scopes, the error or
   * `paused` may have changed too.
   */
  targetChanged(cells: readonly ClusterCell[]): void;
  /** For dumps, from one who takes the graph on from the routes for itself. */
  inUse?(): TargetUse;
}

export interface TargetUse {
  readonly hosts: readonly (Omit<Routing, 'paused'> & {
    readonly name: string;
    readonly graph: RouteGraph;
  })[];
  /** The clusters that requests have named. */
  readonly named: Iterable<ClusterCell>;
}

/** The warming graph of one Listener and one host. It serves one table, or one for each scope. */
export class Target extends RouteGraph implements Subscriber<unknown> {
  /** Set, in place of `table`, while scoped routes serve. */
  scopes: Scopes | undefined;
  /** As it was first dialled. */
  name: string | undefined;
  readonly observers = new Set<TargetObserver>();
  private readonly listener: ListenerLink;
  /** The scopes of the newest Listener, which may still be warming. */
  private newestScopes: Scopes | undefined;
  private announcedScopes: Scopes | undefined;

  constructor(
    readonly listenerName: string,
    authority: string | undefined,
    resources: Resources,
    env: Environment,
  ) {
    super(authority, resources, env);
    this.listener = new ReadyListener(listenerName, this);
    this.touch();
  }

  /** The routes that apply to `request`. Asking starts to fetch those of an on-demand scope. */
  routingFor(request: KeyedRequest): Routing {
    return this.scopes?.find(request) ?? this;
  }

  /** Whether calls may be routed to `cell`. */
  serves(cell: ClusterCell): boolean {
    return this.scopes?.cells.has(cell) ?? this.table?.cells.get(cell.name) === cell;
  }

  /** Any observers that remain are told `reason`. */
  override close(reason?: XdsError): void {
    this.listener.cancel();
    this.setScopes(undefined, undefined);
    super.close(reason);
    this.notify([]);
  }

  protected override get serving(): boolean {
    return this.table !== undefined || this.scopes !== undefined;
  }

  protected resolve(): void {
    const listener = this.listener.value;
    const http = listener?.http;
    if (http?.scoped && listener) return this.followScopes(listener, http, http.scoped);
    this.setScopes(http && this.scopes, undefined);
    if (!listener) return this.abandon(this.listener.error ?? this.error);
    if (!http) {
      const problem = `Listener ${quote(listener.name)} ${listener.unusable ?? 'has no api_listener'}, so it cannot be dialled`;
      return this.abandon(new XdsError('NO_ROUTE', problem));
    }
    this.follow(listener, http, http.routes, http.routesSource);
  }

  protected flushed(cells: readonly ClusterCell[], differs: boolean): void {
    // Scopes that the Listener has left serve until its plain routes are warm, or broken.
    if (this.scopes && (this.table ?? this.error)) this.setScopes(undefined, undefined);
    const { scopes, announcedScopes } = this;
    this.announcedScopes = scopes;
    const scoped = scopes?.takeChanges();
    if (differs || scoped || scopes !== announcedScopes || cells.length > 0) {
      this.notify(scoped ?? cells);
    }
  }

  private followScopes(listener: Listener, http: ConnectionManager, config: ScopedRoutes): void {
    const scopes = this.newestScopes ?? this.scopes ?? new Scopes(this);
    scopes.follow(listener, http, config);
    const lingers = this.table !== undefined && !scopes.settled;
    this.setScopes(!lingers && scopes.listed ? scopes : undefined, scopes);
    if (lingers) this.linger();
    else this.abandon(scopes.error);
  }

  private setScopes(serving: Scopes | undefined, newest: Scopes | undefined): void {
    if (!serving && !newest) (this.scopes ?? this.newestScopes)?.close();
    if (serving && !newest) serving.superseded = true;
    this.scopes = serving;
    this.newestScopes = newest;
  }

  private notify(cells: readonly ClusterCell[]): void {
    for (const observer of [...this.observers]) {
      if (this.observers.has(observer)) observer.targetChanged(cells);
    }
  }
}
