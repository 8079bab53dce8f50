import { trimmed } from '../../util/collections';
import { quote } from '../../util/text';
import * as wire from '../../wire/config';
import { fieldsAt } from '../../wire/fields';
import { asBuffer } from '../../wire/scalars';
import { NO_OVERRIDES, unsupportedFilter, validateOverrides } from '../listener/http-filters';
import { textMatcher, validateHeader, validateQueryParameter, validateRegex } from '../matchers';
import type { PathMatcher, ValueMatcher } from '../model/matchers';
import type {
  Route,
  RouteCondition,
  RouteConfiguration,
  RouteMatch,
  VirtualHost,
} from '../model/routes';
import { validateConfigSource } from '../transports';
import type { Contained, Validation } from '../validation';
import type { HostReader, HostValidator } from './large-configuration';
import { extendRoute, validateConfiguration, validateHost } from './levels';
import { ANY_REQUEST, tlsRedirect, unsupportedAction } from './local-actions';
import { validateRetryPolicy } from './retry';
import { type RouteScope, validateAction } from './route-action';

/**
 * The parts that an unsupported field can fail alone, the narrowest first: one condition of a
 * route, its match, the route, its virtual host, and the whole message.
 */
export const ROUTE_PARTS =
  /^(?:.*?virtual_hosts\[\d+\](?:\.routes\[\d+\](?:\.match(?:\.(?:headers|query_parameters)\[\d+\])?)?)?|)/;
/** It opens the field `metadata` of a Route. */
const DYNAMIC_METADATA = 13;
const METADATA_TAG = 0x22;
const HOST_PARTS = /^(?:routes\[\d+\](?:\.match(?:\.(?:headers|query_parameters)\[\d+\])?)?|)/;
/** This many bytes hold about 130 of Istio's virtual hosts. */
const LARGE_CONFIGURATION_BYTES = 65_536;
const CONNECT: ValueMatcher = {
  name: ':method',
  test: { kind: 'exact', value: 'CONNECT', ignoreCase: false },
  invert: false,
  missingIsEmpty: false,
};

/** Decodes one that came by RDS, and not inside a Listener. */
export function decodeRouteConfiguration(bytes: Uint8Array, check: Validation): RouteConfiguration {
  const hosts = bytes.length < LARGE_CONFIGURATION_BYTES ? undefined : hostReaderOf(bytes);
  const message = check.decode(wire.route.RouteConfiguration, hosts ?? bytes, {
    parts: ROUTE_PARTS,
  });
  // It would fail every route, so there is nothing to save by accepting it.
  check.rethrow(check.refused);
  return validateRouteConfiguration(message, check, hosts);
}

function hostReaderOf(bytes: Uint8Array): HostReader {
  const { HostReader } = require('./large-configuration') as typeof import('./large-configuration');
  return new HostReader(asBuffer(bytes));
}

function hostValidator(outer: Pick<RouteScope, 'plugins' | 'maxBodyBytes'>): HostValidator {
  return {
    scope: JSON.stringify([[...outer.plugins], outer.maxBodyBytes]),
    parts: HOST_PARTS,
    host: (message, check) => validateVirtualHost(message, outer, check),
  };
}

export function validateRouteConfiguration(
  message: wire.RouteConfiguration,
  check: Validation,
  hosts?: HostReader,
): RouteConfiguration {
  const plugins = validatePlugins(message, check);
  const { http, maxBodyBytes } =
    message.deferred.length > 0 ? validateConfiguration(message, check) : {};
  return {
    name: message.name,
    virtualHosts:
      hosts?.validate(hostValidator({ plugins, maxBodyBytes }), check) ??
      check.each('virtual_hosts', message.virtualHosts, host =>
        validateVirtualHost(host, { plugins, maxBodyBytes }, check),
      ),
    ...(message.vhds && { vhds: validateVhds(message, check) }),
    ignorePort: message.ignorePortInHostMatching,
    ignoreCase: check.rules.ignoresDomainCase,
    ...(http && { http }),
    filterOverrides: validateOverrides(message.typedPerFilterConfig, check),
  };
}

