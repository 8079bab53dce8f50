import type { ConnectionManager, Listener } from '../../resources/model/routes';
import type { ScopedRouteConfiguration as Scope } from '../../resources/model/scopes';
import type { ScopedRoutes } from '../../resources/model/scopes';
import type { ResolvedCluster, ResolvedScope } from '../../resources/model/target';
import type { TargetSnapshot } from '../../resources/model/target';
import { XdsError } from '../../util/errors';
import { listSome, quote } from '../../util/text';
import type { ClusterCell } from './cluster-cell';
import type { RouteGraph } from './route-graph';
import type { Routing } from './route-table';
import { type ScopeContext, ScopeGraph } from './scope-graph';
import { type KeyedRequest, readFragment } from './scope-key';
import { ScopeList } from './scope-list';

/** A target's scoped routes: a graph for each key, so that no scope waits for another. */
export class Scopes {
  /** Every cell that a serving table points at. */
  readonly cells = new Set<ClusterCell>();
  /** The Listener has moved on, and they serve only until what it names is warm. */
  superseded = false;
  /** Unset until the scopes are first known. */
  private context: ScopeContext | undefined;
  private list: ScopeList | undefined;
  /** Whether the graphs were made from `list`, rather than from what it is to replace. */
  private listIsApplied = false;
  private readonly byKey = new Map<string, ScopeGraph>();
  private readonly keysByName = new Map<string, string>();
  /** Those that are not on demand, and have yet to settle for the first time. */
  private readonly unsettled = new Set<ScopeGraph>();
  /** Set if anything has changed since the target last asked. */
  private changes: Set<ClusterCell> | undefined;

  constructor(readonly target: RouteGraph) {}

  /** Whether it is known what scopes there are. */
  get listed(): boolean {
    return this.context !== undefined;
  }

  /** The connection manager that they serve under. */
  get http(): ConnectionManager | undefined {
    return this.context?.http;
  }

  /** Why they are not known. */
  get error(): XdsError | undefined {
    return this.listed ? undefined : this.list?.error;
  }

  /** Whether they may take over from routes that are serving. */
  get settled(): boolean {
    return this.listed && this.unsettled.size === 0;
  }

  get graphs(): Iterable<ScopeGraph> {
    return this.byKey.values();
  }

  /** Whether a request could yet start to fetch a scope's routes. */
  get hasDormant(): boolean {
    for (const graph of this.byKey.values()) if (!graph.active) return true;
    return false;
  }

  /** Keys come from callers: nothing is kept of them, and they stay out of errors. */
  find(request: KeyedRequest): Routing {
    const fragments = this.context?.config.fragments ?? [];
    const key: string[] = [];
    for (const fragment of fragments) {
      const part = readFragment(fragment, request, this.target.authority);
      if (part === undefined) {
        const header = quote(fragment.header);
        return this.noScope(`its header ${header} is missing, or lacks its part of the key`);
      }
      key.push(part);
    }
    const graph = this.byKey.get(JSON.stringify(key));
    if (graph?.active === false) graph.activate();
    if (graph) return graph;
    if (this.byKey.size === 0) return this.noScope('there are none');
    const headers = listSome([...new Set(fragments.map(({ header }) => header))], quote);
    return this.noScope(`none of the ${this.byKey.size} has the key that it gives in ${headers}`);
  }

