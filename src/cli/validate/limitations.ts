// What a client accepts, and yet cannot serve calls with.
import type { Cluster } from '../../resources/model/clusters';
import type { Listener, Route, RouteConfiguration } from '../../resources/model/routes';
import type { ResourceType } from '../../resources/resource-type';
import { ClusterType, ListenerType, RouteConfigurationType } from '../../resources/types';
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
  const cluster = type === ClusterType ? (value as Cluster | undefined) : undefined;
  if (cluster?.unsupported) return `takes no request: ${cluster.unsupported}`;
  if (cluster?.http?.problem) return `takes no HTTP request: ${cluster.http.problem}`;
  const routes = routesIn(type, value);
  const fields = routes.flatMap(({ action }) => {
    if (action.kind === 'unsupported') return action.field;
    return action.clusterHeader ? 'cluster_header' : [];
  });
  const problems = routes.flatMap(({ http }) => http?.problem ?? []);
  const some = (texts: string[]): string => listSome([...new Set(texts)], String);
  const limitations = [
    fields.length > 0 && `has routes with ${some(fields)}, so gRPC calls that match them fail`,
    problems.length > 0 && `has routes that fail requests, since ${some(problems)}`,
  ];
  return limitations.filter(Boolean).join(', and ') || undefined;
}
