// How a cluster's connections are kept, and the settings that only its HTTP requests use.
import { isIP } from 'node:net';
import { quote } from '../util/text';
import * as wire from '../wire/config';
import { envoy } from '../wire/generated/upstream-http';
import { typeNameOf } from '../wire/scalars';
import type {
  Cluster,
  ClusterHttp,
  HttpEjection,
  HttpProtocol,
  OutlierDetection,
  StreakRule,
} from './model/clusters';
import type { ConnectionSettings } from './model/connections';
import {
  tcpKeepaliveOf,
  validateHttp1Options,
  validateHttp2Keepalive,
  validateHttpLimits,
} from './protocol-options';
import { FieldError, type Validation } from './validation';

type Options = envoy.extensions.upstreams.http.v3.HttpProtocolOptions;
type Thresholds = NonNullable<wire.Cluster['circuitBreakers']>['thresholds'][number];
type Count = { readonly value: number } | null | undefined;

/** What gRPC calls use too, and so has been read already. */
interface Shared {
  readonly limits: Thresholds | undefined;
  readonly ejection: OutlierDetection | undefined;
}

/** A cluster's protocol options, from whichever of their two places holds them. */
interface ProtocolOptions {
  readonly version: HttpProtocol['version'];
  readonly followsDownstream: boolean;
  readonly http1: wire.Cluster['httpProtocolOptions'];
  readonly http2: wire.Cluster['http2ProtocolOptions'];
  readonly common: wire.Cluster['commonHttpProtocolOptions'];
  readonly upstream: wire.Cluster['upstreamHttpProtocolOptions'];
  /** What precedes the names of `common` and `upstream` in a field's path. */
  readonly path: string;
  /** What precedes the names of `http1` and `http2`. */
  readonly versionPath: string;
}

const { USE_DOWNSTREAM_PROTOCOL } = wire.cluster.Cluster.ClusterProtocolSelection;
export const HTTP_OPTIONS = 'envoy.extensions.upstreams.http.v3.HttpProtocolOptions';
const EXTENSIONS = 'typed_extension_protocol_options';
const HTTP3 = `${EXTENSIONS}.explicit_http_config.http3_protocol_options`;

export function decodeHttpOptions(bytes: Uint8Array, check: Validation, unused?: RegExp): Options {
  return check.decode(envoy.extensions.upstreams.http.v3.HttpProtocolOptions, bytes, unused);
}

export function validateClusterSettings(
  message: wire.Cluster,
  shared: Shared,
  check: Validation,
): Pick<Cluster, 'connection' | 'http'> {
  const options = protocolOptionsOf(message, check);
  const connection = validateConnection(message, options, check);
  let http: ClusterHttp;
  try {
    http = validateHttp(message, options, shared, check);
  } catch (error) {
    // Other gRPC clients read none of this, and would accept the cluster.
    if (check.context.profile === 'envoy' || !(error instanceof FieldError)) throw error;
    http = { problem: error.message };
  }
  return connection ? { connection, http } : { http };
}

/** The extension takes the place of the cluster's own fields, which are deprecated. */
function protocolOptionsOf(message: wire.Cluster, check: Validation): ProtocolOptions {
  let options: Options | undefined;
  for (const any of Object.values(message.typedExtensionProtocolOptions)) {
    if (options || typeNameOf(any.type_url) !== HTTP_OPTIONS) check.skip(EXTENSIONS);
    else options = check.within(EXTENSIONS, () => decodeHttpOptions(any.value, check));
  }
  const own = {
    http1: message.httpProtocolOptions,
    http2: message.http2ProtocolOptions,
    common: message.commonHttpProtocolOptions,
    upstream: message.upstreamHttpProtocolOptions,
  };
  if (!options) {
    const followsDownstream = message.protocolSelection === USE_DOWNSTREAM_PROTOCOL;
    const version = own.http2 && !followsDownstream ? 'http2' : 'http1';
    return { ...own, version, followsDownstream, path: '', versionPath: '' };
  }
  if (own.http1) check.skip('http_protocol_options');
  if (own.http2) check.skip('http2_protocol_options');
  if (own.common) check.skip('common_http_protocol_options');
  if (own.upstream) check.skip('upstream_http_protocol_options');
  const { explicitHttpConfig: explicit, autoConfig: auto } = options;
  const versions = explicit ?? auto ?? options.useDownstreamProtocolConfig;
  const choice = explicit
    ? 'explicit_http_config'
    : auto
      ? 'auto_config'
      : 'use_downstream_protocol_config';
  return {
    http1: versions?.httpProtocolOptions,
    http2: versions?.http2ProtocolOptions,
    common: options.commonHttpProtocolOptions,
    upstream: options.upstreamHttpProtocolOptions,
    version: explicit?.http2ProtocolOptions ? 'http2' : auto && !explicit ? 'auto' : 'http1',
    followsDownstream: Boolean(versions && !explicit && !auto),
    path: `${EXTENSIONS}.`,
    versionPath: `${EXTENSIONS}.${choice}.`,
  };
}

