// The configuration of external authorization, for requests and for connections.
import { validateRegex, validateString } from '../../resources/matchers';
import type { ConfigSource } from '../../resources/model/config-source';
import type { HeaderAddition } from '../../resources/model/http';
import type { Regex, StringMatcher } from '../../resources/model/matchers';
import { validateAdditions } from '../../resources/route/header-edits';
import { atMostOne, pathText } from '../../resources/route/reading';
import { validateBackoff } from '../../resources/route/retry';
import { validateFilterService } from '../../resources/transports';
import { NONE, type Validation } from '../../resources/validation';
import { quote } from '../../util/text';
import { envoy } from '../../wire/generated/ext-authz';
import { type MetadataMatcher, validateMetadataMatcher } from '../metadata';
import { type Share, validateShare, validateStatus } from '../rate-limit/settings';

import core = envoy.config.core.v3;
import http = envoy.extensions.filters.http.ext_authz.v3;
import network = envoy.extensions.filters.network.ext_authz.v3;

type Message<M> = M | null | undefined;

const SERVICE = 'the authorization service';
const TIMEOUT_MS = 200;
const ALWAYS: Share = { fraction: 1, fractionKey: '' };
const HTTP_RETRY_ON = '5xx,gateway-error,connect-failure,reset';
const OVERWRITE = core.HeaderValueOption.HeaderAppendAction.OVERWRITE_IF_EXISTS_OR_ADD;

/** A header's name is in the list if any of them matches it. */
export type Names = readonly StringMatcher[];

export interface Retry {
  readonly retries: number;
  /** The words of `retry_on`. */
  readonly conditions: readonly string[];
  readonly baseBackoffMs: number;
  readonly maxBackoffMs: number;
}

interface ServiceBase {
  /** It names the service in the middle of a sentence. */
  readonly description: string;
  /** It covers all attempts. Zero is none. */
  readonly timeoutMs: number;
  readonly retry: Retry | undefined;
}

export interface GrpcService extends ServiceBase {
  readonly kind: 'grpc';
  readonly source: ConfigSource;
}

export interface HttpService extends ServiceBase {
  readonly kind: 'http';
  readonly cluster: string;
  readonly pathPrefix: string;
  readonly pathOverride: string;
  readonly allowedHeaders: Names | undefined;
  readonly headersToAdd: readonly HeaderAddition[];
  readonly upstreamHeaders: Names;
  readonly upstreamHeadersToAppend: Names;
  /** A denial passes on all of its headers if it is unset. */
  readonly clientHeaders: Names | undefined;
  readonly clientHeadersOnSuccess: Names;
  readonly metadataHeaders: Names;
}

export interface BodySettings {
  readonly maxBytes: number;
  readonly allowsPartial: boolean;
  readonly packsAsBytes: boolean;
}

export interface MutationRules {
  readonly allowsRouting: boolean;
  readonly allowsEnvoy: boolean;
  readonly disallowsSystem: boolean;
  readonly disallowsAll: boolean;
  readonly allowed: Regex | undefined;
  readonly disallowed: Regex | undefined;
  readonly disallowedIsError: boolean;
}

/** What the HTTP filter and the network filter have in common. */
export interface CheckConfig {
  readonly service: GrpcService | HttpService;
  readonly enabledByMetadata: MetadataMatcher | undefined;
  readonly failureModeAllow: boolean;
  readonly shadowMode: boolean;
  readonly sendsCertificate: boolean;
  readonly sendsTlsSession: boolean;
  readonly labelsKey: string;
  readonly metadataNamespaces: readonly string[];
}

export interface HttpConfig extends CheckConfig {
  readonly enabled: Share;
  readonly denyAtDisable: { readonly value: boolean; readonly runtimeKey: string };
  readonly marksFailure: boolean;
  readonly errorStatus: number;
  readonly body: BodySettings | undefined;
  readonly allowedHeaders: Names | undefined;
  readonly disallowedHeaders: Names;
  readonly sendsRawHeaders: boolean;
  readonly contextExtensions: Readonly<Record<string, string>>;
  readonly routeMetadataNamespaces: readonly string[];
  readonly ingestsMetadata: boolean;
  readonly validatesMutations: boolean;
  readonly mutationRules: MutationRules | undefined;
  /** Zero is no limit. */
  readonly maxDeniedBodyBytes: number;
  readonly clearsRouteCache: boolean;
  /** If there are any, an edit of other headers leaves the route as it is. */
  readonly routingHeaders: readonly string[];
}

export interface RouteConfig {
  readonly disabled: boolean;
  readonly service?: CheckConfig['service'] | undefined;
  readonly body?: BodySettings | undefined;
  readonly skipsBody?: boolean;
  /** A Map, which no dump shows, since a value may be a key. */
  readonly extensions?: ReadonlyMap<string, string>;
}

