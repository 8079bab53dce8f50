// How a cluster's connections are kept, and the settings that only its HTTP requests use.
import { isIP } from 'node:net';
import { quote } from '../../util/text';
import * as wire from '../../wire/config';
import type { envoy } from '../../wire/generated/upstream-http';
import { asBuffer, typeNameOf } from '../../wire/scalars';
import { MAY_AUTHORIZE, parseFilter } from '../listener/http-filters';
import { validateHeader } from '../matchers';
import type { Cluster, ClusterHttp, HttpProtocol, OutlierDetection } from '../model/clusters';
import type { ConnectionSettings } from '../model/connections';
import type { HttpFilter } from '../model/routes';
import type { AutoName } from '../model/tls';
import type { Rules } from '../profile';
import { TYPED_STRUCTS, wrongType } from '../type-url';
import { FieldError, type Validation } from '../validation';
import { validateOwnHashPolicies } from './lb-policy';
import { validateEnvoyEjection } from './outlier-detection';
import {
  tcpKeepaliveOf,
  validateHttp1Options,
  validateHttp2Keepalive,
  validateHttpLimits,
} from './protocol-options';

export type HttpOptions = envoy.extensions.upstreams.http.v3.HttpProtocolOptions;
type Thresholds = NonNullable<wire.Cluster['circuitBreakers']>['thresholds'][number];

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
const HTTP_OPTIONS = 'envoy.extensions.upstreams.http.v3.HttpProtocolOptions';
const CODEC_FILTER = 'envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec';
const EXTENSIONS = 'typed_extension_protocol_options';
const BUDGET = 'circuit_breakers.thresholds.retry_budget';
const HTTP3 = `${EXTENSIONS}.explicit_http_config.http3_protocol_options`;
/** The fields of the cluster itself that are read here. */
const OWN_FIELDS = [
  'circuitBreakers',
  'httpProtocolOptions',
  'http2ProtocolOptions',
  'commonHttpProtocolOptions',
  'upstreamConnectionOptions',
  'upstreamBindConfig',
  'maxRequestsPerConnection',
  'protocolSelection',
] as const;

/** Decodes the cluster's `HttpProtocolOptions`. Its other extensions are for other protocols. */
export function readHttpOptions(message: wire.Cluster, check: Validation): HttpOptions | undefined {
  let options: HttpOptions | undefined;
  for (const [key, any] of Object.entries(message.typedExtensionProtocolOptions)) {
    const type = typeNameOf(any.type_url);
    if (type === HTTP_OPTIONS) {
      if (options) check.reject(EXTENSIONS, 'has HttpProtocolOptions twice');
      const codec = require('../../wire/generated/upstream-http') as { envoy: typeof envoy };
      const { HttpProtocolOptions } = codec.envoy.extensions.upstreams.http.v3;
      options = check.within(EXTENSIONS, () => check.decode(HttpProtocolOptions, any.value));
    } else if (key === HTTP_OPTIONS || TYPED_STRUCTS.includes(type)) {
      check.refuse(EXTENSIONS, wrongType(any.type_url, 'which may hide HttpProtocolOptions'));
    } else {
      check.skip(EXTENSIONS);
    }
  }
  return options;
}

/** The extension's options take the place of the cluster's own, which are deprecated. */
export function autoNameOf(message: wire.Cluster, extension?: HttpOptions): AutoName | undefined {
  const options = extension?.upstreamHttpProtocolOptions ?? message.upstreamHttpProtocolOptions;
  if (!options?.autoSni && !options?.autoSanValidation) return undefined;
  return {
    header: options.overrideAutoSniHeader.toLowerCase() || undefined,
    isSent: options.autoSni,
    isVerified: options.autoSanValidation,
  };
}

/** Whether each request keeps the version of HTTP that its caller speaks. */
export function followsCaller(
  message: wire.Cluster,
  extension: HttpOptions | undefined,
  rules: Rules,
): boolean {
  if (extension?.explicitHttpConfig ?? extension?.autoConfig) return false;
  if (extension) return !!extension.useDownstreamProtocolConfig || rules.followsCallerByDefault;
  if (message.protocolSelection === USE_DOWNSTREAM_PROTOCOL) return true;
  return rules.followsCallerByDefault && !message.httpProtocolOptions;
}

/** Only the circuit breakers of the default routing priority apply. */
export function thresholdsOf(list: readonly Thresholds[] | undefined): Thresholds | undefined {
  return list?.find(({ priority }) => priority === wire.core.RoutingPriority.DEFAULT);
}

/** Gives undefined for a cluster that leaves all of these to their defaults, as most do. */
export function validateSettings(
  message: wire.Cluster,
  extension: HttpOptions | undefined,
  ejection: OutlierDetection | undefined,
  check: Validation,
): Pick<Cluster, 'connection' | 'http' | 'hashPolicies' | 'filters'> | undefined {
  if (!extension && !ejection && !OWN_FIELDS.some(field => message[field])) return undefined;
  const overrides =
    extension && check.within(EXTENSIONS, () => validateRouteOverrides(extension, check));
  const options = protocolOptionsOf(message, extension, check);
  const connection = validateConnection(message, options, check);
  let http: ClusterHttp;
  try {
    http = validateHttp(message, options, ejection, check);
    const matcher = extension?.outlierDetection?.errorMatcher;
    if (matcher) {
      const field = `${EXTENSIONS}.outlier_detection.error_matcher`;
      http = { ...http, errors: check.within(field, () => validateErrors(matcher, check)) };
    }
  } catch (error) {
    // Other gRPC clients read none of this, and would accept the cluster.
    if (check.rules.validatesProxySettings || !(error instanceof FieldError)) throw error;
    http = { problem: error.message };
  }
  return { http, ...(connection && { connection }), ...overrides };
}

