// A cluster's `health_checks`, and an endpoint's `health_check_config`.
import { createHash } from 'node:crypto';
import { quote } from '../../util/text';
import type * as config from '../../wire/config';
import * as wire from '../../wire/health-checks';
import { toNumber } from '../../wire/scalars';
import { validateAddress } from '../address';
import { validateString } from '../matchers';
import type {
  CheckIntervals,
  ClusterChecks,
  Concealed,
  EndpointChecks,
  HealthCheck,
  HttpProbe,
  StatusRange,
  TcpProbe,
} from '../model/health-checks';
import { validateAdditions } from '../route/header-edits';
import { decodeDeferred, hostText, pathText, token } from '../route/reading';
import { FieldError, type Validation } from '../validation';
import { validateLabels } from './socket-match';

const MAX_CHECKS = 16;
const NO_TRAFFIC_MS = 60_000;
/** The most that is sent, looked for, or read of an answer. */
export const MAX_PROBE_BYTES = 1024 * 1024;
const SEARCHED_BYTES = 1024;
const ONLY_200: readonly StatusRange[] = [{ start: 200, end: 201 }];
const METHODS_WITH_BODIES = ['POST', 'PUT', 'PATCH', 'OPTIONS'];

/** A check that we cannot run is never skipped, or calls would go to endpoints that fail it. */
export function validateClusterChecks(
  message: config.Cluster,
  check: Validation,
): ClusterChecks | undefined {
  const { healthChecks } = decodeDeferred(wire.Cluster, message, check);
  const checks = validateHealthChecks(healthChecks, check);
  if (checks.length === 0) return undefined;
  const endsEjections =
    message.outlierDetection?.successfulActiveHealthCheckUnejectHost?.value ?? true;
  return { checks, endsEjections };
}

export function validateHealthChecks(
  messages: readonly wire.HealthCheck[],
  check: Validation,
): readonly HealthCheck[] {
  if (messages.length > MAX_CHECKS)
    check.refuse('health_checks', `is over the limit of ${MAX_CHECKS}`);
  return check.each('health_checks', messages, message => validateCheck(message, check));
}

export function validateEndpointChecks(
  message: NonNullable<config.LbEndpoint['endpoint']>,
  check: Validation,
): EndpointChecks | undefined {
  try {
    const settings = decodeDeferred(wire.Endpoint, message, check).healthCheckConfig;
    if (!settings) return undefined;
    const { address, portValue: port } = settings;
    return check.within('health_check_config', () => {
      if (port > 65535) check.reject('port_value', `is ${port}, above 65535`);
      // With `port_value`, the address need not have a port of its own.
      const socketAddress = address?.socketAddress && {
        ...address.socketAddress,
        portValue: port || address.socketAddress.portValue,
      };
      return {
        disabled: settings.disableActiveHealthCheck,
        address: address
          ? check.within('address', () =>
              validateAddress({ ...address, socketAddress }, false, check),
            )
          : undefined,
        port: port || undefined,
        hostname: hostText('hostname', settings.hostname, check),
      };
    });
  } catch (error) {
    // Other gRPC clients would accept the endpoints, whose cluster may well have no checks.
    if (check.rules.validatesProxySettings || !(error instanceof FieldError)) throw error;
    check.skip('health_check_config');
    const unset = { address: undefined, port: undefined, hostname: undefined };
    return { ...unset, disabled: false, problem: error.message };
  }
}

function validateCheck(message: wire.HealthCheck, check: Validation): HealthCheck {
  const { transportSocketMatchCriteria: criteria } = message;
  const threshold = (field: string, count: wire.HealthCheck['healthyThreshold']): number =>
    count ? Math.max(count.value, 1) : check.reject(field, 'is required');
  const alpn = check.each(
    'tls_options.alpn_protocols',
    message.tlsOptions?.alpnProtocols ?? [],
    name =>
      name && Buffer.byteLength(name) <= 255 ? name : check.reject('', 'must have 1 to 255 bytes'),
  );
  return {
    probe: validateProbe(message, check),
    timeoutMs: positive('timeout', message.timeout, check),
    intervals: validateIntervals(message, check),
    unhealthyThreshold: threshold('unhealthy_threshold', message.unhealthyThreshold),
    healthyThreshold: threshold('healthy_threshold', message.healthyThreshold),
    reuseConnection: message.reuseConnection?.value ?? true,
    alpn: alpn.length > 0 ? alpn : undefined,
    socketLabels: criteria
      ? validateLabels('transport_socket_match_criteria', criteria, check)
      : undefined,
    key: new Hidden(digestOf(message)),
  };
}

function validateIntervals(message: wire.HealthCheck, check: Validation): CheckIntervals {
  const read = (field: string, duration: config.Duration | null | undefined, fallback?: number) =>
    positive(field, duration, check, fallback);
  const healthyMs = read('interval', message.interval);
  const unhealthyMs = read('unhealthy_interval', message.unhealthyInterval, healthyMs);
  const noTrafficMs = read('no_traffic_interval', message.noTrafficInterval, NO_TRAFFIC_MS);
  const { noTrafficHealthyInterval: idleHealthy } = message;
  return {
    healthyMs,
    unhealthyMs,
    healthyEdgeMs: read('healthy_edge_interval', message.healthyEdgeInterval, healthyMs),
    unhealthyEdgeMs: read('unhealthy_edge_interval', message.unhealthyEdgeInterval, unhealthyMs),
    noTrafficMs,
    noTrafficHealthyMs: read('no_traffic_healthy_interval', idleHealthy, noTrafficMs),
    initialJitterMs: check.duration('initial_jitter', message.initialJitter) ?? 0,
    jitterMs: check.duration('interval_jitter', message.intervalJitter) ?? 0,
    jitterShare: message.intervalJitterPercent / 100,
  };
}

