import type { MethodConfig } from '@grpc/grpc-js';
import type { ForwardAction, Route } from '../resources/model/routes';
import { ClusterChoice } from '../routing/cluster-choice';
import type { RouteRequest } from '../routing/request';
import { createRouteFinder, type RouteFinder } from '../routing/route-index';
import type { Chance } from '../util/environment';
import { XdsError } from '../util/errors';
import { SmallMap } from '../util/small-map';
import { quote } from '../util/text';
import type { RouteTable } from '../watchers/graph/route-table';
import { methodConfigFor } from './method-config';

/** What grpc-js needs for the calls of one route, worked out by the first of them. */
export interface RoutePlan {
  readonly route: Route;
  readonly action: ForwardAction;
  /** Zero is none. */
  readonly timeoutMs: number;
  readonly methodConfig: MethodConfig;
  readonly clusters: ClusterChoice;
}

const routers = new WeakMap<RouteTable, Router>();

/** Routes gRPC calls by one table. Channels to the same target share it. */
export class Router {
  private readonly finder: RouteFinder;
  private readonly plans = new SmallMap<Route, RoutePlan>();

  private constructor(readonly table: RouteTable) {
    this.finder = createRouteFinder(table.virtualHost.routes);
  }

  static of(table: RouteTable): Router {
    const router = routers.get(table) ?? new Router(table);
    routers.set(table, router);
    return router;
  }

  route(request: RouteRequest, chance: Chance): RoutePlan | XdsError {
    const route = this.finder.find(request, chance);
    if (!route) {
      return new XdsError('NO_ROUTE', `No route of ${this.where()} matches ${quote(request.path)}`);
    }
    const { action } = route;
    if (action.kind === 'forward' && !action.clusterHeader) {
      return this.plans.get(route) ?? this.plan(route, action);
    }
    const field = action.kind === 'forward' ? 'cluster_header' : action.field;
    const why =
      action.kind === 'forward' || route.match.withoutTls
        ? 'which only HTTP requests can follow'
        : 'not `route`, so it forwards nothing';
    const problem = `The route of ${this.where()} that matches ${quote(request.path)} has ${field}, ${why}`;
    return new XdsError('UNSUPPORTED_ACTION', problem);
  }

  private plan(route: Route, action: ForwardAction): RoutePlan {
    const { http, virtualHost, routeConfiguration } = this.table;
    const levels = [route, virtualHost, routeConfiguration].map(level => level.filterOverrides);
    const timeoutMs = action.timeoutMs ?? http.timeoutMs;
    const cells = action.skipsEmpty ? this.table.cells : undefined;
    const plan = {
      route,
      action,
      timeoutMs,
      methodConfig: methodConfigFor(timeoutMs, action.retry),
      clusters: new ClusterChoice(action.clusters, http.filters, levels, 'grpc', cells),
    };
    this.plans.set(route, plan);
    return plan;
  }

  private where(): string {
    const { virtualHost, routeConfiguration } = this.table;
    return `virtual host ${quote(virtualHost.name)} in RouteConfiguration ${quote(routeConfiguration.name)}`;
  }
}
