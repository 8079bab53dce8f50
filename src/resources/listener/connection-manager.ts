import { isIP } from 'node:net';
import { quote } from '../../util/text';
import * as wire from '../../wire/config';
import { fieldsAt, textWithout } from '../../wire/fields';
import { typeNameOf } from '../../wire/scalars';
import {
  validateHttp1Options,
  validateHttp2Keepalive,
  validateHttpLimits,
} from '../cluster/protocol-options';
import type { GatewaySettings, HttpSettings } from '../model/http-settings';
import type { ConnectionManager, HttpFilter } from '../model/routes';
import type { AlpnOverrides } from '../model/tls';
import { fromEnum } from '../route/reading';
import { ROUTE_PARTS, validateRouteConfiguration } from '../route/route-configuration';
import { validateConfigSource } from '../transports';
import type { Validation } from '../validation';
import { ISTIO_ALPN, ROUTER, type RouterConfig, validateHttpFilters } from './http-filters';
import { validateScopedRoutes } from './scoped-routes';
import { noteManagerSecurity } from './security-settings';

export const CONNECTION_MANAGER =
  'envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager';

const STAT_PREFIX = 2;
const RDS = 3;
const TRACING = 7;

/** Throws as `check.refuse` does for a setting that would fail all of its requests. */
export function validateConnectionManager(
  bytes: Uint8Array,
  check: Validation,
  isServer = false,
): ConnectionManager {
  const { HttpConnectionManager } = wire.connectionManager;
  const message = check.decode(HttpConnectionManager, bytes, { parts: ROUTE_PARTS });
  // A mesh has a Listener for each of many ports, whose managers differ only in these two fields.
  const common = message.rds && !isServer ? textWithout(bytes, STAT_PREFIX, RDS) : undefined;
  check.shared('guards', common, () => noteManagerSecurity(message, bytes, check));
  const timeout = message.commonHttpProtocolOptions?.maxStreamDuration;
  const routes = validateRoutes(message, check);
  const filters = check.shared('filters', common, () =>
    validateHttpFilters(message.httpFilters, isServer, check),
  );
  check.rethrow(check.refused);
  const alpnFilter = filters.find(({ type, disabled }) => type === ISTIO_ALPN && !disabled);
  const alpn = (alpnFilter?.config as AlpnOverrides | undefined) ?? check.context.defaultAlpn;
  // With a spread at the front, V8 would give each Listener's a hidden class of its own.
  const manager = {
    filters,
    timeoutMs: check.duration(`${COMMON}.max_stream_duration`, timeout) ?? 0,
    ...routes,
    ...(alpn && { alpn }),
    ...(fieldsAt(bytes, TRACING).length > 0 && { traces: true as const }),
  };
  if (filters.length === 0 && !hasSettings(message, check)) return manager;
  // The settings may quote a filter's problem, which names its place.
  const key = filters.some(filter => filter.unsupported) ? undefined : common;
  const read = (): HttpSettings =>
    check.shared('settings', key, () => validateSettings(message, bytes, filters, check));
  if (check.rules.validatesProxySettings) return { settings: read(), ...manager };
  // Other gRPC clients read none of these settings, and would accept the Listener.
  const { value, problem } = check.containAll(read);
  return { settings: value ?? { problem }, ...manager };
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

type Manager = wire.HttpConnectionManager;

/** Fields that the schema skips, though they decide what is let in, or what a caller is told. */
const UNSUPPORTED = {
  path_normalization_options: 43,
  proxy_status_config: 49,
  typed_header_validation_config: 50,
  forward_client_cert_matcher: 60,
};
const COMMON = 'common_http_protocol_options';
const UUID_REQUEST_ID = 'envoy.extensions.request_id.uuid.v3.UuidRequestIdConfig';
const MAX_HEADERS_KB = 8192;

function validateSettings(
  message: Manager,
  bytes: Uint8Array,
  filters: readonly HttpFilter[],
  check: Validation,
): HttpSettings {
  const unsupported = findUnsupported(message, bytes, check);
  const unenforced = filters.find(filter => filter.waived !== undefined && filter.unsupported);
  const gatewayProblem = unenforced
    ? `its filter ${quote(unenforced.name)} ${unenforced.unsupported}`
    : unsupported && `${unsupported} is not supported`;
  const router = filters.find(({ type }) => type === ROUTER)?.config as RouterConfig | undefined;
  const streamIdleMs = check.duration('stream_idle_timeout', message.streamIdleTimeout);
  return {
    ...(streamIdleMs !== undefined && { streamIdleMs }),
    ...(gatewayProblem && { gatewayProblem }),
    ...readLocalReplies(message, check),
    suppressEnvoyHeaders: router?.suppressesHeaders ?? false,
    upgrades: validateUpgrades(message, check),
    gateway: { ...validateGateway(message, check), ...validateConnections(message, check) },
  };
}

function readLocalReplies(message: Manager, check: Validation): HttpSettings {
  if (message.deferred.length === 0) return {};
  const { validateLocalReplies } = require('./local-reply') as typeof import('./local-reply');
  return { localReplies: validateLocalReplies(message, check) };
}

/** The path of a field that would have to be applied to callers, and cannot be. */
function findUnsupported(
  { requestIdExtension, setCurrentClientCertDetails: details }: Manager,
  bytes: Uint8Array,
  check: Validation,
): string | undefined {
  const requestIds = requestIdExtension?.typedConfig;
  const field = details?.format
    ? 'set_current_client_cert_details.format'
    : requestIds && typeNameOf(requestIds.type_url) !== UUID_REQUEST_ID
      ? 'request_id_extension'
      : undefined;
  if (field) check.skip(field);
  return (
    field ?? Object.entries(UNSUPPORTED).find(([, number]) => fieldsAt(bytes, number).length)?.[0]
  );
}

function validateUpgrades({ upgradeConfigs }: Manager, check: Validation): Map<string, boolean> {
  const upgrades = new Map<string, boolean>();
  check.each('upgrade_configs', upgradeConfigs, ({ upgradeType, filters, enabled }) => {
    const name = upgradeType.toLowerCase();
    if (upgrades.has(name)) check.reject('upgrade_type', `repeats ${quote(upgradeType)}`);
    if (filters.length > 0) check.refuse('filters');
    upgrades.set(name, enabled?.value ?? true);
  });
  return upgrades;
}

function validateGateway(message: Manager, check: Validation): GatewaySettings {
  const choice = <const T>(field: string, number: number, values: readonly T[]): T =>
    fromEnum(field, number, values, check);
  const headerValue = (field: string, value: string): string =>
    /[^\t -~]/.test(value)
      ? check.reject(field, `is ${quote(value)}, not a header's value`)
      : value;
  const { stripAnyHostPort: anyPort, stripMatchingHostPort: matchingPort } = message;
  if (anyPort && matchingPort) {
    check.reject('strip_any_host_port', 'cannot be set together with `strip_matching_host_port`');
  }
  const headersKb = message.maxRequestHeadersKb?.value;
  if (headersKb === 0 || (headersKb ?? 0) > MAX_HEADERS_KB) {
    check.reject('max_request_headers_kb', `is ${headersKb}, not from 1 to ${MAX_HEADERS_KB}`);
  }
  const details = message.setCurrentClientCertDetails;
  const scheme = message.schemeHeaderTransformation?.schemeToOverwrite || undefined;
  if (scheme && scheme !== 'http' && scheme !== 'https') {
    const field = 'scheme_header_transformation.scheme_to_overwrite';
    check.reject(field, `is ${quote(scheme)}, not "http" or "https"`);
  }
  return {
    normalize: message.normalizePath?.value ?? false,
    mergeSlashes: message.mergeSlashes,
    escapedSlashes: choice(
      'path_with_escaped_slashes_action',
      message.pathWithEscapedSlashesAction,
      [undefined, 'keep', 'reject', 'redirect', 'unescape'],
    ),
    useRemoteAddress: message.useRemoteAddress?.value ?? false,
    trustedHops: message.xffNumTrustedHops,
    skipXffAppend: message.skipXffAppend,
    appendsPort: message.appendXForwardedPort,
    internalRanges: validateRanges(message, check),
    internalUnixSockets: message.internalAddressConfig?.unixSockets ?? false,
    skipsRequestId: message.generateRequestId?.value === false,
    keepsExternalRequestId: message.preserveExternalRequestId,
    echoesRequestId: message.alwaysSetRequestIdInResponse,
    via: headerValue('via', message.via),
    serverName: headerValue('server_name', message.serverName),
    serverHeader: choice('server_header_transformation', message.serverHeaderTransformation, [
      'overwrite',
      'ifAbsent',
      'pass',
    ]),
    clientCert: choice('forward_client_cert_details', message.forwardClientCertDetails, [
      'sanitize',
      'forward',
      'append',
      'set',
      'alwaysForward',
    ]),
    clientCertDetails: {
      subject: details?.subject?.value ?? false,
      issuer: details?.issuer ?? false,
      cert: details?.cert ?? false,
      chain: details?.chain ?? false,
      dns: details?.dns ?? false,
      uri: details?.uri ?? false,
    },
    stripPort: anyPort ? 'any' : matchingPort ? 'matching' : undefined,
    stripTrailingDot: message.stripTrailingHostDot,
    underscores: choice(
      `${COMMON}.headers_with_underscores_action`,
      message.commonHttpProtocolOptions?.headersWithUnderscoresAction ?? 0,
      ['allow', 'reject', 'drop'],
    ),
    maxHeaderBytes: headersKb && headersKb * 1024,
    addsUserAgent: message.addUserAgent?.value ?? false,
    scheme,
    requestTimeoutMs: check.duration('request_timeout', message.requestTimeout) ?? 0,
    codec: choice('codec_type', message.codecType, [undefined, 'HTTP1', 'HTTP2', 'HTTP3']),
  };
}

/** How callers' connections are read and kept. */
function validateConnections(message: Manager, check: Validation): GatewaySettings {
  const { commonHttpProtocolOptions: common, http2ProtocolOptions: http2 } = message;
  const limits = validateHttpLimits(COMMON, common, check);
  // Envoy rejects it too.
  if (limits.maxResponseHeadersBytes) {
    check.reject(`${COMMON}.max_response_headers_kb`, 'can be set only in a cluster');
  }
  const jitter = common?.maxConnectionDurationJitter?.value ?? 0;
  const pings = 'http2_protocol_options.connection_keepalive';
  return {
    maxHeaderCount: limits.maxHeadersCount,
    requestHeadersTimeoutMs: check.duration(
      'request_headers_timeout',
      message.requestHeadersTimeout,
    ),
    idleTimeoutMs: check.duration(`${COMMON}.idle_timeout`, common?.idleTimeout),
    maxConnectionMs: limits.maxConnectionDurationMs,
    maxConnectionJitter: check.percent(`${COMMON}.max_connection_duration_jitter`, jitter),
    maxRequestsPerConnection: common?.maxRequestsPerConnection?.value,
    drainTimeoutMs: check.duration('drain_timeout', message.drainTimeout),
    http1: validateHttp1Options('http_protocol_options', message.httpProtocolOptions, check),
    http2: http2
      ? {
          maxConcurrentStreams: http2.maxConcurrentStreams?.value,
          keepalive: validateHttp2Keepalive(pings, http2.connectionKeepalive, check),
        }
      : undefined,
  };
}

function validateRanges(
  { internalAddressConfig: config }: Manager,
  check: Validation,
): NonNullable<GatewaySettings['internalRanges']> {
  return check.each('internal_address_config.cidr_ranges', config?.cidrRanges ?? [], range => {
    const { addressPrefix: address } = range;
    const length = range.prefixLen?.value ?? 0;
    const family = address.includes('%') ? 0 : isIP(address);
    if (family === 0 || length > (family === 4 ? 32 : 128)) {
      check.reject('', `is ${quote(`${address}/${length}`)}, not an IP range`);
    }
    return { address, length };
  });
}