/** The field is required unless it has a `fallback`. */
function positive(
  field: string,
  duration: config.Duration | null | undefined,
  check: Validation,
  fallback?: number,
): number {
  const ms = check.duration(field, duration) ?? fallback ?? check.reject(field, 'is required');
  return ms || check.reject(field, 'must be above zero');
}

function digestOf(message: wire.HealthCheck): string {
  const text = JSON.stringify(message, (_, value: unknown) =>
    typeof value === 'bigint' ? String(value) : value,
  );
  return createHash('sha256').update(text).digest('base64url');
}

function validateProbe(message: wire.HealthCheck, check: Validation): HealthCheck['probe'] {
  const { httpHealthCheck: http, grpcHealthCheck: grpc, tcpHealthCheck: tcp } = message;
  if (http) return check.within('http_health_check', () => validateHttp(http, check));
  if (tcp) {
    return { kind: 'tcp', ...check.within('tcp_health_check', () => validatePayloads(tcp, check)) };
  }
  if (grpc) {
    return check.within('grpc_health_check', () => ({
      kind: 'grpc',
      host: hostText('authority', grpc.authority, check),
      serviceName: grpc.serviceName,
      addHeaders: validateAdditions('initial_metadata', grpc.initialMetadata, check),
    }));
  }
  const supported = 'http_health_check, grpc_health_check or tcp_health_check';
  if (!message.customHealthCheck) check.reject('', `needs one of ${supported}`);
  const name = quote(message.customHealthCheck.name);
  check.refuse('custom_health_check', `is ${name}, which is not supported; use ${supported}`);
}

function validateHttp(message: wire.HttpHealthCheck, check: Validation): HttpProbe {
  const { codecClientType: codec, serviceNameMatcher: matcher } = message;
  const { HTTP1, HTTP2 } = wire.CodecClientType;
  if (codec !== HTTP1 && codec !== HTTP2) {
    const name = wire.CodecClientType[codec] ?? codec;
    check.refuse('codec_client_type', `is ${name}, which is not supported; use HTTP1 or HTTP2`);
  }
  const method = wire.RequestMethod[message.method || wire.RequestMethod.GET];
  if (!method || method === 'CONNECT') {
    check.reject('method', `is ${method ?? message.method}, which a health check cannot use`);
  }
  if (message.send && !METHODS_WITH_BODIES.includes(method)) {
    check.reject('send', `cannot be the body of a ${method} request`);
  }
  if (!message.path) check.reject('path', 'is required');
  const expected = validateRanges('expected_statuses', message.expectedStatuses, check);
  const searched = toNumber(message.responseBufferSize?.value ?? SEARCHED_BYTES);
  return {
    kind: 'http',
    version: codec === HTTP2 ? 'http2' : 'http1',
    usesAlpn: message.useAlpnProtocol,
    method,
    host: hostText('host', message.host, check),
    path: new Hidden(pathText('path', message.path, check)),
    addHeaders: validateAdditions('request_headers_to_add', message.requestHeadersToAdd, check),
    removeHeaders: check.each('request_headers_to_remove', message.requestHeadersToRemove, name =>
      token('', name, check).toLowerCase(),
    ),
    ...validatePayloads(message, check),
    searchedBytes: Math.min(searched || Infinity, MAX_PROBE_BYTES),
    expected: expected.length > 0 ? expected : ONLY_200,
    retriable: validateRanges('retriable_statuses', message.retriableStatuses, check),
    serviceName: matcher
      ? check.within('service_name_matcher', () => validateString(matcher, check))
      : undefined,
  };
}

function validateRanges(
  field: string,
  ranges: wire.HttpHealthCheck['expectedStatuses'],
  check: Validation,
): readonly StatusRange[] {
  return check.each(field, ranges, range => {
    const [start, end] = [toNumber(range.start), toNumber(range.end)];
    if (start < 100 || start >= end || end > 600) {
      check.reject('', `is [${start}, ${end}), which is not a range within [100, 600)`);
    }
    return { start, end };
  });
}

function validatePayloads(
  { send, receive }: Pick<wire.HttpHealthCheck, 'send' | 'receive'>,
  check: Validation,
): Pick<TcpProbe, 'send' | 'receive'> {
  return {
    send: send ? new Hidden(check.within('send', () => validatePayload(send, check))) : undefined,
    receive: new Hidden(check.each('receive', receive, each => validatePayload(each, check))),
  };
}

function validatePayload({ text, binary }: wire.Payload, check: Validation): Uint8Array {
  if (text && (text.length % 2 === 1 || /[^\da-f]/i.test(text))) {
    check.reject('text', 'is not hexadecimal, with two digits for each byte');
  }
  // The bytes are copied, so that the response that they came in can be freed.
  const bytes = text ? Buffer.from(text, 'hex') : Buffer.from(binary ?? []);
  if (bytes.length === 0) check.reject('', 'needs `text` or `binary`');
  if (bytes.length > MAX_PROBE_BYTES)
    check.refuse('', `is over the limit of ${MAX_PROBE_BYTES} bytes`);
  return bytes;
}

/** Neither JSON nor `util.inspect` shows a private field, or a getter of the prototype. */
class Hidden<T> implements Concealed<T> {
  readonly #value: T;

  constructor(value: T) {
    this.#value = value;
  }

  get value(): T {
    return this.#value;
  }
}
