import { quote } from '../../util/text';
import * as wire from '../../wire/config';
import type { envoy } from '../../wire/generated/config';
import type { KeyFragment, ScopedRouteConfiguration, ScopedRoutes } from '../model/routes';
import { ROUTE_PARTS, validateRouteConfiguration } from '../route/route-configuration';
import { validateConfigSource } from '../transports';
import type { Validation } from '../validation';

type WireScopedRoutes = envoy.extensions.filters.network.http_connection_manager.v3.ScopedRoutes;
type WireFragment =
  envoy.extensions.filters.network.http_connection_manager.v3.ScopedRoutes.ScopeKeyBuilder.FragmentBuilder;
type WireScope = envoy.config.route.v3.ScopedRouteConfiguration;

export function validateScopedRoutes(message: WireScopedRoutes, check: Validation): ScopedRoutes {
  const { name, scopedRds, rdsConfigSource, scopedRouteConfigurationsList: list } = message;
  const builders = message.scopeKeyBuilder?.fragments ?? [];
  if (builders.length === 0) check.reject('scope_key_builder.fragments', 'is required');
  const fragments = check.each('scope_key_builder.fragments', builders, builder =>
    check.within('header_value_extractor', () => validateFragment(builder, check)),
  );
  if (!list && !scopedRds) {
    check.reject('', 'needs `scoped_rds` or `scoped_route_configurations_list`');
  }
  const scopes = list ? validateList(list.scopedRouteConfigurations, check) : undefined;
  const scopesSource = scopedRds
    ? validateConfigSource(
        'scoped_rds.scoped_rds_config_source',
        scopedRds.scopedRdsConfigSource,
        check,
      )
    : undefined;
  const routesSource =
    rdsConfigSource || scopes?.some(({ routes }) => typeof routes === 'string')
      ? validateConfigSource('rds_config_source', rdsConfigSource, check)
      : undefined;
  return { name, fragments, scopes, scopesSource, routesSource };
}

export function decodeScope(bytes: Uint8Array, check: Validation): ScopedRouteConfiguration {
  const message = check.decode(wire.route.ScopedRouteConfiguration, bytes, { parts: ROUTE_PARTS });
  check.rethrow(check.refused);
  return validateScope(message, check);
}

function validateFragment(builder: WireFragment, check: Validation): KeyFragment {
  const extractor = builder.headerValueExtractor ?? check.reject('', 'is required');
  const { name, elementSeparator: separator, index, element } = extractor;
  if (!name) check.reject('name', 'is required');
  const header = name.toLowerCase();
  if (element) {
    if (!element.key) check.reject('element.key', 'is required');
    if (!element.separator) check.reject('element.separator', 'is required');
    return { header, separator, element: { key: element.key, separator: element.separator } };
  }
  // With no separator the whole header is the fragment, so there is nothing to choose.
  if (separator && typeof index !== 'number') check.reject('', 'needs `index` or `element`');
  if (index && !separator) check.reject('index', 'must be 0 with no `element_separator`');
  return { header, separator, element: index ?? 0 };
}

function validateList(
  messages: readonly WireScope[],
  check: Validation,
): readonly ScopedRouteConfiguration[] {
  const field = 'scoped_route_configurations_list.scoped_route_configurations';
  if (messages.length === 0) check.reject(field, 'is empty');
  const names = new Set<string>();
  const owners = new Map<string, string>();
  return check.each(field, messages, message => {
    const scope = validateScope(message, check);
    const key = JSON.stringify(scope.key);
    const owner = owners.get(key);
    if (names.has(scope.name)) check.reject('name', `repeats ${quote(scope.name)}`);
    if (owner) check.reject('key', `conflicts with that of ${quote(owner)}`);
    names.add(scope.name);
    owners.set(key, scope.name);
    return scope;
  });
}

function validateScope(message: WireScope, check: Validation): ScopedRouteConfiguration {
  const { name, onDemand, routeConfiguration: inline, routeConfigurationName } = message;
  if (!name) check.reject('name', 'is required');
  const key = check.each(
    'key.fragments',
    message.key?.fragments ?? [],
    ({ stringKey }) => stringKey ?? check.reject('string_key', 'is required'),
  );
  if (key.length === 0) check.reject('key.fragments', 'is required');
  if (inline && routeConfigurationName) {
    check.reject('route_configuration', 'cannot be set together with `route_configuration_name`');
  }
  const routes = inline
    ? check.within('route_configuration', () => validateRouteConfiguration(inline, check))
    : check.name('route_configuration_name', routeConfigurationName);
  return { name, key, routes, onDemand };
}
