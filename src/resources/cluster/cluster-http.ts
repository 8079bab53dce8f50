// How a cluster's connections are kept, and the settings that only its HTTP requests use.
import { isIP } from 'node:net';
import { quote } from '../../util/text';
import * as wire from '../../wire/config';
import { envoy } from '../../wire/generated/upstream-http';
import { FOR_GRPC } from '../../wire/runtime';
import { typeNameOf } from '../../wire/scalars';
import type {
  Cluster,
  ClusterHttp,
  HttpEjection,
  HttpProtocol,
  LocalOriginRules,
  OutlierDetection,
  StreakRule,
} from '../model/clusters';
import type { ConnectionSettings } from '../model/connections';
import { TYPED_STRUCTS, wrongType } from '../type-url';
import { FieldError, type Validation } from '../validation';
import { validateOwnHashPolicies } from './lb-policy';
import {
  tcpKeepaliveOf,
  validateHttp1Options,
  validateHttp2Keepalive,
  validateHttpLimits,
} from './protocol-options';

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
  readonly http1: wire.Cluster['httpProtocolOptions'];
  readonly http2: wire.Cluster['http2ProtocolOptions'];
  readonly common: wire.Cluster['commonHttpProtocolOptions'];
  /** What precedes the name of `common` in a field's path. */
  readonly path: string;
  /** What precedes the names of `http1` and `http2`. */
  readonly versionPath: string;
}

const { USE_DOWNSTREAM_PROTOCOL } = wire.cluster.Cluster.ClusterProtocolSelection;
export const HTTP_OPTIONS = 'envoy.extensions.upstreams.http.v3.HttpProtocolOptions';
const CODEC_FILTER = 'envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec';
const EXTENSIONS = 'typed_extension_protocol_options';
const HTTP3 = `${EXTENSIONS}.explicit_http_config.http3_protocol_options`;

export function decodeHttpOptions(bytes: Uint8Array, check: Validation, unused?: RegExp): Options {
  return check.decode(envoy.extensions.upstreams.http.v3.HttpProtocolOptions, bytes, { unused });
}

export function validateClusterSettings(
  message: wire.Cluster,
  shared: Shared,
  check: Validation,
): Pick<Cluster, 'connection' | 'http' | 'hashPolicies'> {
  const extension = extensionOf(message, check);
  const hashPolicies =
    extension && check.within(EXTENSIONS, () => validateRequestPolicies(extension, shared, check));
  const options = protocolOptionsOf(message, extension, check);
  const connection = validateConnection(message, options, check);
  let http: ClusterHttp;
  try {
    http = validateHttp(message, options, shared, check);
  } catch (error) {
    // Other gRPC clients read none of this, and would accept the cluster.
    if (check.rules.validatesProxySettings || !(error instanceof FieldError)) throw error;
    http = { problem: error.message };
  }
  return { http, ...(connection && { connection }), ...(hashPolicies && { hashPolicies }) };
}

/** The other extensions are for protocols that are not HTTP. */
function extensionOf(message: wire.Cluster, check: Validation): Options | undefined {
  let options: Options | undefined;
  for (const [key, any] of Object.entries(message.typedExtensionProtocolOptions)) {
    const type = typeNameOf(any.type_url);
    if (type === HTTP_OPTIONS) {
      if (options) check.reject(EXTENSIONS, 'has HttpProtocolOptions twice');
      options = check.within(EXTENSIONS, () => decodeHttpOptions(any.value, check));
    } else if (key === HTTP_OPTIONS || TYPED_STRUCTS.includes(type)) {
      check.lacks(EXTENSIONS, wrongType(any.type_url, 'which may hide HttpProtocolOptions'));
    } else {
      check.skip(EXTENSIONS);
    }
  }
  return options;
}

/** Of what a cluster may lay over its requests' routes, we have only the hash policies. */
function validateRequestPolicies(
  options: Options,
  { ejection }: Shared,
  check: Validation,
): Cluster['hashPolicies'] {
  check.each('http_filters', options.httpFilters, ({ name, typedConfig, isOptional, disabled }) => {
    if (typeNameOf(typedConfig?.type_url ?? '') === CODEC_FILTER) return;
    if (isOptional || disabled) check.skip('');
    else check.lacks('', `is ${quote(name)}, but a cluster's own filters are not supported`);
  });
  const onRoutes = 'is supported only on a route';
  if (options.retryPolicy) check.lacks('retry_policy', onRoutes);
  if (options.requestMirrorPolicies.length > 0) check.lacks('request_mirror_policies', onRoutes);
  if (options.outlierDetection && ejection) check.lacks('outlier_detection.error_matcher');
  return validateOwnHashPolicies(options.hashPolicy, check);
}

