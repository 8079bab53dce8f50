// What the levels of a route configuration change in a request and its response, in one list.
import type { HeaderEdits, HttpForward, HttpLevel } from '../resources/model/http';
import type { ConnectionManager, Route, RouteConfiguration } from '../resources/model/routes';
import type { VirtualHost, WeightedCluster } from '../resources/model/routes';

const DEFAULTS: HttpForward = {};

/** What holds a route. */
export interface RouteLevels {
  readonly virtualHost: VirtualHost;
  readonly routeConfiguration: RouteConfiguration;
  readonly http?: ConnectionManager;
}

/** The edits of the requests that take one route to one of its clusters. */
export interface EditPlan {
  readonly table: RouteLevels;
  readonly route: Route;
  readonly settings: HttpForward;
  /** In the order in which they are applied. */
  readonly requestEdits: readonly HeaderEdits[];
  readonly responseEdits: readonly HeaderEdits[];
  /** The weighted cluster's own. */
  readonly hostRewrite: string | undefined;
  /** The field of a host rewrite, if it is from a server that is not trusted with one. */
  readonly untrustedRewrite: string | undefined;
  readonly changesRequest: boolean;
  /** Why a gRPC call must fail, since a setting that concerns it cannot be honoured. */
  readonly grpcProblem: string | undefined;
}

/** The settings of each level, the most specific first. */
export function levelsOf(
  { virtualHost, routeConfiguration }: RouteLevels,
  route: Route,
  cluster?: WeightedCluster,
): (HttpLevel | undefined)[] {
  return [cluster?.http, route.http, virtualHost.http, routeConfiguration.http];
}

export function planEdits(table: RouteLevels, route: Route, cluster?: WeightedCluster): EditPlan {
  const settings = (route.action.kind === 'forward' && route.action.http) || DEFAULTS;
  const levels = levelsOf(table, route, cluster);
  // The last edit wins. Envoy applies a weighted cluster's first, whichever way the rest go.
  const reversed = table.routeConfiguration.http?.mostSpecificEditWins;
  const ordered = reversed ? [levels[0], ...levels.slice(1).reverse()] : levels;
  const requestEdits = ordered.flatMap(level => level?.requestHeaders ?? []);
  const hostRewrite = cluster?.http?.hostRewrite;
  const rewritesHost = settings.hostRewrite && settings.hostRewrite.kind !== 'endpoint';
  return {
    table,
    route,
    settings,
    requestEdits,
    responseEdits: ordered.flatMap(level => level?.responseHeaders ?? []),
    hostRewrite,
    untrustedRewrite: cluster?.http?.untrustedRewrite ?? route.http?.untrustedRewrite,
    changesRequest:
      requestEdits.length > 0 || Boolean(hostRewrite ?? settings.pathRewrite ?? rewritesHost),
    grpcProblem: levels.find(level => level?.grpcProblem)?.grpcProblem,
  };
}