export function parseHttpFilter(bytes: Uint8Array, check: Validation): HttpConfig {
  const message = check.decode(http.ExtAuthz, bytes);
  const service =
    validateService(message, check) ?? check.reject('', 'needs `grpc_service` or `http_service`');
  if (message.allowedHeaders && service.kind === 'http' && service.allowedHeaders) {
    check.reject('allowed_headers', 'cannot be set together with that of `authorization_request`');
  }
  const { denyAtDisable: deny, decoderHeaderMutationRules: rules } = message;
  if (deny && !deny.defaultValue) check.reject('deny_at_disable.default_value', 'is required');
  return {
    ...validateCommon(message, service, check),
    enabled: validateShare('filter_enabled', message.filterEnabled, ALWAYS, check),
    denyAtDisable: {
      value: deny?.defaultValue?.value ?? false,
      runtimeKey: deny?.runtimeKey ?? '',
    },
    marksFailure: message.failureModeAllowHeaderAdd,
    errorStatus: validateStatus('status_on_error', message.statusOnError, 200, check) ?? 403,
    body: validateBody(message.withRequestBody, check),
    allowedHeaders: validateNames('allowed_headers', message.allowedHeaders, check),
    disallowedHeaders:
      validateNames('disallowed_headers', message.disallowedHeaders, check) ?? NONE,
    sendsRawHeaders: message.encodeRawHeaders,
    contextExtensions: {},
    routeMetadataNamespaces: message.routeMetadataContextNamespaces,
    ingestsMetadata: message.enableDynamicMetadataIngestion?.value ?? true,
    validatesMutations: message.validateMutations,
    mutationRules: rules
      ? check.within('decoder_header_mutation_rules', () => validateRules(rules, check))
      : undefined,
    maxDeniedBodyBytes: message.maxDeniedResponseBodyBytes,
    clearsRouteCache: message.clearRouteCache,
    routingHeaders: message.clearRouteCacheHeaders.map(name => name.toLowerCase()),
  };
}

export function parseRoute(bytes: Uint8Array, check: Validation): RouteConfig {
  const { disabled, checkSettings: settings } = check.decode(http.ExtAuthzPerRoute, bytes);
  if (!settings) {
    return { disabled: disabled ?? check.reject('', 'needs `disabled` or `check_settings`') };
  }
  return check.within('check_settings', () => {
    const { disableRequestBodyBuffering: skipsBody, withRequestBody } = settings;
    atMostOne(
      { disable_request_body_buffering: skipsBody, with_request_body: withRequestBody },
      check,
    );
    return {
      disabled: false,
      service: validateService(settings, check),
      body: validateBody(withRequestBody, check),
      skipsBody,
      extensions: new Map(Object.entries(settings.contextExtensions)),
    };
  });
}

/** The filter's settings under a route's, which are listed most specific first. */
export function withRoutes(base: HttpConfig, routes: readonly RouteConfig[]): HttpConfig {
  const [first] = routes;
  if (!first) return base;
  const extensions = routes.toReversed().flatMap(route => [...(route.extensions ?? NONE)]);
  return {
    ...base,
    service: routes.find(route => route.service)?.service ?? base.service,
    body: first.skipsBody ? undefined : (first.body ?? base.body),
    contextExtensions: Object.fromEntries(extensions),
  };
}

export function parseNetworkFilter(bytes: Uint8Array, check: Validation): CheckConfig {
  const message = check.decode(network.ExtAuthz, bytes);
  if (!message.statPrefix) check.reject('stat_prefix', 'is required');
  const service = validateService(message, check) ?? check.reject('grpc_service', 'is required');
  return validateCommon(message, service, check);
}

function validateCommon(
  message: http.ExtAuthz | network.ExtAuthz,
  service: CheckConfig['service'],
  check: Validation,
): CheckConfig {
  if (message.transportApiVersion === core.ApiVersion.V2) {
    check.reject('transport_api_version', 'is V2; v3 is needed');
  }
  const { filterEnabledMetadata: matcher } = message;
  return {
    service,
    enabledByMetadata: matcher
      ? check.within('filter_enabled_metadata', () => validateMetadataMatcher(matcher, check))
      : undefined,
    failureModeAllow: message.failureModeAllow,
    shadowMode: message.shadowMode,
    sendsCertificate: message.includePeerCertificate,
    sendsTlsSession: message.includeTlsSession,
    labelsKey: message.bootstrapMetadataLabelsKey,
    metadataNamespaces: message.metadataContextNamespaces,
  };
}

