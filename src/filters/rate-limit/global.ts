// The global rate limit, which asks a Rate Limit Service about each request.
import type { ConfigSource } from '../../resources/model/config-source';
import type { HeaderAddition } from '../../resources/model/http';
import { validateRateLimitRules } from '../../resources/route/rate-limit-rules';
import { validateFilterService } from '../../resources/transports';
import type { Validation } from '../../resources/validation';
import { append } from '../../routing/header-edits';
import { isInternal } from '../../routing/request';
import { fitsMetadata, type Refusal, type Stream } from '../../routing/stream';
import { XdsError } from '../../util/errors';
import { printable, quote, truncate } from '../../util/text';
import { envoy } from '../../wire/generated/global-rate-limit';
import { envoy as requests } from '../../wire/generated/rate-limit-requests';
import type { FilterType, Verdict } from '../filter';
import { type Answer, readAnswer, reportOf, secondsToWait } from './answer';
import { answersItself, describe, type Descriptor, type RuleChoice } from './descriptors';
import {
  addRetryAfter,
  draw,
  type Header,
  overLimit,
  type Share,
  validateAdditions,
  validateHeadersVersion,
  validateHostRules,
  validateShare,
  validateStage,
  validateStatus,
  withAdditions,
} from './settings';

const type = 'envoy.extensions.filters.http.ratelimit.v3.RateLimit';
const method = '/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit';
const MAX_MESSAGE_LENGTH = 500;
const WARN_EVERY_MS = 60_000;

export const globalRateLimit: FilterType<GlobalOverride> = {
  type,
  sides: ['outbound', 'inbound'],
  responseFlag: 'RL',
  parse: parseGlobal,
  override: { type: `${type}PerRoute`, parse: parseGlobalOverride },
  create({ domain, rules, hostRules }, { inChain }) {
    const base = inChain as GlobalConfig;
    const config = {
      ...base,
      domain: domain || base.domain,
      rules: rules.length > 0 ? rules : base.rules,
      hostRules,
    };
    return { onRequest: stream => check(config, stream) };
  },
};

function check(config: GlobalConfig, stream: Stream): Verdict {
  const { request, route, env } = stream;
  // As in Envoy, a redirect or a direct response is not counted.
  if (answersItself(route) || !draw(config.enabled, env)) return undefined;
  if (config.requestType === (isInternal(request) ? 'external' : 'internal')) return undefined;
  const descriptors = describe(config, stream);
  if (!Array.isArray(descriptors)) return descriptors;
  if (descriptors.length === 0) return undefined;
  return ask(config, descriptors, stream).then(bytes => {
    if (!bytes) return { httpStatus: config.errorStatus, message: 'The request has ended' };
    const answer = bytes instanceof Error ? bytes : readAnswer(bytes);
    return answer instanceof Error
      ? fail(config, answer, stream)
      : obey(config, answer, descriptors, stream);
  });
}

/** Resolves with nothing if the request ends first. */
function ask(
  { domain, service, timeoutMs }: GlobalConfig,
  descriptors: readonly Descriptor[],
  stream: Stream,
): Promise<Uint8Array | Error | undefined> {
  const message = requests.service.ratelimit.v3.RateLimitRequest.encode({
    domain,
    descriptors: descriptors.map(({ entries, rule: { limit, hitsAddend } }) => ({
      entries: [...entries],
      limit: limit ?? null,
      hitsAddend: hitsAddend === undefined ? null : { value: hitsAddend },
    })),
  }).finish();
  return new Promise(resolve => {
    const cancel = stream.services.grpc(service, { method, message, timeoutMs }, resolve);
    stream.onEnd(() => {
      cancel();
      resolve(undefined);
    });
  });
}

function fail(config: GlobalConfig, error: Error, { env, request }: Stream): Refusal | undefined {
  const { description } = config.service;
  // Callers can cause an overflow, so it must not lift their limit.
  const isOverflow = error instanceof XdsError && error.code === 'CIRCUIT_OPEN';
  const isDenied = draw(config.denied, env);
  const isRefused = isDenied || (isOverflow && draw(config.enforced, env));
  const problem = printable(`${description} failed: ${error.message}`);
  const period = Math.floor(env.clock.now() / WARN_EVERY_MS);
  const effect = isRefused ? 'Requests are refused' : 'Requests go unlimited';
  env.log.warn(`${problem}. ${effect}`, `${description} ${effect} ${period}`);
  if (!isRefused) return undefined;
  // A caller from outside learns nothing of the inside.
  const message = request.peer ? 'rate_limiter_error' : problem;
  return { httpStatus: isDenied ? config.errorStatus : 503, message, body: '' };
}

function obey(
  config: GlobalConfig,
  answer: Answer,
  descriptors: readonly Descriptor[],
  stream: Stream,
): Refusal | undefined {
  const { env, request } = stream;
  const { overLimit, body } = answer;
  if (answer.trimmed) {
    env.log.warn(`${config.service.description} sent headers that are unsafe or too large to add`);
  }
  const reported = answer.statuses.filter(
    (_, index) => descriptors[index]?.rule.reportsLimit ?? config.reportsLimit,
  );
  const headers: Header[] = [...answer.responseHeaders, ...reportOf(reported)];
  if (overLimit && config.marksLimited) headers.push(['x-envoy-ratelimited', 'true']);
  if (overLimit && draw(config.enforced, env)) {
    const { refusal } = config;
    const all = withAdditions(headers, config.responseHeaders, stream);
    const seconds = config.sendsRetryAfter ? secondsToWait(answer) : undefined;
    if (seconds !== undefined) addRetryAfter(all, refusal, seconds);
    const message = printable(truncate(body, MAX_MESSAGE_LENGTH)) || refusal.message;
    return { ...refusal, message, body, headers: all };
  }
  for (const [name, value] of answer.requestHeaders) {
    if (!request.isCall || fitsMetadata(name, value)) append(request.headers, name, value);
  }
  for (const [name, value] of headers) stream.addResponseHeader(name, value);
  return undefined;
}

const { RateLimit, RateLimitPerRoute } = envoy.extensions.filters.http.ratelimit.v3;

const ENABLED: Share = { fraction: 1, fractionKey: 'ratelimit.http_filter_enabled' };
const ENFORCED: Share = { fraction: 1, fractionKey: 'ratelimit.http_filter_enforcing' };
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

function parseGlobal(bytes: Uint8Array, check: Validation): GlobalConfig {
  const message = check.decode(RateLimit, bytes);
  const { requestType, rateLimitService: service } = message;
  if (!REQUEST_TYPES.includes(requestType)) {
    check.reject('request_type', `is ${quote(requestType)}, not internal, external or both`);
  }
  if (!service) check.reject('rate_limit_service', 'is required');
  const status = validateStatus('rate_limited_status', message.rateLimitedStatus, 400, check);
  const denied = { fraction: message.failureModeDeny ? 1 : 0, fractionKey: '' };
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

function parseGlobalOverride(bytes: Uint8Array, check: Validation): GlobalOverride {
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

function validateService(
  { grpcService, transportApiVersion }: envoy.config.ratelimit.v3.RateLimitServiceConfig,
  check: Validation,
): ConfigSource {
  if (transportApiVersion === envoy.config.core.v3.ApiVersion.V2) {
    check.reject('transport_api_version', 'is V2; v3 is needed');
  }
  if (!grpcService) check.reject('grpc_service', 'is required');
  return validateFilterService(grpcService, 'The rate limit service', check);
}
