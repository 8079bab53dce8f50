import * as wire from '../../wire/config';
import { validateConfigSource } from '../config-source';
import type { ConnectionManager } from '../model/routes';
import { validateRouteConfiguration } from '../route/route-configuration';
import type { Validation } from '../validation';
import { validateFilterChain } from './http-filters';
import { managerFilter } from './manager-filter';
import { validateScopedRoutes } from './scoped-routes';
import { validateSettings } from './settings';

export const CONNECTION_MANAGER =
  'envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager';

export function validateConnectionManager(bytes: Uint8Array, check: Validation): ConnectionManager {
  const message = check.decode(wire.connectionManager.HttpConnectionManager, bytes);
  const timeout = message.commonHttpProtocolOptions?.maxStreamDuration;
  const routes = validateRoutes(message, check);
  const chain = validateFilterChain(message.httpFilters, check);
  // With a spread at the front, V8 would give each Listener's a hidden class of its own.
  const manager = {
    filters: chain.filters,
    timeoutMs: check.duration('common_http_protocol_options.max_stream_duration', timeout) ?? 0,
    ...routes,
  };
  if (!chain.unenforced && !chain.suppressEnvoyHeaders && !hasSettings(message, check))
    return manager;
  const settings = validateSettings(message, bytes, chain, check);
  const own = check.side === 'client' ? managerFilter(settings.gateway) : [];
  return { settings, ...manager, ...(own.length > 0 && { filters: [...own, ...chain.filters] }) };
}

/** What is skipped counts too, since a gateway cannot go without some of it. */
function hasSettings(message: wire.HttpConnectionManager, check: Validation): boolean {
  const { statPrefix, rds, routeConfig, scopedRoutes, httpFilters, ...others } = message;
  const { commonHttpProtocolOptions: common, upgradeConfigs, deferred, ...scalars } = others;
  return (
    check.skipped.length > 0 ||
    upgradeConfigs.length + deferred.length > 0 ||
    Object.entries(common ?? {}).some(([name, value]) => value && name !== 'maxStreamDuration') ||
    Object.values(scalars).some(Boolean)
  );
}

function validateRoutes(
  { rds, routeConfig, scopedRoutes }: wire.HttpConnectionManager,
  check: Validation,
): Pick<ConnectionManager, 'routes' | 'routesSource' | 'scoped'> {
  if (scopedRoutes) {
    if (rds ?? routeConfig) {
      check.reject('scoped_routes', 'cannot be set together with `rds` or `route_config`');
    }
    return {
      scoped: check.within('scoped_routes', () => validateScopedRoutes(scopedRoutes, check)),
    };
  }
  if (routeConfig) {
    const routes = check.within('route_config', () =>
      validateRouteConfiguration(routeConfig, check),
    );
    return { routes };
  }
  if (!rds) check.reject('', 'needs `rds`, `route_config` or `scoped_routes`');
  const routesSource = validateConfigSource('rds.config_source', rds.configSource, check);
  return { routes: check.name('rds.route_config_name', rds.routeConfigName), routesSource };
}
