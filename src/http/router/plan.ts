// What is worked out once for each route of a table, by the first request to take it.
import type { HttpHashPolicy, Mirror } from '../../resources/model/http';
import type { ConnectionManager, Route, WeightedCluster } from '../../resources/model/routes';
import { NONE } from '../../resources/validation';
import { ClusterChoice } from '../../routing/cluster-choice';
import { type EditPlan, levelsOf, planEdits } from '../../routing/edit-plan';
import type { RouteRequest } from '../../routing/request';
import { createRouteFinder, type RouteFinder } from '../../routing/route-index';
import type { Chance } from '../../util/environment';
import type { RouteTable } from '../../watchers/graph/route-table';

/** Stands in where a route lists no clusters, since its filters run all the same. */
const NO_CLUSTER: readonly WeightedCluster[] = [{ name: '', weight: 1, filterOverrides: {} }];

/** What happens to the requests of one route that go to one of its clusters. */
export interface Plan extends EditPlan {
  readonly table: RouteTable;
  readonly problem: string | undefined;
  readonly mirrors: readonly Mirror[];
  readonly hashPolicies: readonly HttpHashPolicy[];
  readonly bufferLimitBytes: number | undefined;
}

class RoutePlans {
  readonly clusters: ClusterChoice;
  private readonly plans = new Map<WeightedCluster, Plan>();

  constructor(
    private readonly table: RouteTable,
    private readonly route: Route,
  ) {
    const { action } = route;
    const { http, virtualHost, routeConfiguration } = table;
    const levels = [route, virtualHost, routeConfiguration].map(level => level.filterOverrides);
    const listed = action.kind === 'forward' && action.clusters.length > 0;
    const clusters = listed ? action.clusters : NO_CLUSTER;
    const cells = listed && action.skipsEmpty ? table.cells : undefined;
    this.clusters = new ClusterChoice(clusters, http.filters, levels, 'http', cells);
  }

  planFor(cluster: WeightedCluster): Plan {
    let plan = this.plans.get(cluster);
    if (!plan) this.plans.set(cluster, (plan = createPlan(this.table, this.route, cluster)));
    return plan;
  }
}

function createPlan(table: RouteTable, route: Route, cluster: WeightedCluster): Plan {
  const action = route.action.kind === 'forward' ? route.action : undefined;
  const levels = levelsOf(table, route, cluster);
  const edits = planEdits(table, route, cluster);
  return {
    ...edits,
    table,
    problem: levels.find(level => level?.problem)?.problem,
    mirrors: levels.find(level => level?.mirrors?.length)?.mirrors ?? NONE,
    hashPolicies: edits.settings.hashPolicies ?? action?.hashPolicies ?? NONE,
    bufferLimitBytes: levels.find(level => level?.bufferLimitBytes !== undefined)?.bufferLimitBytes,
  };
}

const tables = new WeakMap<RouteTable, TablePlans>();

export class TablePlans {
  private readonly finder: RouteFinder;
  private readonly routes = new Map<Route, RoutePlans>();

  private constructor(private readonly table: RouteTable) {
    this.finder = createRouteFinder(table.virtualHost.routes);
  }

  static of(table: RouteTable): TablePlans {
    let plans = tables.get(table);
    if (!plans) tables.set(table, (plans = new TablePlans(table)));
    return plans;
  }

  find(request: RouteRequest, chance: Chance): RoutePlans | undefined {
    const { table } = this;
    const { path } = request;
    const end = table.routeConfiguration.http?.ignorePathParameters ? path.indexOf(';') : -1;
    const route = this.finder.find(request, chance, end < 0 ? path : path.slice(0, end));
    if (!route) return undefined;
    let plans = this.routes.get(route);
    if (!plans) this.routes.set(route, (plans = new RoutePlans(table, route)));
    return plans;
  }
}

const unrouted = new WeakMap<ConnectionManager, ClusterChoice>();

/** The filters of requests that match no route. As in Envoy, no override reaches them. */
export function unroutedChoice(http: ConnectionManager): ClusterChoice {
  let choice = unrouted.get(http);
  if (!choice)
    unrouted.set(http, (choice = new ClusterChoice(NO_CLUSTER, http.filters, [], 'http')));
  return choice;
}
