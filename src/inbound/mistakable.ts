// Keeps a request from getting round a route's own authorization by spelling its path otherwise.
import { isDeepStrictEqual } from 'node:util';
import type { FilterConfig, Route } from '../resources/model/routes';
import { createLooseFinder, type LooseFinder } from '../routing/loose-path';
import type { RouteRequest } from '../routing/request';
import type { RoutePlan } from '../routing/route-plan';
import type { Environment } from '../util/environment';

interface Lookalikes {
  /** It is unset if all of a virtual host's routes have the same rules, as is usual. */
  readonly find: LooseFinder<Route> | undefined;
  /** For the last plan that each route was compared with, whether that has all of its rules. */
  readonly compared: Map<Route, { plan: RoutePlan; isCovered: boolean }>;
}

const byRouter = new WeakMap<object, Lookalikes>();

/** Whether the application could take the request for one of a route that has rules which `plan` lacks. */
export function isMistakable(request: RouteRequest, plan: RoutePlan, env: Environment): boolean {
  const { find, compared } = byRouter.get(plan.router) ?? lookalikesOf(plan);
  const other = find?.(request, env);
  if (!other) return false;
  let known = compared.get(other);
  if (known?.plan !== plan)
    compared.set(other, (known = { plan, isCovered: covers(plan, other, env) }));
  return !known.isCovered;
}

function lookalikesOf({ router, virtualHost: { routes } }: RoutePlan): Lookalikes {
  const mayDiffer = routes.some(route => refuses(route) || hasOverrides(route));
  const lookalikes = {
    find: mayDiffer ? createLooseFinder(routes) : undefined,
    compared: new Map(),
  };
  byRouter.set(router, lookalikes);
  return lookalikes;
}

const refuses = ({ action }: Route): boolean =>
  action.kind === 'unsupported' || (action.kind === 'directResponse' && action.status >= 400);

function hasOverrides(route: Route): boolean {
  const levels = [route, ...(route.action.kind === 'forward' ? route.action.clusters : [])];
  return levels.some(({ filterOverrides }) => Object.keys(filterOverrides).length > 0);
}

function covers(plan: RoutePlan, other: Route, { runtime }: Environment): boolean {
  if (refuses(plan.route)) return true;
  if (refuses(other)) return false;
  const overrideOf = ({ overrides }: RoutePlan, name: string): FilterConfig | undefined =>
    overrides.find(level => level[name])?.[name];
  return plan.router
    .plansOf(other, runtime?.snapshot)
    .every(theirs =>
      theirs.filters.every(
        ({ name, judgesCallers }) =>
          !judgesCallers || isDeepStrictEqual(overrideOf(theirs, name), overrideOf(plan, name)),
      ),
    );
}
