// What a client accepts, and yet cannot serve calls with.
import type { Cluster } from '../../resources/model/clusters';
import type { Listener, Route, RouteConfiguration } from '../../resources/model/routes';
import type { ResourceType } from '../../resources/resource-type';
import {
  ClusterType,
  EndpointsType,
  ListenerType,
  RouteConfigurationType,
  SecretType,
} from '../../resources/types';
import { listSome } from '../../util/text';

const ACTION_FIELDS = {
  redirect: 'redirect',
  directResponse: 'direct_response',
  nonForwarding: 'non_forwarding_action',
};

function configurationIn(
  type: ResourceType<unknown>,
  value: unknown,
): RouteConfiguration | undefined {
  if (type === RouteConfigurationType) return value as RouteConfiguration | undefined;
  const routes = type === ListenerType && (value as Listener | undefined)?.http?.routes;
  return typeof routes === 'object' ? routes : undefined;
}

/** The routes that a validated resource holds itself. */
export function routesIn(type: ResourceType<unknown>, value: unknown): Route[] {
  return configurationIn(type, value)?.virtualHosts.flatMap(host => host.routes) ?? [];
}

/** The setting that we lack, if that fails every request that needs the resource. */
export function unsupportedIn(type: ResourceType<unknown>, value: unknown): string | undefined {
  const whole = type === SecretType ? (value as { trust?: unknown } | undefined)?.trust : value;
  const isLeaf = type === ClusterType || type === EndpointsType || type === SecretType;
  return isLeaf ? (whole as Partial<Cluster> | undefined)?.unsupported : undefined;
}

/** Completes a sentence about the resource. */
export function limitationOf(type: ResourceType<unknown>, value: unknown): string | undefined {
  const unusable = type === ListenerType && (value as Listener | undefined)?.unusable;
  if (unusable) return `cannot be a target: it ${unusable}`;
  const cluster = type === ClusterType ? (value as Cluster | undefined) : undefined;
  if (cluster?.http?.problem) return `takes no HTTP request: ${cluster.http.problem}`;
  const routes = routesIn(type, value);
  const fields = routes.flatMap(({ action }) => {
    if (action.kind === 'forward') return action.clusterHeader ? 'cluster_header' : [];
    return action.kind === 'unsupported' ? [] : ACTION_FIELDS[action.kind];
  });
  const configuration = configurationIn(type, value);
  const weighted = routes.flatMap(({ action }) =>
    action.kind === 'forward' ? action.clusters : [],
  );
  const levels = [configuration, ...(configuration?.virtualHosts ?? []), ...routes, ...weighted];
  const problems = [
    ...routes.flatMap(({ action }) => (action.kind === 'unsupported' ? action.problem : [])),
    ...levels.flatMap(level => level?.http?.problem ?? []),
  ];
  const some = (texts: string[]): string => listSome([...new Set(texts)], String);
  const limitations = [
    fields.length > 0 && `has routes with ${some(fields)}, so gRPC calls that match them fail`,
    problems.length > 0 && `has routes that fail requests, since ${some(problems)}`,
  ];
  return limitations.filter(Boolean).join(', and ') || undefined;
}
