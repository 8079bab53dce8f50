// The settings of a connection manager that a gRPC channel has no use for.
import { isIP } from 'node:net';
import { quote } from '../../util/text';
import type * as wire from '../../wire/config';
import { fieldsAt } from '../../wire/fields';
import { typeNameOf } from '../../wire/scalars';
import {
  validateHttp1Options,
  validateHttp2Keepalive,
  validateHttpLimits,
} from '../cluster/protocol-options';
import type { GatewaySettings, HttpSettings } from '../model/http-settings';
import { FieldError, type Validation } from '../validation';
import { isForProxy } from './gateways';
import type { FilterChain } from './http-filters';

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

export function validateSettings(
  message: Manager,
  bytes: Uint8Array,
  { unenforced, suppressEnvoyHeaders }: FilterChain,
  check: Validation,
): HttpSettings {
  const { side, context } = check;
  // gRFC A41.
  if (!isForProxy(check) && message.xffNumTrustedHops)
    check.reject('xff_num_trusted_hops', 'is not supported');
  const unsupported = findUnsupported(message, bytes, check);
  const gatewayProblem = unenforced ?? (unsupported && `${unsupported} is not supported`);
  try {
    const streamIdleMs = check.duration('stream_idle_timeout', message.streamIdleTimeout);
    return {
      ...(streamIdleMs !== undefined && { streamIdleMs }),
      ...(gatewayProblem && { gatewayProblem }),
      ...readLocalReplies(message, check),
      suppressEnvoyHeaders,
      upgrades: validateUpgrades(message, check),
      gateway: { ...validateGateway(message, check), ...validateConnections(message, check) },
    };
  } catch (error) {
    const isTolerated = !context.rules.validatesProxySettings && side === 'client';
    if (!isTolerated || !(error instanceof FieldError)) throw error;
    return { problem: error.message };
  }
}

function readLocalReplies(message: Manager, check: Validation): HttpSettings {
  if (message.deferred.length === 0) return {};
  if (check.side === 'server') check.reject('local_reply_config', 'is not supported on a server');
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
    if (filters.length > 0) check.reject('filters', 'is not supported');
    upgrades.set(name, enabled?.value ?? true);
  });
  return upgrades;
}

function validateGateway(message: Manager, check: Validation): GatewaySettings {
  const choice = <const T>(field: string, number: number, values: readonly T[]): T =>
    number in values ? (values[number] as T) : check.reject(field, `is unknown (${number})`);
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
  if (!(jitter >= 0 && jitter <= 100)) {
    check.reject(`${COMMON}.max_connection_duration_jitter`, `is ${jitter}, not from 0 to 100`);
  }
  const pings = 'http2_protocol_options.connection_keepalive';
  return {
    maxHeaderCount: limits.maxHeadersCount,
    requestHeadersTimeoutMs: check.duration(
      'request_headers_timeout',
      message.requestHeadersTimeout,
    ),
    idleTimeoutMs: check.duration(`${COMMON}.idle_timeout`, common?.idleTimeout),
    maxConnectionMs: limits.maxConnectionDurationMs,
    maxConnectionJitter: jitter / 100,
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