/** The extension takes the place of the cluster's own fields, which are deprecated. */
function protocolOptionsOf(
  message: wire.Cluster,
  options: Options | undefined,
  check: Validation,
): ProtocolOptions {
  const own = {
    http1: message.httpProtocolOptions,
    http2: message.http2ProtocolOptions,
    common: message.commonHttpProtocolOptions,
  };
  if (!options) {
    // A request reaches us as HTTP/1.1, so that is what following it comes to.
    const followsDownstream = message.protocolSelection === USE_DOWNSTREAM_PROTOCOL;
    const version = own.http2 && !followsDownstream ? 'http2' : 'http1';
    return { ...own, version, path: '', versionPath: '' };
  }
  if (own.http1) check.skip('http_protocol_options');
  if (own.http2) check.skip('http2_protocol_options');
  if (own.common) check.skip('common_http_protocol_options');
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
    version: explicit?.http2ProtocolOptions ? 'http2' : auto && !explicit ? 'auto' : 'http1',
    path: `${EXTENSIONS}.`,
    versionPath: `${EXTENSIONS}.${choice}.`,
  };
}

function validateConnection(
  message: wire.Cluster,
  { http2, common, path, versionPath }: ProtocolOptions,
  check: Validation,
): ConnectionSettings | undefined {
  const { upstreamBindConfig: bind } = message;
  const keepalive = `${versionPath}http2_protocol_options.connection_keepalive`;
  const settings: ConnectionSettings = {
    http2Keepalive: validateHttp2Keepalive(keepalive, http2?.connectionKeepalive, check),
    tcpKeepalive: tcpKeepaliveOf(message.upstreamConnectionOptions?.tcpKeepalive),
    ...validateHttpLimits(`${path}common_http_protocol_options`, common, check),
    sourceAddresses: bind ? validateSourceAddresses(bind, check) : undefined,
  };
  return Object.values(settings).some(Boolean) ? settings : undefined;
}

export function validateSourceAddresses(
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
  const protocol = validateProtocol(message, options, check);
  const lacksCase = protocol.http1?.headerCase === 'preserve' && protocol.version !== 'http2';
  const formatter = `${options.versionPath}http_protocol_options.header_key_format.stateful_formatter`;
  return {
    ...(lacksCase && { problem: `${formatter} is not supported; the case of names is not kept` }),
    protocol,
    maxConnections: limits?.maxConnections?.value,
    maxConnectionsPerHost: perHost?.maxConnections?.value,
    maxPendingRequests: limits?.maxPendingRequests?.value,
    maxRetries: limits?.maxRetries?.value,
    retryBudget: limits?.retryBudget ? validateBudget(limits.retryBudget, check) : undefined,
    outlierDetection:
      ejection && outliers ? validateEnvoyEjection(outliers, ejection, check) : ejection,
  };
}

function validateProtocol(
  message: wire.Cluster,
  { version, http1, http2, common, path, versionPath }: ProtocolOptions,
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
  // A response that has both is refused whatever this says.
  if (http1?.allowChunkedLength)
    check.skip(`${versionPath}http_protocol_options.allow_chunked_length`);
  const perConnection = common?.maxRequestsPerConnection ?? message.maxRequestsPerConnection;
  return {
    version,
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
  const field = 'circuit_breakers.thresholds.retry_budget.budget_percent';
  return {
    share: check.percent(field, budgetPercent?.value ?? 20),
    minimum: minRetryConcurrency?.value ?? 3,
  };
}

function validateEnvoyEjection(
  message: wire.OutlierDetection,
  ejection: OutlierDetection,
  check: Validation,
): OutlierDetection {
  const chance = (name: string, enforcing: Count, fallback: number): number => {
    const percent = enforcing?.value ?? fallback;
    if (percent > 100)
      check.reject(`outlier_detection.enforcing_${name}`, `is ${percent}, above 100`);
    return percent / 100;
  };
  const streak = (name: string, length: Count, enforcing: Count, fallback: number): StreakRule => {
    const rule = {
      length: length?.value ?? 5,
      enforcing: chance(`consecutive_${name}`, enforcing, fallback),
    };
    if (length?.value && rule.enforcing && !check.rules.ejectsOnConsecutiveFailures) {
      check.skip(`outlier_detection.consecutive_${name}${FOR_GRPC}`);
    }
    return rule;
  };
  const localOrigin: LocalOriginRules = {
    failures: streak(
      'local_origin_failure',
      message.consecutiveLocalOriginFailure,
      message.enforcingConsecutiveLocalOriginFailure,
      100,
    ),
    successRate: {
      ...ejection.successRate,
      enforcing: chance('local_origin_success_rate', message.enforcingLocalOriginSuccessRate, 100),
    },
    failurePercentage: {
      ...ejection.failurePercentage,
      enforcing: chance(
        'failure_percentage_local_origin',
        message.enforcingFailurePercentageLocalOrigin,
        0,
      ),
    },
  };
  const http: HttpEjection = {
    serverErrors: streak('5xx', message.consecutive_5xx, message.enforcingConsecutive_5xx, 100),
    gatewayFailures: streak(
      'gateway_failure',
      message.consecutiveGatewayFailure,
      message.enforcingConsecutiveGatewayFailure,
      0,
    ),
    localOrigin: message.splitExternalLocalOriginErrors ? localOrigin : undefined,
    alwaysEjectOne: message.alwaysEjectOneHost?.value ?? false,
  };
  return { ...ejection, http };
}