  /** Catches up with the Listener and with the source of scopes. */
  follow(listener: Listener, http: ConnectionManager, config: ScopedRoutes): void {
    const { scopes: inline, scopesSource: source } = config;
    if (inline || !this.list || this.list.source?.key !== source?.key) {
      const old = this.list;
      this.list = inline ? undefined : new ScopeList(source, this.target);
      this.listIsApplied = false;
      old?.cancel();
    }
    const { list, context: before } = this;
    this.superseded = list?.answered === false;
    // The old scopes serve, under the old Listener, until the new ones are known.
    if (list ? !list.answered : before?.http === http) return;
    const context = before?.http === http ? before : { listener, http, config };
    this.context = context;

    const changes = new Map<string, Scope | undefined>();
    if (!this.listIsApplied)
      for (const name of this.keysByName.keys()) changes.set(name, undefined);
    for (const scope of inline ?? []) changes.set(scope.name, scope);
    for (const [name, scope] of list?.takeChanges() ?? []) changes.set(name, scope);
    this.listIsApplied = list !== undefined;
    if (context === before && changes.size === 0) return;
    this.changes ??= new Set();
    this.apply(changes, context);
    if (context === before) return;
    for (const graph of this.byKey.values()) graph.update(graph.scope, context);
  }

  scopeChanged(graph: ScopeGraph, cells: readonly ClusterCell[]): void {
    const changes = (this.changes ??= new Set());
    for (const cell of cells) changes.add(cell);
    const { noted, table } = graph;
    if (noted !== table) {
      graph.noted = table;
      for (const cell of table?.cells.values() ?? []) this.cells.add(cell);
      for (const cell of noted?.cells.values() ?? []) {
        if (table?.cells.get(cell.name) !== cell && this.cells.delete(cell)) changes.add(cell);
      }
    }
    if (this.unsettled.has(graph) && graph.settled) this.unsettled.delete(graph);
    this.target.changed();
  }

  /** The cells that changed or left, or undefined if nothing at all has changed. */
  takeChanges(): ClusterCell[] | undefined {
    const { changes } = this;
    this.changes = undefined;
    return changes && [...changes];
  }

  /**
   * Undefined while a scope that is not on demand is on its way, and an error if none can serve.
   */
  snapshot(name: string): TargetSnapshot | XdsError | undefined {
    if (!this.context) return undefined;
    const scopes = new Map<string, ResolvedScope>();
    const clusters = new Map<string, ResolvedCluster>();
    for (const graph of this.byKey.values()) {
      const { scope, settled, table, error } = graph;
      if (!settled && !scope.onDemand) return error;
      const warm = settled ? table : undefined;
      scopes.set(scope.name, { scope, virtualHost: warm?.virtualHost, error });
      for (const { resolved } of warm?.cells.values() ?? []) {
        if (resolved) clusters.set(resolved.name, resolved);
      }
    }
    const all = [...scopes.values()];
    if (all.every(({ error }) => error))
      return all[0]?.error ?? this.noScope('there are none').error;
    return { name, listener: this.context.listener, scopes, clusters };
  }

  close(): void {
    this.list?.cancel();
    for (const graph of this.byKey.values()) graph.close();
  }

  private apply(changes: ReadonlyMap<string, Scope | undefined>, context: ScopeContext): void {
    const vacated = new Set<string>();
    for (const name of changes.keys()) {
      const key = this.keysByName.get(name);
      this.keysByName.delete(name);
      if (key !== undefined && this.byKey.get(key)?.scope.name === name) vacated.add(key);
    }
    for (const [name, scope] of changes) {
      if (!scope) continue;
      const key = JSON.stringify(scope.key);
      const graph = this.byKey.get(key) ?? new ScopeGraph(scope, context, this);
      if (!graph.active && !scope.onDemand) this.unsettled.add(graph);
      graph.update(scope, context);
      this.byKey.set(key, graph);
      this.keysByName.set(name, key);
      vacated.delete(key);
    }
    // Last, so that what the new graphs share with these stays subscribed.
    for (const key of vacated) {
      const graph = this.byKey.get(key);
      if (!graph) continue;
      this.byKey.delete(key);
      this.unsettled.delete(graph);
      graph.close();
      this.scopeChanged(graph, []);
    }
  }

  private noScope(reason: string): Routing {
    const problem = `No scope of the scoped routes ${quote(this.context?.config.name ?? '')} matches the call: ${reason}`;
    return { table: undefined, error: new XdsError('NO_SCOPE', problem), paused: false };
  }
}
