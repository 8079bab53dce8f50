// What a client accepts, and yet cannot serve calls with.
import type { Listener, Route, RouteConfiguration } from '../../resources/model/routes';
import type { ResourceType } from '../../resources/resource-type';
import { ListenerType, RouteConfigurationType } from '../../resources/types';
import { listSome } from '../../util/text';

/** The routes that a validated resource holds itself. */
export function routesIn(type: ResourceType<unknown>, value: unknown): Route[] {
  let routes: RouteConfiguration | string | undefined;
  if (type === ListenerType) routes = (value as Listener | undefined)?.http?.routes;
  if (type === RouteConfigurationType) routes = value as RouteConfiguration | undefined;
  return typeof routes === 'object' ? routes.virtualHosts.flatMap(host => host.routes) : [];
}

/** Completes a sentence about the resource. */
export function limitationOf(type: ResourceType<unknown>, value: unknown): string | undefined {
  const unusable = type === ListenerType && (value as Listener | undefined)?.unusable;
  if (unusable) return `cannot be a target: it ${unusable}`;
  const fields = routesIn(type, value).flatMap(({ action, match }) =>
    action.kind === 'unsupported'
      ? [action.field]
      : action.clusterHeader && !match.httpOnly
        ? ['cluster_header']
        : [],
  );
  if (fields.length === 0) return undefined;
  return `has routes with ${listSome([...new Set(fields)], String)}, so gRPC calls that match them fail`;
}
