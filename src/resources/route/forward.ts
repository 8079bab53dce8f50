import { quote } from '../../util/text';
import type * as main from '../../wire/config';
import type * as wire from '../../wire/http-routes';
import { validateRegex, validateString } from '../matchers';
import type {
  CorsPolicy,
  HostRewrite,
  HttpForward,
  HttpRetry,
  InternalRedirect,
  Mirror,
  PathRewrite,
  Substitution,
} from '../model/http';
import { NONE, type Validation } from '../validation';
import { validateHttpHashPolicies } from './hash-policy';
import { addableName, validateMutations } from './header-edits';
import { REDIRECT_STATUSES } from './local-actions';
import {
  atMostOne,
  defined,
  fromEnum,
  headerText,
  headerToRead,
  hostText,
  pathText,
  unlessEmpty,
} from './reading';
import { validateHttpRetry } from './retry';
import { type RouteScope, trustsRewrites, validateGrpcTimeout } from './route-action';

const NOT_FOUND_STATUSES = [503, 404, 500];
/** Each holds its request until the last has been answered. */
const MAX_REDIRECTS = 100;

class Upgrades extends Map<string, boolean> {
  toJSON(): Record<string, boolean> {
    return Object.fromEntries(this);
  }
}

/** A valid setting that we lack. */
interface Lacking {
  readonly field: string;
  readonly httpOnly?: boolean;
}

/** `outer` has the fields that gRPC reads too, and `message` the rest. */
export function validateHttpForward(
  outer: main.RouteAction,
  message: wire.RouteAction,
  scope: RouteScope,
  check: Validation,
): { settings: HttpForward; lacking: Lacking | undefined } {
  const { clusterNotFoundResponseCode: notFound } = message;
  const { maxStreamDuration: limits } = outer;
  const { policy: retry, lacking } = outer.retryPolicy
    ? validateHttpRetry(outer.retryPolicy, check)
    : { policy: scope.httpRetry, lacking: scope.lacking?.retry };
  const timeoutMs = check.duration('timeout', outer.timeout);
  const settings = defined({
    // In Envoy, a route that has `max_stream_duration` has no `timeout`.
    timeoutMs: limits ? 0 : timeoutMs,
    idleTimeoutMs: check.duration('idle_timeout', message.idleTimeout),
    maxStreamMs: check.duration(
      'max_stream_duration.max_stream_duration',
      limits?.maxStreamDuration,
    ),
    grpcTimeout: validateGrpcTimeout(outer, check),
    internalRedirect: validateInternalRedirect(message, check),
    retry,
    hashPolicies: validateHttpHashPolicies(outer.hashPolicy, check),
    upgrades: validateUpgrades(message, check),
    clusterNotFoundStatus: notFound
      ? fromEnum('cluster_not_found_response_code', notFound, NOT_FOUND_STATUSES, check)
      : undefined,
    cors: validateCorsField(message, check),
  });
  return { settings, lacking: lacking ? { field: lacking } : findLacking(message, retry, scope) };
}

function findLacking(
  { priority, hedgePolicy, internalRedirectPolicy }: wire.RouteAction,
  retry: HttpRetry | undefined,
  scope: RouteScope,
): Lacking | undefined {
  // It would choose another set of the cluster's circuit breakers.
  if (priority) return { field: 'priority' };
  const hedges = hedgePolicy ? hedgePolicy.hedgeOnPerTryTimeout : scope.lacking?.hedges;
  if (hedges && retry?.retries && retry.perTryMs) {
    return { field: 'hedge_policy.hedge_on_per_try_timeout' };
  }
  if (!internalRedirectPolicy?.predicates.length) return undefined;
  return { field: 'internal_redirect_policy.predicates', httpOnly: true };
}

function validateInternalRedirect(
  { internalRedirectPolicy, internalRedirectAction, maxInternalRedirects }: wire.RouteAction,
  check: Validation,
): InternalRedirect | undefined {
  if (!internalRedirectPolicy && !internalRedirectAction) return undefined;
  const {
    maxInternalRedirects: max = maxInternalRedirects,
    redirectResponseCodes: codes = [],
    allowCrossSchemeRedirect = false,
    responseHeadersToCopy: copied = NONE,
  } = internalRedirectPolicy ?? {};
  return {
    max: Math.min(max?.value ?? 1, MAX_REDIRECTS),
    statuses: codes.length > 0 ? REDIRECT_STATUSES.filter(code => codes.includes(code)) : [302],
    allowsOtherScheme: allowCrossSchemeRedirect,
    copiedHeaders: check.each('internal_redirect_policy.response_headers_to_copy', copied, name =>
      addableName('', name, check),
    ),
  };
}

