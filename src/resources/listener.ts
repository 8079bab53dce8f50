import * as wire from '../wire/config';
import { typeNameOf } from '../wire/scalars';
import { validateConfigSource } from './config-source';
import { validateFilterChain } from './http-filters';
import type { ConnectionManager, Listener } from './model/routes';
import { validateRouteConfiguration } from './route-configuration';
import { wrongType } from './type-url';
import type { Validation } from './validation';

const CONNECTION_MANAGER =
  'envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager';

export function validateListener(bytes: Uint8Array, check: Validation): Listener {
  const { name, apiListener } = check.decode(wire.listener.Listener, bytes);
  if (!apiListener) return { name, http: undefined };
  const http = check.within('api_listener.api_listener', () => {
    const any = apiListener.apiListener ?? check.reject('', 'is required');
    if (typeNameOf(any.type_url) !== CONNECTION_MANAGER) {
      check.reject('', wrongType(any.type_url, 'not HttpConnectionManager'));
    }
    const message = check.decode(wire.connectionManager.HttpConnectionManager, any.value);
    return validateConnectionManager(message, check);
  });
  return { name, http };
}

function validateConnectionManager(
  message: wire.HttpConnectionManager,
  check: Validation,
): ConnectionManager {
  const timeout = message.commonHttpProtocolOptions?.maxStreamDuration;
  return {
    routes: validateRoutes(message, check),
    filters: validateFilterChain(message.httpFilters, check),
    timeoutMs: check.duration('common_http_protocol_options.max_stream_duration', timeout) ?? 0,
  };
}

function validateRoutes(
  { rds, routeConfig }: wire.HttpConnectionManager,
  check: Validation,
): ConnectionManager['routes'] {
  if (routeConfig) {
    return check.within('route_config', () => validateRouteConfiguration(routeConfig, check));
  }
  if (!rds) check.reject('', 'needs `rds` or `route_config`');
  validateConfigSource('rds.config_source', rds.configSource, check);
  return check.name('rds.route_config_name', rds.routeConfigName);
}
