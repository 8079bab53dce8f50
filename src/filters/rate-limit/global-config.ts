import { type ApiTransport, ConfigSource } from '../../resources/model/config-source';
import type { HeaderAddition } from '../../resources/model/http';
import { validateRateLimitRules } from '../../resources/route/rate-limit-rules';
import { validateGrpcService } from '../../resources/transports';
import type { Validation } from '../../resources/validation';
import type { Refusal } from '../../routing/stream';
import { messageOf } from '../../util/errors';
import { quote } from '../../util/text';
import { envoy } from '../../wire/generated/global-rate-limit';
import type { RuleChoice } from './descriptors';
import { validateAdditions } from './headers';
import {
  overLimit,
  type Share,
  validateHeadersVersion,
  validateHostRules,
  validateShare,
  validateStage,
  validateStatus,
} from './settings';

const { RateLimit, RateLimitPerRoute } = envoy.extensions.filters.http.ratelimit.v3;

const ENABLED: Share = { fraction: 1, key: 'ratelimit.http_filter_enabled' };
const ENFORCED: Share = { fraction: 1, key: 'ratelimit.http_filter_enforcing' };
const REQUEST_TYPES = ['', 'both', 'internal', 'external'];
const TIMEOUT_MS = 20;

export interface GlobalOverride extends Omit<RuleChoice, 'stage'> {
  /** Empty in an override that keeps the filter's. */
  readonly domain: string;
}

export interface GlobalConfig extends GlobalOverride, RuleChoice {
  readonly service: ConfigSource;
  readonly requestType: string;
  /** Zero is none. */
  readonly timeoutMs: number;
  readonly enabled: Share;
  readonly enforced: Share;
  /** The share of requests that are refused when the service fails. */
  readonly denied: Share;
  readonly errorStatus: number;
  readonly refusal: Refusal;
  readonly responseHeaders: readonly HeaderAddition[];
  readonly marksLimited: boolean;
  readonly reportsLimit: boolean;
  readonly sendsRetryAfter: boolean;
}

export function parseGlobal(bytes: Uint8Array, check: Validation): GlobalConfig {
  const message = check.decode(RateLimit, bytes);
  const { requestType, rateLimitService: service } = message;
  if (!REQUEST_TYPES.includes(requestType)) {
    check.reject('request_type', `is ${quote(requestType)}, not internal, external or both`);
  }
  if (!service) check.reject('rate_limit_service', 'is required');
  const status = validateStatus('rate_limited_status', message.rateLimitedStatus, 400, check);
  const denied = { fraction: message.failureModeDeny ? 1 : 0, key: '' };
  return {
    domain: message.domain || check.reject('domain', 'is required'),
    rules: validateRateLimitRules(message.rateLimits, check),
    stage: validateStage(message.stage, check),
    hostRules: 'unless_route',
    service: check.within('rate_limit_service', () => validateService(service, check)),
    requestType,
    timeoutMs: check.duration('timeout', message.timeout) ?? TIMEOUT_MS,
    enabled: validateShare('filter_enabled', message.filterEnabled, ENABLED, check),
    enforced: validateShare('filter_enforced', message.filterEnforced, ENFORCED, check),
    denied: validateShare(
      'failure_mode_deny_percent',
      message.failureModeDenyPercent,
      denied,
      check,
    ),
    errorStatus: validateStatus('status_on_error', message.statusOnError, 200, check) ?? 500,
    refusal: overLimit(status, message.rateLimitedAsResourceExhausted, 'request_rate_limited'),
    responseHeaders: validateAdditions(
      'response_headers_to_add',
      message.responseHeadersToAdd,
      check,
    ),
    marksLimited: !message.disableXEnvoyRatelimitedHeader,
    reportsLimit: validateHeadersVersion(message.enableXRatelimitHeaders, check),
    sendsRetryAfter: message.enableRetryAfterHeader,
  };
}

export function parseGlobalOverride(bytes: Uint8Array, check: Validation): GlobalOverride {
  const { domain, rateLimits, vhRateLimits, overrideOption } = check.decode(
    RateLimitPerRoute,
    bytes,
  );
  if (overrideOption > RateLimitPerRoute.OverrideOptions.OVERRIDE_POLICY) {
    check.refuse('override_option', 'is not supported, unless it is OVERRIDE_POLICY');
  }
  return {
    domain,
    rules: validateRateLimitRules(rateLimits, check),
    hostRules: validateHostRules(vhRateLimits, check),
  };
}

/** A ConfigSource, because that keeps tokens and keys from being printed. */
function validateService(
  { grpcService, transportApiVersion }: envoy.config.ratelimit.v3.RateLimitServiceConfig,
  check: Validation,
): ConfigSource {
  if (transportApiVersion === envoy.config.core.v3.ApiVersion.V2) {
    check.reject('transport_api_version', 'is V2; v3 is needed');
  }
  if (!grpcService) check.reject('grpc_service', 'is required');
  const server = check.within('grpc_service', () => validateGrpcService(grpcService, check));
  const transport: ApiTransport = {
    kind: 'GRPC',
    servers: [server],
    forFilter: true,
    refreshMs: 0,
    requestTimeoutMs: 0,
  };
  const { admit, features } = check.context;
  try {
    admit?.(transport, features);
  } catch (error) {
    check.reject('grpc_service', `cannot be used: ${messageOf(error)}`);
  }
  const where = 'cluster' in server ? `cluster ${quote(server.cluster)}` : quote(server.targetUri);
  return new ConfigSource(transport, `The rate limit service at ${where}`, 0, features);
}
