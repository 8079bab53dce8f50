// The settings of a cluster that only HTTP requests use.
import * as wire from '../wire/config';
import { envoy } from '../wire/generated/upstream-http';
import { typeNameOf } from '../wire/scalars';
import type {
  ClusterHttp,
  HttpEjection,
  HttpProtocol,
  OutlierDetection,
  StreakRule,
} from './model/clusters';
import { FieldError, type Validation } from './validation';

type Options = envoy.extensions.upstreams.http.v3.HttpProtocolOptions;
type Thresholds = NonNullable<wire.Cluster['circuitBreakers']>['thresholds'][number];
type Count = { readonly value: number } | null | undefined;

/** What gRPC calls use too, and so has been read already. */
interface Shared {
  readonly limits: Thresholds | undefined;
  readonly ejection: OutlierDetection | undefined;
}

export const HTTP_OPTIONS = 'envoy.extensions.upstreams.http.v3.HttpProtocolOptions';
const EXTENSIONS = 'typed_extension_protocol_options';
const HTTP3 = 'explicit_http_config.http3_protocol_options';

export function decodeHttpOptions(bytes: Uint8Array, check: Validation, unused?: RegExp): Options {
  return check.decode(envoy.extensions.upstreams.http.v3.HttpProtocolOptions, bytes, unused);
}

export function validateClusterHttp(
  message: wire.Cluster,
  { limits, ejection }: Shared,
  check: Validation,
): ClusterHttp {
  const { outlierDetection: outliers } = message;
  try {
    return {
      protocol: validateProtocol(message, check),
      maxConnections: limits?.maxConnections?.value,
      maxPendingRequests: limits?.maxPendingRequests?.value,
      maxRetries: limits?.maxRetries?.value,
      retryBudget: limits?.retryBudget ? validateBudget(limits.retryBudget, check) : undefined,
      outlierDetection:
        ejection && outliers ? { ...ejection, http: validateStreaks(outliers, check) } : undefined,
    };
  } catch (error) {
    // Other gRPC clients read none of this, and would accept the cluster.
    if (check.context.profile === 'envoy' || !(error instanceof FieldError)) throw error;
    return { problem: error.message };
  }
}

/** The extension takes the place of the cluster's own fields, which are deprecated. */
function validateProtocol(message: wire.Cluster, check: Validation): HttpProtocol {
  let protocol: HttpProtocol | undefined;
  for (const any of Object.values(message.typedExtensionProtocolOptions)) {
    if (protocol || typeNameOf(any.type_url) !== HTTP_OPTIONS) check.skip(EXTENSIONS);
    else protocol = check.within(EXTENSIONS, () => validateExtension(any.value, check));
  }
  const { http2ProtocolOptions: http2, commonHttpProtocolOptions: common } = message;
  if (protocol && http2) check.skip('http2_protocol_options');
  if (protocol && common) check.skip('common_http_protocol_options');
  const followsDownstream =
    message.protocolSelection ===
    wire.cluster.Cluster.ClusterProtocolSelection.USE_DOWNSTREAM_PROTOCOL;
  protocol ??= protocolOf(http2 && !followsDownstream ? 'http2' : 'http1', http2, common, check);
  const perConnection =
    protocol.maxRequestsPerConnection ?? message.maxRequestsPerConnection?.value;
  return { ...protocol, maxRequestsPerConnection: perConnection || undefined };
}

function validateExtension(bytes: Uint8Array, check: Validation): HttpProtocol {
  const options = decodeHttpOptions(bytes, check);
  const { explicitHttpConfig: explicit, autoConfig: auto } = options;
  if (explicit && check.skipped.includes(`${EXTENSIONS}.${HTTP3}`)) {
    check.reject(HTTP3, 'is not supported; use HTTP/2 or HTTP/1.1');
  }
  const http2 = (explicit ?? auto)?.http2ProtocolOptions;
  const version = auto ? 'auto' : http2 ? 'http2' : 'http1';
  return protocolOf(version, http2, options.commonHttpProtocolOptions, check);
}

function protocolOf(
  version: HttpProtocol['version'],
  http2: wire.Cluster['http2ProtocolOptions'],
  common: wire.Cluster['commonHttpProtocolOptions'],
  check: Validation,
): HttpProtocol {
  const field = 'common_http_protocol_options';
  if (common?.maxStreamDuration) check.skip(`${field}.max_stream_duration`);
  if (common?.headersWithUnderscoresAction) check.skip(`${field}.headers_with_underscores_action`);
  const maxConcurrentStreams = http2?.maxConcurrentStreams?.value;
  if (maxConcurrentStreams === 0) {
    check.reject('http2_protocol_options.max_concurrent_streams', 'is 0, but must be at least 1');
  }
  return {
    version,
    idleTimeoutMs: check.duration(`${field}.idle_timeout`, common?.idleTimeout),
    maxRequestsPerConnection: common?.maxRequestsPerConnection?.value,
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
