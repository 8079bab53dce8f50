import { trimmed } from '../../util/arrays';
import { quote } from '../../util/text';
import * as wire from '../../wire/config';
import { validateConfigSource } from '../config-source';
import { validateOverrides } from '../listener/http-filters';
import type { Route, RouteConfiguration, VirtualHost } from '../model/routes';
import { wrongType } from '../type-url';
import type { Validation } from '../validation';
import { validateRetryPolicy } from './retry-policy';
import { httpRoutes, type RouteScope, validateAction } from './route-action';
import { validateRouteMatch } from './route-match';

export function validateRouteConfiguration(
  message: wire.RouteConfiguration,
  check: Validation,
): RouteConfiguration {
  const plugins = validatePlugins(message, check);
  const { http, maxBodyBytes } =
    message.deferred.length > 0 ? httpRoutes().validateConfiguration(message, check) : {};
  return {
    name: message.name,
    virtualHosts: check.each('virtual_hosts', message.virtualHosts, host =>
      validateVirtualHost(host, { plugins, maxBodyBytes }, check),
    ),
    ...(message.vhds && { vhds: validateVhds(message, check) }),
    ignorePort: message.ignorePortInHostMatching,
    ignoreCase: check.rules.ignoresDomainCase,
    ...(http && { http }),
    filterOverrides: validateOverrides(message.typedPerFilterConfig, check),
  };
}

/**
 * One that came by itself. Its routes cannot be checked against its configuration's plugins or
 * limits.
 */
export function decodeVirtualHost(bytes: Uint8Array, check: Validation): VirtualHost {
  const message = check.decode(wire.route.VirtualHost, bytes);
  const plugins = new Set(message.routes.map(({ route }) => route?.clusterSpecifierPlugin ?? ''));
  return validateVirtualHost(message, { plugins, maxBodyBytes: Infinity }, check);
}

function validateVhds(
  { name, vhds }: wire.RouteConfiguration,
  check: Validation,
): RouteConfiguration['vhds'] {
  if (!name) check.reject('name', 'is required with `vhds`');
  const source = validateConfigSource('vhds.config_source', vhds?.configSource, check);
  const kind = source?.transport.kind ?? 'ads';
  if (kind === 'ads' ? check.context.adsIsDelta === false : kind !== 'DELTA_GRPC') {
    const actual = kind === 'ads' ? 'the ADS stream, whose api_type is GRPC' : `a ${kind} source`;
    check.reject('vhds.config_source', `is ${actual}, but VHDS works only over DELTA_GRPC`);
  }
  return { source };
}

/** We have no plugins, so each must be optional. Routes that name one are passed over. */
function validatePlugins(message: wire.RouteConfiguration, check: Validation): Set<string> {
  const names = check.each('cluster_specifier_plugins', message.clusterSpecifierPlugins, plugin => {
    if (plugin.isOptional) return plugin.extension?.name ?? '';
    const typeUrl = plugin.extension?.typedConfig?.type_url ?? '';
    check.reject('', wrongType(typeUrl, 'which is not supported and not marked `is_optional`'));
  });
  return new Set(names);
}

function validateVirtualHost(
  message: wire.VirtualHost,
  outer: Pick<RouteScope, 'plugins' | 'maxBodyBytes'>,
  check: Validation,
): VirtualHost {
  const retry = message.retryPolicy ? validateRetryPolicy(message.retryPolicy, check) : undefined;
  const { httpRetry, lacking, settings } =
    message.deferred.length > 0 || message.retryPolicy
      ? httpRoutes().validateHost(message, check)
      : {};
  const scope = { retry, httpRetry, lacking, ...outer };
  let routes = check.each('routes', message.routes, route => validateRoute(route, scope, check));
  if (message.requireTls) routes = [httpRoutes().tlsRedirect(message.requireTls, check), ...routes];
  return {
    name: message.name,
    domains: check.each('domains', message.domains, domain => validateDomain(domain, check)),
    routes: trimmed(routes.filter(route => route !== undefined)),
    ...settings,
    filterOverrides: validateOverrides(message.typedPerFilterConfig, check),
  };
}

function validateDomain(domain: string, check: Validation): string {
  if (!domain) check.reject('', 'is empty');
  if (domain.indexOf('*') !== domain.lastIndexOf('*')) {
    check.reject('', `is ${quote(domain)}, but only one wildcard is allowed`);
  }
  if (domain.includes('*') && !domain.startsWith('*') && !domain.endsWith('*')) {
    check.reject('', `is ${quote(domain)}, but a wildcard must come first or last`);
  }
  return check.rules.ignoresDomainCase ? domain.toLowerCase() : domain;
}

/** Undefined for a route that is passed over. */
function validateRoute(
  message: wire.Route,
  scope: RouteScope,
  check: Validation,
): Route | undefined {
  const wireMatch = message.match ?? check.reject('match', 'is required');
  const match = check.within('match', () => validateRouteMatch(wireMatch, check));
  const action = validateAction(message, scope, check);
  const filterOverrides = validateOverrides(message.typedPerFilterConfig, check);
  if (!action) return undefined;
  const route = { name: message.name, match, action, filterOverrides };
  if (message.route && action.kind === 'unsupported') return route;
  return concernsHttp(message, scope)
    ? httpRoutes().extendRoute(route, message, scope, check)
    : route;
}

function concernsHttp(message: wire.Route, scope: RouteScope): boolean {
  const { route } = message;
  if (message.deferred.length > 0) return true;
  if (!route) return Boolean(message.redirect ?? message.directResponse);
  return (
    route.deferred.length > 0 ||
    route.clusterHeader !== '' ||
    route.hashPolicy.some(policy => policy.deferred.length > 0) ||
    Boolean(route.timeout ?? route.maxStreamDuration ?? route.maxGrpcTimeout) ||
    Boolean(route.autoHostRewrite) ||
    Boolean(route.retryPolicy ?? scope.httpRetry)
  );
}