function validateService(
  { grpcService, httpService }: Partial<Pick<http.ExtAuthz, 'grpcService' | 'httpService'>>,
  check: Validation,
): CheckConfig['service'] | undefined {
  if (httpService) return check.within('http_service', () => validateHttp(httpService, check));
  if (!grpcService) return undefined;
  const { timeout, retryPolicy } = grpcService;
  const target = { ...grpcService, timeout: null, retryPolicy: null };
  const source = validateFilterService(target, SERVICE, check);
  return {
    kind: 'grpc',
    source,
    description: source.description,
    timeoutMs: check.duration('grpc_service.timeout', timeout) ?? TIMEOUT_MS,
    retry: check.within('grpc_service', () => validateRetry(retryPolicy, '', check)),
  };
}

function validateHttp(message: http.HttpService, check: Validation): HttpService {
  const { serverUri, pathPrefix, pathOverride } = message;
  const { authorizationRequest: request, authorizationResponse: response } = message;
  if (!serverUri) check.reject('server_uri', 'is required');
  const cluster = check.name('server_uri.cluster', serverUri.cluster);
  atMostOne({ path_prefix: pathPrefix, path_override: pathOverride }, check);
  const path = (field: string, text: string): string =>
    text && !text.startsWith('/')
      ? check.reject(field, 'must begin with `/`')
      : pathText(field, text, check);
  const list = (field: string, names: Parameters<typeof validateNames>[1]): Names | undefined =>
    validateNames(`authorization_response.${field}`, names, check);
  const additions = (request?.headersToAdd ?? NONE).map(header => ({
    header,
    append: null,
    appendAction: OVERWRITE,
    keepEmptyValue: false,
  }));
  return {
    kind: 'http',
    cluster,
    description: `${SERVICE} at cluster ${quote(cluster)}`,
    timeoutMs: check.duration('server_uri.timeout', serverUri.timeout) ?? TIMEOUT_MS,
    retry: validateRetry(message.retryPolicy, HTTP_RETRY_ON, check),
    pathPrefix: path('path_prefix', pathPrefix),
    pathOverride: path('path_override', pathOverride),
    allowedHeaders: validateNames(
      'authorization_request.allowed_headers',
      request?.allowedHeaders,
      check,
    ),
    headersToAdd: validateAdditions('authorization_request.headers_to_add', additions, check),
    upstreamHeaders: list('allowed_upstream_headers', response?.allowedUpstreamHeaders) ?? NONE,
    upstreamHeadersToAppend:
      list('allowed_upstream_headers_to_append', response?.allowedUpstreamHeadersToAppend) ?? NONE,
    clientHeaders: list('allowed_client_headers', response?.allowedClientHeaders),
    clientHeadersOnSuccess:
      list('allowed_client_headers_on_success', response?.allowedClientHeadersOnSuccess) ?? NONE,
    metadataHeaders:
      list('dynamic_metadata_from_headers', response?.dynamicMetadataFromHeaders) ?? NONE,
  };
}

function validateRetry(
  message: Message<core.RetryPolicy>,
  unset: string,
  check: Validation,
): Retry | undefined {
  if (!message) return undefined;
  return {
    retries: message.numRetries?.value ?? 1,
    conditions: (message.retryOn || unset).split(',').map(word => word.trim()),
    ...check.within('retry_policy.retry_back_off', () => validateBackoff(message, check, 1000)),
  };
}

function validateNames(
  field: string,
  message: Message<envoy.type.matcher.v3.ListStringMatcher>,
  check: Validation,
): Names | undefined {
  if (!message) return undefined;
  if (message.patterns.length === 0) check.reject(`${field}.patterns`, 'needs at least one entry');
  return check.each(`${field}.patterns`, message.patterns, each => validateString(each, check));
}

function validateBody(
  message: Message<http.BufferSettings>,
  check: Validation,
): BodySettings | undefined {
  if (!message) return undefined;
  return {
    maxBytes:
      message.maxRequestBytes ||
      check.reject('with_request_body.max_request_bytes', 'must be above zero'),
    allowsPartial: message.allowPartialMessage,
    packsAsBytes: message.packAsBytes,
  };
}

function validateRules(
  message: envoy.config.common.mutation_rules.v3.HeaderMutationRules,
  check: Validation,
): MutationRules {
  const { allowExpression: allow, disallowExpression: disallow } = message;
  return {
    allowsRouting: message.allowAllRouting?.value ?? false,
    allowsEnvoy: message.allowEnvoy?.value ?? false,
    disallowsSystem: message.disallowSystem?.value ?? false,
    disallowsAll: message.disallowAll?.value ?? false,
    allowed: allow ? validateRegex('allow_expression', allow, check) : undefined,
    disallowed: disallow ? validateRegex('disallow_expression', disallow, check) : undefined,
    disallowedIsError: message.disallowIsError?.value ?? false,
  };
}