function validateUpgrades(
  { upgradeConfigs }: wire.RouteAction,
  check: Validation,
): Upgrades | undefined {
  if (upgradeConfigs.length === 0) return undefined;
  const upgrades = new Upgrades();
  check.each('upgrade_configs', upgradeConfigs, ({ upgradeType, enabled }) => {
    const name = headerText('upgrade_type', upgradeType.toLowerCase(), check);
    if (!name) check.reject('upgrade_type', 'is required');
    if (upgrades.has(name)) check.reject('upgrade_type', `repeats ${quote(name)}`);
    upgrades.set(name, enabled?.value ?? true);
  });
  return upgrades;
}

export function validatePathRewrite(
  { prefixRewrite, regexRewrite }: Pick<wire.RouteAction, 'prefixRewrite' | 'regexRewrite'>,
  check: Validation,
): PathRewrite | undefined {
  atMostOne({ prefix_rewrite: prefixRewrite, regex_rewrite: regexRewrite }, check);
  if (regexRewrite) return { kind: 'regex', ...substitution('regex_rewrite', regexRewrite, check) };
  if (!prefixRewrite) return undefined;
  return { kind: 'prefix', prefix: pathText('prefix_rewrite', prefixRewrite, check) };
}

export function validateHostRewrite(
  message: wire.RouteAction,
  automatic: boolean,
  check: Validation,
): HostRewrite | undefined {
  const { hostRewriteLiteral, hostRewriteHeader: name, hostRewritePathRegex: regex } = message;
  const host = hostText('host_rewrite_literal', hostRewriteLiteral, check);
  atMostOne(
    {
      host_rewrite_literal: host,
      auto_host_rewrite: automatic,
      host_rewrite_header: name,
      host_rewrite_path_regex: regex,
    },
    check,
  );
  if (host) return { kind: 'literal', host };
  if (name) return { kind: 'header', name: headerToRead('host_rewrite_header', name, check) };
  if (regex) return { kind: 'path', ...substitution('host_rewrite_path_regex', regex, check) };
  return automatic ? { kind: 'endpoint' } : undefined;
}

function substitution(field: string, message: wire.RegexRewrite, check: Validation): Substitution {
  if (!message.pattern?.regex) check.reject(`${field}.pattern`, 'is required');
  return {
    regex: validateRegex(`${field}.pattern`, message.pattern, check),
    substitution: pathText(`${field}.substitution`, message.substitution, check),
  };
}

export function validateMirrors(
  messages: readonly wire.MirrorPolicy[],
  check: Validation,
): readonly Mirror[] | undefined {
  return unlessEmpty(
    check.each('request_mirror_policies', messages, message => validateMirror(message, check)),
  );
}

function validateMirror(message: wire.MirrorPolicy, check: Validation): Mirror {
  const { cluster, clusterHeader, runtimeFraction, requestHeadersMutations: mutations } = message;
  atMostOne({ cluster, cluster_header: clusterHeader }, check);
  const hostRewrite = hostText('host_rewrite_literal', message.hostRewriteLiteral, check);
  return {
    ...(clusterHeader
      ? { clusterHeader: headerToRead('cluster_header', clusterHeader, check) }
      : { cluster: check.name('cluster', cluster) }),
    fraction: runtimeFraction
      ? check.fraction('runtime_fraction.default_value', runtimeFraction.defaultValue)
      : 1,
    marksHost: !message.disableShadowHostSuffixAppend && !hostRewrite,
    ...defined({
      fractionKey: runtimeFraction?.runtimeKey || undefined,
      hostRewrite,
      untrustedRewrite: hostRewrite && !trustsRewrites(check) ? true : undefined,
      requestHeaders: unlessEmpty(validateMutations('request_headers_mutations', mutations, check)),
    }),
  };
}

/** The `cors` field of a route or a virtual host, which came before the filter's overrides. */
export function validateCorsField(
  { cors }: Pick<wire.RouteAction, 'cors'>,
  check: Validation,
): CorsPolicy | undefined {
  return cors ? check.within('cors', () => validateCorsPolicy(cors, check)) : undefined;
}

export function validateCorsPolicy(message: wire.CorsPolicy, check: Validation): CorsPolicy {
  const { filterEnabled, allowOriginStringMatch: origins } = message;
  const text = (field: string, value: string) => headerText(field, value, check) || undefined;
  if (message.shadowEnabled) check.skip('shadow_enabled');
  return {
    fraction: filterEnabled
      ? check.fraction('filter_enabled.default_value', filterEnabled.defaultValue)
      : 1,
    ...defined({
      fractionKey: filterEnabled?.runtimeKey || undefined,
      origins: unlessEmpty(
        check.each('allow_origin_string_match', origins, origin => validateString(origin, check)),
      ),
      methods: text('allow_methods', message.allowMethods),
      headers: text('allow_headers', message.allowHeaders),
      exposedHeaders: text('expose_headers', message.exposeHeaders),
      maxAge: text('max_age', message.maxAge),
      credentials: message.allowCredentials?.value,
      privateNetwork: message.allowPrivateNetworkAccess?.value,
      forwardsOtherPreflights: message.forwardNotMatchingPreflights?.value,
    }),
  };
}