/** Reads what a cluster lays over the routes of its requests. */
function validateRouteOverrides(
  options: HttpOptions,
  check: Validation,
): Pick<Cluster, 'hashPolicies' | 'filters'> {
  const filters = validateHttpFilters(options, check);
  const onRoutes = 'is supported only on a route';
  if (options.retryPolicy) check.lacks('retry_policy', onRoutes);
  if (options.requestMirrorPolicies.length > 0) check.lacks('request_mirror_policies', onRoutes);
  const hashPolicies = validateOwnHashPolicies(options.hashPolicy, check);
  return { ...(hashPolicies && { hashPolicies }), ...(filters.length > 0 && { filters }) };
}

/** The codec that ends the list is left out, as is an optional filter that we lack. */
function validateHttpFilters({ httpFilters }: HttpOptions, check: Validation): HttpFilter[] {
  const filters = check.each('http_filters', httpFilters, message => {
    const { name, typedConfig: any, isOptional, disabled } = message;
    if (typeNameOf(any?.type_url ?? '') === CODEC_FILTER) return [];
    check.noteUnrepeatable();
    const { value: config, problem } = check.containUnsupported(() => {
      if (message.configDiscovery && !isOptional) check.refuse('config_discovery');
      return check.within('typed_config', () => parseFilter(any, 'cluster', isOptional, check));
    });
    // This is noted and not thrown, since a management server's cluster deals with its filters itself.
    if (!disabled) check.unsupported ??= problem ?? config?.unsupported;
    // One that is disabled fails only the routes that turn it on.
    if (problem) return { name, type: '', config: undefined, disabled, unsupported: problem };
    return config ? { name, ...config, disabled } : [];
  });
  return filters.flat();
}

/** Whether one of the cluster's own filters may decide which requests are let through. */
export function asksForAuthorization(options: HttpOptions | undefined): boolean {
  const required = options?.httpFilters.filter(each => !each.isOptional && !each.disabled) ?? [];
  return required.some(({ name, typedConfig }) =>
    MAY_AUTHORIZE.test(`${name} ${typedConfig?.type_url}`),
  );
}

/** Options that cannot be read, as in a TypedStruct, still spell out their filters' names. */
export function mayHideAuthorization(message: wire.Cluster): boolean {
  return Object.values(message.typedExtensionProtocolOptions).some(({ value }) =>
    MAY_AUTHORIZE.test(asBuffer(value).toString('latin1')),
  );
}

/** The extension takes the place of the cluster's own fields, which are deprecated. */
function protocolOptionsOf(
  message: wire.Cluster,
  options: HttpOptions | undefined,
  check: Validation,
): ProtocolOptions {
  const own = {
    http1: message.httpProtocolOptions,
    http2: message.http2ProtocolOptions,
    common: message.commonHttpProtocolOptions,
  };
  if (!options) {
    // A caller that speaks HTTP/2 is seen to by `followsCaller`.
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
    if (source.portValue) check.refuse(field, 'has a port, which only one connection could use');
    addresses = { [family]: source.address, ...addresses };
  }
  return addresses;
}

function validateHttp(
  message: wire.Cluster,
  options: ProtocolOptions,
  ejection: OutlierDetection | undefined,
  check: Validation,
): ClusterHttp {
  const { outlierDetection: outliers } = message;
  const limits = thresholdsOf(message.circuitBreakers?.thresholds);
  const perHost = thresholdsOf(message.circuitBreakers?.perHostThresholds);
  const budget = limits?.retryBudget ?? undefined;
  const protocol = validateProtocol(message, options, check);
  // A gateway cannot keep it. istiod asks the Listener too, so there a gateway refuses for itself.
  const lacksCase =
    protocol.http1?.headerCase === 'preserve' &&
    protocol.version !== 'http2' &&
    !check.context.isIstioProxy;
  const formatter = `${options.versionPath}http_protocol_options.header_key_format.stateful_formatter`;
  return {
    ...(lacksCase && { problem: `${formatter} is not supported; the case of names is not kept` }),
    protocol,
    maxConnections: limits?.maxConnections?.value,
    maxConnectionsPerHost: perHost?.maxConnections?.value,
    maxPendingRequests: limits?.maxPendingRequests?.value,
    maxRetries: limits?.maxRetries?.value,
    retryBudget: budget && {
      share: check.percent(`${BUDGET}.budget_percent`, budget.budgetPercent?.value ?? 20),
      minimum: budget.minRetryConcurrency?.value ?? 3,
      intervalMs: check.duration(`${BUDGET}.budget_interval`, budget.budgetInterval) ?? 0,
    },
    outlierDetection:
      ejection && outliers
        ? check.within('outlier_detection', () => validateEnvoyEjection(outliers, ejection, check))
        : ejection,
  };
}

function validateErrors(
  { orMatch, httpResponseHeadersMatch: match }: envoy.config.common.matcher.v3.MatchPredicate,
  check: Validation,
): NonNullable<ClusterHttp['errors']> {
  if (orMatch)
    return check.each('or_match.rules', orMatch.rules, rule => validateErrors(rule, check)).flat();
  if (!match) check.reject('', 'needs a rule');
  return [
    check.each('http_response_headers_match.headers', match.headers, header =>
      validateHeader(header, check),
    ),
  ];
}

function validateProtocol(
  message: wire.Cluster,
  { version, http1, http2, common, path, versionPath }: ProtocolOptions,
  check: Validation,
): HttpProtocol {
  if (check.skipped.includes(HTTP3))
    check.refuse(HTTP3, 'is not supported; use HTTP/2 or HTTP/1.1');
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