/** Decodes one that came by VHDS, which cannot be held to its configuration's plugins or limits. */
export function decodeVirtualHost(bytes: Uint8Array, check: Validation): VirtualHost {
  const message = check.decode(wire.route.VirtualHost, bytes, { parts: HOST_PARTS });
  const plugins = new Map(
    message.routes.map(({ route }) => [route?.clusterSpecifierPlugin ?? '', true]),
  );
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

/** We have no plugins. A route that names an optional one is passed over, and any other fails. */
function validatePlugins(
  message: wire.RouteConfiguration,
  check: Validation,
): RouteScope['plugins'] {
  const { clusterSpecifierPlugins: plugins } = message;
  const entries = check.each('cluster_specifier_plugins', plugins, ({ extension, isOptional }) => {
    if (!isOptional && check.rules.nacksUnsupported) {
      check.refuse('', unsupportedFilter(extension?.typedConfig?.type_url ?? ''));
    }
    return [extension?.name ?? '', isOptional] as const;
  });
  return new Map(entries);
}

function validateVirtualHost(
  message: wire.VirtualHost,
  outer: Pick<RouteScope, 'plugins' | 'maxBodyBytes'>,
  check: Validation,
): VirtualHost {
  const { name } = message;
  const domains = check.each('domains', message.domains, domain => validateDomain(domain, check));
  const { refused } = check;
  if (refused) return failingHost(name, domains, refused, check);
  const retry = message.retryPolicy ? validateRetryPolicy(message.retryPolicy, check) : undefined;
  const { httpRetry, lacking, settings } =
    message.deferred.length > 0 || message.retryPolicy ? validateHost(message, check) : {};
  const scope = { retry, httpRetry, lacking, ...outer };
  let routes = check.each('routes', message.routes, route => validateRoute(route, scope, check));
  if (message.requireTls) routes = [tlsRedirect(message.requireTls, check), ...routes];
  return {
    name,
    domains,
    routes: trimmed(routes.filter(route => route !== undefined)),
    ...settings,
    filterOverrides: validateOverrides(message.typedPerFilterConfig, check),
  };
}

export function failingHost(
  name: string,
  domains: readonly string[],
  problem: string,
  check: Validation,
): VirtualHost {
  const routes = [failingRoute('', ANY_REQUEST, problem, check)];
  return { name, domains, routes, filterOverrides: NO_OVERRIDES };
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

/** Gives undefined for a route that is passed over. */
function validateRoute(
  message: wire.Route,
  scope: RouteScope,
  check: Validation,
): Route | undefined {
  const wireMatch = message.match ?? check.reject('match', 'is required');
  const { match, problem: doubt } = check.within('match', () =>
    validateMatch(wireMatch, check, true),
  );
  const { value, problem = doubt } = check.contain(() => {
    // A field that we lack may stand in place of one that would otherwise be required.
    check.rethrow(check.refused);
    const action = validateAction(message, scope, check);
    const filterOverrides = validateOverrides(message.typedPerFilterConfig, check);
    const route = action && {
      name: message.name,
      match,
      action,
      filterOverrides,
      ...takeMetadata(message),
      ...operationOf(message, check),
    };
    const isExtended = route && action.kind !== 'unsupported' && concernsHttp(message, scope);
    return isExtended ? extendRoute(route, message, scope, check) : route;
  });
  return problem ? failingRoute(message.name, match, problem, check) : value;
}

/** Takes it out of the deferred fields, so that it does not make its route cost what those do. */
function takeMetadata(message: wire.Route): Pick<Route, 'metadata'> | undefined {
  const isMetadata = (field: Uint8Array): boolean => field[0] === METADATA_TAG;
  if (!message.deferred.some(isMetadata)) return undefined;
  const fields = message.deferred.filter(isMetadata);
  message.deferred = message.deferred.filter(field => !isMetadata(field));
  return { metadata: Buffer.concat(fields.flatMap(field => fieldsAt(field, METADATA_TAG >>> 3))) };
}

/** Only Istio's proxies tell one another of it, and it is kept only if a header can hold it. */
function operationOf(
  { decorator }: wire.Route,
  check: Validation,
): Pick<Route, 'operation'> | undefined {
  if (!decorator || !check.context.isIstioProxy || decorator.propagate?.value === false)
    return undefined;
  return /^[ -~]+$/.test(decorator.operation) ? { operation: decorator.operation } : undefined;
}

function failingRoute(name: string, match: RouteMatch, problem: string, check: Validation): Route {
  check.noteFailure(problem);
  return { name, match, action: unsupportedAction(problem), filterOverrides: NO_OVERRIDES };
}

function concernsHttp(message: wire.Route, scope: RouteScope): boolean {
  const { route } = message;
  if (message.deferred.length > 0) return true;
  if (!route) return false;
  return (
    route.deferred.length > 0 ||
    route.clusterHeader !== '' ||
    route.hashPolicy.some(policy => policy.deferred.length > 0) ||
    Boolean(route.timeout ?? route.maxStreamDuration ?? route.maxGrpcTimeout) ||
    Boolean(route.autoHostRewrite) ||
    Boolean(route.retryPolicy ?? scope.httpRetry)
  );
}

/**
 * A condition that we lack is left out, and `problem` names it. The route then takes every request
 * that it might have taken, and fails it, since a later route would send it where it was not meant.
 */
export function validateMatch(
  message: wire.RouteMatch,
  check: Validation,
  isRoute = false,
): { match: RouteMatch; problem: string | undefined } {
  const { runtimeFraction, prefix, path, pathSeparatedPrefix, safeRegex } = message;
  let problem = check.refused;
  const conditions = <M>(
    field: string,
    items: readonly M[],
    read: (item: M, check: Validation) => ValueMatcher,
  ): readonly ValueMatcher[] => {
    const all = check.each(field, items, item => {
      const { refused } = check;
      problem ??= refused;
      return refused ? undefined : read(item, check);
    });
    return problem ? all.filter(each => each !== undefined) : (all as readonly ValueMatcher[]);
  };
  const lacksPath = problem && (prefix ?? path ?? pathSeparatedPrefix ?? safeRegex) == null;
  const headers = conditions('headers', message.headers, validateHeader);
  const claims = message.deferred.length > 0 ? validateClaims(message, isRoute, check) : undefined;
  problem ??= claims?.problem;
  const match = {
    path: lacksPath ? ANY_REQUEST.path : validatePath(message, check),
    headers: problem?.includes('.connect_matcher ') ? [CONNECT, ...headers] : headers,
    query: conditions('query_parameters', message.queryParameters, validateQueryParameter),
    grpcOnly: Boolean(message.grpc),
    fraction: runtimeFraction
      ? check.fraction('runtime_fraction.default_value', runtimeFraction.defaultValue)
      : 1,
    ...(runtimeFraction?.runtimeKey && { fractionKey: runtimeFraction.runtimeKey }),
    ...(claims?.value && { conditions: claims.value }),
  };
  return { match, problem };
}

function validateClaims(
  { deferred }: wire.RouteMatch,
  isRoute: boolean,
  check: Validation,
): Contained<readonly RouteCondition[]> {
  return check.contain(() => {
    if (!isRoute || !check.rules.validatesProxySettings) check.refuse('dynamic_metadata');
    return check.each(
      'dynamic_metadata',
      fieldsAt(Buffer.concat(deferred), DYNAMIC_METADATA),
      bytes => check.context.filters.parseClaimCondition(bytes, check),
    );
  });
}

function validatePath(message: wire.RouteMatch, check: Validation): PathMatcher {
  const { prefix, path, pathSeparatedPrefix, safeRegex } = message;
  const ignoreCase = message.caseSensitive?.value === false;
  if (path != null) return textMatcher('exact', path, ignoreCase);
  if (prefix != null) return textMatcher('prefix', prefix, ignoreCase);
  if (pathSeparatedPrefix != null) {
    if (check.rules.validatesProxySettings && !/^[^?#]+[^?#/]$/.test(pathSeparatedPrefix)) {
      check.reject('path_separated_prefix', 'must be a path with no query and no final slash');
    }
    return textMatcher('segments', pathSeparatedPrefix, ignoreCase);
  }
  if (safeRegex) return { kind: 'regex', regex: validateRegex('safe_regex', safeRegex, check) };
  check.reject('', 'needs one of `prefix`, `path`, `safe_regex` and `path_separated_prefix`');
}
