import type { VirtualHost } from '../../resources/model/routes';
import type { Environment } from '../../util/environment';
import type { XdsError } from '../../util/errors';
import type { ClusterCell } from '../../watchers/graph/cluster-cell';
import type { HostRoutes, RouteSource } from '../../watchers/graph/host-routes';
import type { RouteTable } from '../../watchers/graph/route-table';
import { ScopeRoutes } from '../../watchers/graph/scopes';
import type { Target } from '../../watchers/graph/target';
import { dumpRoute } from './routes';
import type { TableDump, TargetDump } from './types';
import { dumpError } from './values';

/** The targets, and the cells of every cluster that they use. */
export function* targetSteps(
  all: Iterable<Target>,
  env: Environment,
): Generator<void, { targets: TargetDump[]; cells: Set<ClusterCell> }> {
  const cells = new Set<ClusterCell>();
  const named = new Set<Iterable<ClusterCell>>();
  const targets: TargetDump[] = [];
  for (const target of [...all]) {
    for (const { observer } of target.handles) named.add(observer.namedClusters ?? []);
    const hosts = hostsOf(target);
    const tables = distinctTables(hosts);
    const own = tables.flatMap(({ table }) => [...table.cells.values()]);
    for (const cell of own) cells.add(cell);
    const names = new Set(hosts.map(({ name }) => name));
    const { listenerName } = target;
    const name = target.name ?? target.authority ?? listenerName;
    const host = target.authority ?? (names.size === 1 && names.has(name) ? name : '*');
    targets.push({
      name,
      listener: listenerName,
      host,
      // Callers choose a gateway's hosts, and one that has no routes is no fault of the Listener.
      ...stateOf(target, host === '*' ? [] : hosts, own),
      tables: tables.map(({ source, table }) => dumpTable(source, table, env)),
    });
    yield;
  }
  for (const list of named) for (const cell of list) cells.add(cell);
  return { targets, cells };
}

/** The hosts that HTTP requests have asked for, or else the target's own, in each scope that is loaded. */
export function hostsOf({ authority, scopes, unscoped }: Target): HostRoutes[] {
  const sources = scopes ? [...scopes.all].filter(({ active }) => active) : [unscoped];
  return sources.flatMap(({ host, requestHosts }) =>
    authority === undefined ? [...(requestHosts ?? [])] : host,
  );
}

/** A gateway's many hosts share a few virtual hosts. */
export function distinctTables(
  hosts: readonly HostRoutes[],
): { source: RouteSource; table: RouteTable }[] {
  const seen = new Map<RouteSource, Set<VirtualHost>>();
  return hosts.flatMap(({ source, table }) => {
    const virtualHosts = seen.get(source) ?? new Set();
    if (!table || virtualHosts.has(table.virtualHost)) return [];
    seen.set(source, virtualHosts.add(table.virtualHost));
    return { source, table };
  });
}

function stateOf(
  target: Target,
  hosts: readonly HostRoutes[],
  cells: readonly ClusterCell[],
): Pick<TargetDump, 'state' | 'error'> {
  if (!target.table && !target.scopes) return waitingOrBroken(target.error);
  if (hosts.length > 0 && !hosts.some(({ table }) => table)) {
    return waitingOrBroken(hosts.every(({ error }) => error) ? hosts[0]?.error : undefined);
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

function dumpTable(source: RouteSource, table: RouteTable, { runtime }: Environment): TableDump {
  return {
    scope: source instanceof ScopeRoutes ? source.scope.name : undefined,
    routeConfiguration: table.origin.routes?.name ?? table.routeConfiguration.name,
    inline: !table.origin.routes,
    virtualHost: table.virtualHost.name,
    routes: table.virtualHost.routes.map(route => dumpRoute(route, runtime?.snapshot)),
  };
}
