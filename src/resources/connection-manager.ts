import * as wire from '../wire/config';
import { validateConfigSource } from './config-source';
import { validateFilterChain } from './http-filters';
import type { ConnectionManager } from './model/routes';
import { validateRouteConfiguration } from './route-configuration';
import type { Validation } from './validation';

export const CONNECTION_MANAGER =
  'envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager';

export function validateConnectionManager(bytes: Uint8Array, check: Validation): ConnectionManager {
  const message = check.decode(wire.connectionManager.HttpConnectionManager, bytes);
  const timeout = message.commonHttpProtocolOptions?.maxStreamDuration;
  return {
    ...validateRoutes(message, check),
    filters: validateFilterChain(message.httpFilters, check),
    timeoutMs: check.duration('common_http_protocol_options.max_stream_duration', timeout) ?? 0,
  };
}

function validateRoutes(
  { rds, routeConfig, scopedRoutes }: wire.HttpConnectionManager,
  check: Validation,
): Pick<ConnectionManager, 'routes' | 'routesSource' | 'scoped'> {
  if (scopedRoutes) {
    if (rds ?? routeConfig) {
      check.reject('scoped_routes', 'cannot be set together with `rds` or `route_config`');
    }
    const { validateScopedRoutes } = require('./scoped-routes') as typeof import('./scoped-routes');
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
