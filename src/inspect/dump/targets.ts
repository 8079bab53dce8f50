import type { VirtualHost } from '../../resources/model/routes';
import type { Environment } from '../../util/environment';
import type { XdsError } from '../../util/errors';
import type { ClusterCell } from '../../watchers/graph/cluster-cell';
import type { RouteGraph } from '../../watchers/graph/route-graph';
import type { RouteTable } from '../../watchers/graph/route-table';
import { ScopeGraph } from '../../watchers/graph/scope-graph';
import type { Target, TargetUse } from '../../watchers/graph/target';
import { dumpError } from './error';
import { dumpRoute } from './routes';
import type { TableDump, TargetDump } from './types';

type Use = TargetUse['hosts'][number];

/** The targets, and the cells of every cluster that they use. */
export function* targetSteps(
  all: Iterable<Target>,
  env: Environment,
): Generator<void, { targets: TargetDump[]; cells: Set<ClusterCell> }> {
  const cells = new Set<ClusterCell>();
  const named = new Set<Iterable<ClusterCell>>();
  const targets: TargetDump[] = [];
  for (const target of [...all]) {
    const uses = usesOf(target, named);
    const tables = distinctTables(uses);
    const own = tables.flatMap(({ table }) => [...table.cells.values()]);
    for (const cell of own) cells.add(cell);
    const hosts = new Set(uses.map(({ name }) => name));
    const { listenerName } = target;
    const name = target.name ?? target.authority ?? listenerName;
    const host = target.authority ?? (hosts.size === 1 && hosts.has(name) ? name : '*');
    targets.push({
      name,
      listener: listenerName,
      host,
      // Callers choose a gateway's hosts, and one that has no routes is no fault of the Listener.
      ...stateOf(target, host === '*' ? [] : uses, own),
      tables: tables.map(({ graph, table }) => dumpTable(graph, table, env)),
    });
    yield;
  }
  for (const list of named) for (const cell of list) cells.add(cell);
  return { targets, cells };
}

/** For HTTP, the hosts that were asked for. Otherwise the target, or its scopes that are loaded. */
export function usesOf(target: Target, named: Set<Iterable<ClusterCell>>): Use[] {
  const { authority: name, scopes, observers } = target;
  if (name !== undefined) {
    const graphs = scopes ? [...scopes.graphs].filter(({ active }) => active) : [target];
    return graphs.map(graph => ({ name, graph, table: graph.table, error: graph.error }));
  }
  return [...observers].flatMap(observer => {
    const use = observer.inUse?.();
    if (use) named.add(use.named);
    // A request that no scope matched is held against the target itself.
    return use?.hosts.filter(({ graph }) => !scopes || graph !== target) ?? [];
  });
}

/** A gateway's many hosts share a few virtual hosts. */
export function distinctTables(uses: readonly Use[]): { graph: RouteGraph; table: RouteTable }[] {
  const seen = new Map<RouteGraph, Set<VirtualHost>>();
  return uses.flatMap(({ graph, table }) => {
    const hosts = seen.get(graph) ?? new Set();
    if (!table || hosts.has(table.virtualHost)) return [];
    seen.set(graph, hosts.add(table.virtualHost));
    return { graph, table };
  });
}

function stateOf(
  target: Target,
  uses: readonly Use[],
  cells: readonly ClusterCell[],
): Pick<TargetDump, 'state' | 'error'> {
  if (!target.table && !target.scopes) return waitingOrBroken(target.error);
  if (uses.length > 0 && !uses.some(({ table }) => table)) {
    return waitingOrBroken(uses.every(({ error }) => error) ? uses[0]?.error : undefined);
  }
  const cold = cells.filter(({ settled }) => !settled);
  if (cold.length === 0) return { state: 'ready' };
  return waitingOrBroken(cold.find(({ resolved }) => resolved)?.resolved?.error);
}

/** An unreachable control plane says nothing of the target, which is still waited for. */
function waitingOrBroken(error: XdsError | undefined): Pick<TargetDump, 'state' | 'error'> {
  const state = error && error.stage !== 'connection' ? 'broken' : 'warming';
  return { state, error: dumpError(error) };
}

function dumpTable(graph: RouteGraph, table: RouteTable, { runtime }: Environment): TableDump {
  return {
    scope: graph instanceof ScopeGraph ? graph.scope.name : undefined,
    routeConfiguration: table.origin.routes?.name ?? table.routeConfiguration.name,
    inline: !table.origin.routes,
    virtualHost: table.virtualHost.name,
    routes: table.virtualHost.routes.map(route => dumpRoute(route, runtime?.snapshot)),
  };
}
