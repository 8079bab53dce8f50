// The settings of a connection manager that only HTTP requests use.
import { isIP } from 'node:net';
import { quote } from '../../util/text';
import type * as wire from '../../wire/config';
import { fieldsAt } from '../../wire/fields';
import { isForProxy } from '../gateways';
import type { FilterChain } from '../http-filters';
import type { GatewaySettings, HttpSettings } from '../model/http-settings';
import { FieldError, type Validation } from '../validation';

type Manager = wire.HttpConnectionManager;

/** Fields that the schema skips, though they decide what a gateway lets in. */
const GUARDS = {
  path_normalization_options: 43,
  typed_header_validation_config: 50,
  forward_client_cert_matcher: 60,
};
const UNDERSCORES = 'common_http_protocol_options.headers_with_underscores_action';
const MAX_HEADERS_KB = 8192;

export function validateSettings(
  message: Manager,
  bytes: Uint8Array,
  { unenforced, suppressEnvoyHeaders }: FilterChain,
  check: Validation,
): HttpSettings | undefined {
  const { side, context } = check;
  // gRFC A41.
  if (!isForProxy(check) && message.xffNumTrustedHops)
    check.reject('xff_num_trusted_hops', 'is not supported');
  if (side === 'server') return skipAll(message, check);
  const guard = Object.entries(GUARDS).find(([, number]) => fieldsAt(bytes, number).length > 0);
  const gatewayProblem = unenforced ?? (guard && `${guard[0]} is not supported`);
  try {
    const streamIdleMs = check.duration('stream_idle_timeout', message.streamIdleTimeout);
    return {
      ...(streamIdleMs !== undefined && { streamIdleMs }),
      ...(gatewayProblem && { gatewayProblem }),
      suppressEnvoyHeaders,
      upgrades: validateUpgrades(message, check),
      gateway: validateGateway(message, check),
    };
  } catch (error) {
    if (context.profile === 'envoy' || !(error instanceof FieldError)) throw error;
    return { problem: error.message };
  }
}

function skipAll(message: Manager, check: Validation): undefined {
  const { statPrefix, rds, routeConfig, scopedRoutes, httpFilters, ...others } = message;
  const { commonHttpProtocolOptions: common, ...settings } = others;
  if (common?.headersWithUnderscoresAction) check.skip(UNDERSCORES);
  for (const [name, value] of Object.entries(settings)) {
    if (Array.isArray(value) ? value.length === 0 : !value) continue;
    check.skip(name.replace(/[A-Z]/g, letter => `_${letter.toLowerCase()}`));
  }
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
  return {
    normalize: message.normalizePath?.value ?? false,
    mergeSlashes: message.mergeSlashes,
    escapedSlashes: choice(
      'path_with_escaped_slashes_action',
      message.pathWithEscapedSlashesAction,
      [undefined, 'keep', 'reject', 'redirect', 'unescape'],
    ),
    useRemoteAddress: message.useRemoteAddress?.value,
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
      cert: details?.cert ?? false,
      dns: details?.dns ?? false,
      uri: details?.uri ?? false,
    },
    stripPort: anyPort ? 'any' : matchingPort ? 'matching' : undefined,
    stripTrailingDot: message.stripTrailingHostDot,
    underscores: choice(
      UNDERSCORES,
      message.commonHttpProtocolOptions?.headersWithUnderscoresAction ?? 0,
      ['allow', 'reject', 'drop'],
    ),
    maxHeaderBytes: headersKb && headersKb * 1024,
    requestTimeoutMs: check.duration('request_timeout', message.requestTimeout) ?? 0,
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
