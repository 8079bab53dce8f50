import type { MethodConfig } from '@grpc/grpc-js';
import type { ForwardAction, Route, WeightedCluster } from '../resources/model/routes';
import type { RouteRequest } from '../routing/request';
import { createRouteFinder, type RouteFinder } from '../routing/route-index';
import { MAX_TIMEOUT_MS, type Random } from '../util/clock';
import { XdsError } from '../util/errors';
import { quote } from '../util/text';
import { WeightedChoice } from '../util/weighted-choice';
import type { RouteTable } from '../watchers/graph/route-table';

export const PLAIN_METHOD: MethodConfig = { name: [] };

/** What grpc-js needs for the calls of one route, worked out by the first of them. */
export interface RoutePlan {
  readonly action: ForwardAction;
  readonly methodConfig: MethodConfig;
  readonly clusters: WeightedChoice<WeightedCluster>;
}

const routers = new WeakMap<RouteTable, Router>();

/** Routes gRPC calls by one table. Channels to the same target share it. */
export class Router {
  private readonly finder: RouteFinder;
  private readonly plans = new Map<Route, RoutePlan>();

  private constructor(readonly table: RouteTable) {
    this.finder = createRouteFinder(table.virtualHost.routes);
  }

  static of(table: RouteTable): Router {
    const router = routers.get(table) ?? new Router(table);
    routers.set(table, router);
    return router;
  }

  route(request: RouteRequest, random: Random): RoutePlan | XdsError {
    const route = this.finder.find(request, random);
    if (!route) {
      return new XdsError('NO_ROUTE', `No route of ${this.where()} matches ${quote(request.path)}`);
    }
    const { action } = route;
    if (action.kind === 'forward') return this.plans.get(route) ?? this.plan(route, action);
    const problem = `The route of ${this.where()} that matches ${quote(request.path)} has ${action.field}, not \`route\`, so it forwards nothing`;
    return new XdsError('UNSUPPORTED_ACTION', problem);
  }

  private plan(route: Route, action: ForwardAction): RoutePlan {
    const plan = {
      action,
      methodConfig: methodConfigFor(action.timeoutMs ?? this.table.http.timeoutMs),
      clusters: new WeightedChoice(action.clusters),
    };
    this.plans.set(route, plan);
    return plan;
  }

  private where(): string {
    const { virtualHost, routeConfiguration } = this.table;
    return `virtual host ${quote(virtualHost.name)} in RouteConfiguration ${quote(routeConfiguration.name)}`;
  }
}

function methodConfigFor(timeoutMs: number): MethodConfig {
  // grpc-js runs no timer past Node's longest, and throws on a deadline too far off to encode.
  if (timeoutMs === 0 || timeoutMs > MAX_TIMEOUT_MS) return PLAIN_METHOD;
  const timeout = { seconds: Math.floor(timeoutMs / 1000), nanos: (timeoutMs % 1000) * 1e6 };
  return { name: [], timeout };
}
