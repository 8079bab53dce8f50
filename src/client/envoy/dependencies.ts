// What a resource names. It is read from the bytes, by field number, because the validators keep
// nothing of a resource that they reject, or of a filter chain that no call uses.
import { WILDCARD } from '../../resources/delivery';
import { CONNECTION_MANAGER } from '../../resources/listener/connection-manager';
import type { ScopedRouteConfiguration } from '../../resources/model/scopes';
import { ScopedRouteConfigurationType } from '../../resources/on-demand-types';
import type { ResourceType } from '../../resources/resource-type';
import {
  ClusterType,
  EndpointsType,
  ExtensionConfigType,
  ListenerType,
  RouteConfigurationType,
  SecretType,
} from '../../resources/types';
import { fieldsAt, flagAt, stringAt } from '../../wire/fields';
import { typeNameOf } from '../../wire/scalars';

export interface Dependency {
  readonly type: ResourceType<unknown>;
  readonly name: string;
  /** An encoded ConfigSource. */
  readonly source: Uint8Array | undefined;
  /** For a filter's config, the message names that it may have. */
  readonly types?: readonly string[];
  /** For a wildcard, what each of its values names in turn. */
  readonly next?: (value: unknown) => Dependency[];
}

type Finder = (bytes: Uint8Array) => Dependency[];

/** Each row finds one kind of dependency in one type of resource. */
const FINDERS: readonly (readonly [ResourceType<unknown>, Finder])[] = [
  [ListenerType, bytes => managersOf(bytes).flatMap(routesOf)],
  [ListenerType, bytes => managersOf(bytes).flatMap(scopesOf)],
  [ListenerType, bytes => managersOf(bytes).flatMap(httpFiltersOf)],
  [ListenerType, bytes => discoveredOf([...networkFiltersOf(bytes), ...fieldsAt(bytes, 9)])],
  [ExtensionConfigType, bytes => managersIn(fieldsAt(bytes, 2)).flatMap(routesOf)],
  [ExtensionConfigType, bytes => managersIn(fieldsAt(bytes, 2)).flatMap(scopesOf)],
  [ExtensionConfigType, bytes => managersIn(fieldsAt(bytes, 2)).flatMap(httpFiltersOf)],
  [ClusterType, endpointsOf],
  [ClusterType, bytes => secretsOf([...fieldsAt(bytes, 24), ...fieldsAt(bytes, 43, 3)])],
  [ListenerType, bytes => secretsOf([...fieldsAt(bytes, 3, 6), ...fieldsAt(bytes, 25, 6)])],
];

export function dependenciesOf(type: ResourceType<unknown>, bytes: Uint8Array): Dependency[] {
  return FINDERS.flatMap(([parent, find]) => (parent === type ? find(bytes) : []));
}

/** `filter_chains[].filters[]` and `default_filter_chain.filters[]`. */
function networkFiltersOf(listener: Uint8Array): Buffer[] {
  return [...fieldsAt(listener, 3, 3), ...fieldsAt(listener, 25, 3)];
}

/** In `api_listener.api_listener`, and in each network filter's `typed_config`. */
function managersOf(listener: Uint8Array): Buffer[] {
  const configs = networkFiltersOf(listener).flatMap(filter => fieldsAt(filter, 4));
  return managersIn([...fieldsAt(listener, 19, 1), ...configs]);
}

function managersIn(anys: readonly Buffer[]): Buffer[] {
  return anys
    .filter(any => typeNameOf(stringAt(any, 1)) === CONNECTION_MANAGER)
    .flatMap(any => fieldsAt(any, 2));
}

/** `rds`: `route_config_name` from `config_source`. */
function routesOf(manager: Uint8Array): Dependency[] {
  return fieldsAt(manager, 3).map(rds => ({
    type: RouteConfigurationType,
    name: stringAt(rds, 2),
    source: fieldsAt(rds, 1).at(-1),
  }));
}

/** `scoped_routes`: all of `scoped_rds`, and the routes of each scope that is not `on_demand`. */
function scopesOf(manager: Uint8Array): Dependency[] {
  const source = fieldsAt(manager, 31, 3).at(-1);
  const routes = (name: string): Dependency => ({ type: RouteConfigurationType, name, source });
  const next = (value: unknown): Dependency[] => {
    const scope = value as ScopedRouteConfiguration;
    return typeof scope.routes === 'string' && !scope.onDemand ? [routes(scope.routes)] : [];
  };
  const listed = fieldsAt(manager, 31, 4, 1).filter(scope => !flagAt(scope, 4));
  return [
    ...listed.map(scope => routes(stringAt(scope, 2))),
    ...fieldsAt(manager, 31, 5, 1).map(scopesSource => ({
      type: ScopedRouteConfigurationType,
      name: WILDCARD,
      source: scopesSource,
      next,
    })),
  ];
}

/** `http_filters[]`. */
function httpFiltersOf(manager: Uint8Array): Dependency[] {
  return discoveredOf(fieldsAt(manager, 5));
}

/** An HTTP, network or listener filter's `name`, from `config_discovery.config_source`. */
function discoveredOf(filters: readonly Uint8Array[]): Dependency[] {
  return filters.flatMap(filter =>
    fieldsAt(filter, 5, 1).map(source => ({
      type: ExtensionConfigType,
      name: stringAt(filter, 1),
      source,
      types: fieldsAt(filter, 5, 4).map(url => typeNameOf(url.toString())),
    })),
  );
}

/** `eds_cluster_config`: `service_name`, or else the cluster's, from `eds_config`. */
function endpointsOf(cluster: Uint8Array): Dependency[] {
  return fieldsAt(cluster, 3).map(eds => ({
    type: EndpointsType,
    name: stringAt(eds, 2) || stringAt(cluster, 1),
    source: fieldsAt(eds, 1).at(-1),
  }));
}

/**
 * The `SdsSecretConfig`s of each transport socket's `common_tls_context`. Only those that come by
 * `ads` or `self`: no other source withholds secrets, so we need not hold keys that nothing uses.
 */
function secretsOf(sockets: readonly Uint8Array[]): Dependency[] {
  return sockets
    .flatMap(socket => fieldsAt(socket, 3))
    .filter(any => /\.tls\.v3\.(Up|Down)streamTlsContext$/.test(stringAt(any, 1)))
    .flatMap(any => fieldsAt(any, 2, 1))
    .flatMap(common => [...fieldsAt(common, 6), ...fieldsAt(common, 7), ...fieldsAt(common, 8, 2)])
    .filter(config => fieldsAt(config, 2, 3).length + fieldsAt(config, 2, 5).length > 0)
    .map(config => ({
      type: SecretType,
      name: stringAt(config, 1),
      source: fieldsAt(config, 2).at(-1),
    }));
}
