import type { ConnectionManager, Listener } from '../../resources/model/routes';
import type { ScopedRouteConfiguration, ScopedRoutes } from '../../resources/model/scopes';
import { isOutage } from '../../util/errors';
import type { ClusterCell } from './cluster-cell';
import { RouteGraph } from './route-graph';
import type { RouteTable } from './route-table';

/** What all of a target's scopes have in common. */
export interface ScopeContext {
  readonly listener: Listener;
  readonly http: ConnectionManager;
  readonly config: ScopedRoutes;
}

interface ScopeOwner {
  readonly target: RouteGraph;
  readonly superseded: boolean;
  scopeChanged(graph: ScopeGraph, cells: readonly ClusterCell[]): void;
}

/**
 * The routes of one key. It outlives the scopes that have the key, so a change of them is warmed.
 */
export class ScopeGraph extends RouteGraph {
  /** False until an on-demand scope is first used. */
  active = false;
  /** The last table that the owner took note of. */
  noted: RouteTable | undefined;

  constructor(
    public scope: ScopedRouteConfiguration,
    private context: ScopeContext,
    private readonly owner: ScopeOwner,
  ) {
    super(owner.target.authority, owner.target.resources, owner.target.env);
  }

  /** Whether all that it has asked for has a value, or an error of its own. */
  get settled(): boolean {
    const { active, table, error } = this;
    if (!table) return !active || (error !== undefined && !isOutage(error));
    return [...table.cells.values()].every(cell => cell.settled);
  }

  override get outgoing(): boolean {
    return this.owner.superseded || super.outgoing;
  }

  update(scope: ScopedRouteConfiguration, context: ScopeContext): void {
    this.scope = scope;
    this.context = context;
    if (this.active || !scope.onDemand) this.activate();
  }

  activate(): void {
    this.active = true;
    this.changed();
  }

  protected resolve(): void {
    const { listener, http, config } = this.context;
    this.follow(listener, http, this.scope.routes, config.routesSource);
  }

  protected flushed(cells: readonly ClusterCell[], differs: boolean): void {
    if (differs || cells.length > 0) this.owner.scopeChanged(this, cells);
  }
}