function validateConnection(
  message: wire.Cluster,
  { http2, common, upstream, path, versionPath }: ProtocolOptions,
  check: Validation,
): ConnectionSettings | undefined {
  const { upstreamBindConfig: bind } = message;
  const keepalive = `${versionPath}http2_protocol_options.connection_keepalive`;
  const settings: ConnectionSettings = {
    http2Keepalive: validateHttp2Keepalive(keepalive, http2?.connectionKeepalive, check),
    tcpKeepalive: tcpKeepaliveOf(message.upstreamConnectionOptions?.tcpKeepalive),
    ...validateHttpLimits(`${path}common_http_protocol_options`, common, check),
    autoSni: upstream?.autoSni
      ? { header: upstream.overrideAutoSniHeader.toLowerCase() || undefined }
      : undefined,
    sourceAddresses: bind ? validateSourceAddresses(bind, check) : undefined,
  };
  return Object.values(settings).some(Boolean) ? settings : undefined;
}

function validateSourceAddresses(
  bind: NonNullable<wire.Cluster['upstreamBindConfig']>,
  check: Validation,
): ConnectionSettings['sourceAddresses'] {
  const field = 'upstream_bind_config';
  const extra = bind.extraSourceAddresses.map(({ address }) => address);
  let addresses: ConnectionSettings['sourceAddresses'];
  for (const source of [bind.sourceAddress, ...extra, ...bind.additionalSourceAddresses]) {
    if (!source) continue;
    const family = isIP(source.address);
    if (!family) check.reject(field, `has ${quote(source.address)}, which is not an IP address`);
    if (source.portValue) check.reject(field, 'has a port, which only one connection could use');
    addresses = { [family]: source.address, ...addresses };
  }
  return addresses;
}

function validateHttp(
  message: wire.Cluster,
  options: ProtocolOptions,
  { limits, ejection }: Shared,
  check: Validation,
): ClusterHttp {
  const { outlierDetection: outliers } = message;
  const perHost = message.circuitBreakers?.perHostThresholds.find(
    ({ priority }) => priority === wire.core.RoutingPriority.DEFAULT,
  );
  return {
    protocol: validateProtocol(message, options, check),
    maxConnections: limits?.maxConnections?.value,
    maxConnectionsPerHost: perHost?.maxConnections?.value,
    maxPendingRequests: limits?.maxPendingRequests?.value,
    maxRetries: limits?.maxRetries?.value,
    retryBudget: limits?.retryBudget ? validateBudget(limits.retryBudget, check) : undefined,
    outlierDetection:
      ejection && outliers ? { ...ejection, http: validateStreaks(outliers, check) } : undefined,
  };
}

function validateProtocol(
  message: wire.Cluster,
  { version, followsDownstream, http1, http2, common, path, versionPath }: ProtocolOptions,
  check: Validation,
): HttpProtocol {
  if (check.skipped.includes(HTTP3))
    check.reject(HTTP3, 'is not supported; use HTTP/2 or HTTP/1.1');
  const field = `${path}common_http_protocol_options`;
  if (common?.headersWithUnderscoresAction) check.skip(`${field}.headers_with_underscores_action`);
  const maxConcurrentStreams = http2?.maxConcurrentStreams?.value;
  if (maxConcurrentStreams === 0) {
    const streams = `${versionPath}http2_protocol_options.max_concurrent_streams`;
    check.reject(streams, 'is 0, but must be at least 1');
  }
  const perConnection = common?.maxRequestsPerConnection ?? message.maxRequestsPerConnection;
  return {
    version,
    followsDownstream,
    http1: validateHttp1Options(`${versionPath}http_protocol_options`, http1, check),
    idleTimeoutMs: check.duration(`${field}.idle_timeout`, common?.idleTimeout),
    maxRequestsPerConnection: perConnection?.value || undefined,
    maxConcurrentStreams,
  };
}

function validateBudget(
  { budgetPercent, minRetryConcurrency }: NonNullable<Thresholds['retryBudget']>,
  check: Validation,
): ClusterHttp['retryBudget'] {
  const percent = budgetPercent?.value ?? 20;
  if (!(percent >= 0 && percent <= 100)) {
    const field = 'circuit_breakers.thresholds.retry_budget.budget_percent';
    check.reject(field, `is ${percent}, not from 0 to 100`);
  }
  return { share: percent / 100, minimum: minRetryConcurrency?.value ?? 3 };
}

function validateStreaks(message: wire.OutlierDetection, check: Validation): HttpEjection {
  const rule = (name: string, length: Count, enforcing: Count, fallback: number): StreakRule => {
    const percent = enforcing?.value ?? fallback;
    if (percent > 100) {
      check.reject(`outlier_detection.enforcing_consecutive_${name}`, `is ${percent}, above 100`);
    }
    return { length: length?.value ?? 5, enforcing: percent / 100 };
  };
  const localFailures = rule(
    'local_origin_failure',
    message.consecutiveLocalOriginFailure,
    message.enforcingConsecutiveLocalOriginFailure,
    100,
  );
  return {
    serverErrors: rule('5xx', message.consecutive_5xx, message.enforcingConsecutive_5xx, 100),
    gatewayFailures: rule(
      'gateway_failure',
      message.consecutiveGatewayFailure,
      message.enforcingConsecutiveGatewayFailure,
      0,
    ),
    localFailures: message.splitExternalLocalOriginErrors ? localFailures : undefined,
    alwaysEjectOne: message.alwaysEjectOneHost?.value ?? false,
  };
}
