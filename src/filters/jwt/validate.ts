// Reads the configuration of Envoy's jwt_authn filter.
import { resolve } from 'node:path';
import { validateBackoff } from '../../resources/backoff';
import { validateString } from '../../resources/matchers';
import type { RouteMatch } from '../../resources/model/routes';
import { validateMatch } from '../../resources/route/route-configuration';
import type { Validation } from '../../resources/validation';
import { CONNECTION_HEADERS } from '../../routing/http-headers';
import { messageOf } from '../../util/errors';
import { quote } from '../../util/text';
import { readRegularFile } from '../../util/text-file';
import { envoy } from '../../wire/generated/jwt';
import { KeySet, MAX_KEY_SET_BYTES } from './key-set';
import { inCheckingOrder, type Location } from './locations';
import type { Provider } from './provider';
import { HTTP_URI, MAX_WAIT_MS, type RemoteSource } from './remote-keys';
import { bareAudience } from './token';

import wire = envoy.extensions.filters.http.jwt_authn.v3;

/** What `allow_missing` and `allow_missing_or_failed` let through. */
export type Allowance = 'missing' | 'failed';

export type Requirement =
  /** Unless `audiences` is empty, it replaces the provider's. */
  | { readonly kind: 'provider'; readonly name: string; readonly audiences: readonly string[] }
  | { readonly kind: 'any'; readonly of: readonly Requirement[]; readonly allows?: Allowance }
  /** With an empty list it requires nothing. */
  | { readonly kind: 'all'; readonly of: readonly Requirement[] }
  /** It verifies whatever tokens any provider would find. */
  | { readonly kind: 'optional'; readonly allows: Allowance };

/** A requirement, or else the setting in it that we lack. */
export type Demand = Requirement | { readonly kind: 'unsupported'; readonly problem: string };

export interface Rule {
  readonly match: RouteMatch;
  readonly demand: Demand;
}

export interface JwtConfig {
  readonly providers: readonly Provider[];
  readonly rules: readonly Rule[];
  /** For a request that matches no rule. */
  readonly otherwise: Demand;
  readonly named: Readonly<Record<string, Demand>>;
  readonly bypassesPreflight: boolean;
  readonly stripsFailures: boolean;
}

/** With no name, it turns the checks off for its routes. */
export interface JwtOverride {
  readonly requirementName: string | undefined;
}

export const NOTHING: Requirement = { kind: 'all', of: [] };

/** An unsupported condition fails its rule alone. */
const RULE_PARTS = /^rules\[\d+\]\.match(?:\.(?:headers|query_parameters)\[\d+\])?/;
const HEADER_NAME = /^[\w!#$%&'*+.^`|~-]+$/;
/** These frame or address a request, so a claim must not replace them. */
const RESERVED_HEADERS = new Set<string>([...CONNECTION_HEADERS, 'host', 'content-length']);
const DEFAULT_CLOCK_SKEW_SECONDS = 60;
const DEFAULT_CACHE_MS = 10 * 60_000;
const DEFAULT_RETRY_MS = 1000;

export function validateJwtConfig(bytes: Uint8Array, check: Validation): JwtConfig {
  const message = check.decode(wire.JwtAuthentication, bytes, { parts: RULE_PARTS });
  const locations = new Map<string, Location>();
  const providers = Object.entries(message.providers).map(([name, provider]) =>
    check.within(`providers[${quote(name)}]`, () =>
      validateProvider(name, provider, locations, check),
    ),
  );
  const names = new Set(providers.map(({ name }) => name));
  const demandAt = (field: string, requirement: wire.JwtRequirement): Demand =>
    contained(
      () => check.within(field, () => validateRequirement(requirement, names, check)),
      check,
    );
  const named = Object.fromEntries(
    Object.entries(message.requirementMap).map(([name, requirement]) => [
      name,
      demandAt(`requirement_map[${quote(name)}]`, requirement),
    ]),
  );
  const rules = check.each('rules', message.rules, ({ match, requires, requirementName: name }) => {
    if (name != null && !Object.hasOwn(named, name)) {
      check.reject('requirement_name', `is ${quote(name)}, which is not in requirement_map`);
    }
    const demand = requires ? demandAt('requires', requires) : name != null ? named[name] : NOTHING;
    return validateRule(match ?? check.reject('match', 'is required'), demand ?? NOTHING, check);
  });
  return {
    providers,
    rules,
    // No filter here sets filter state, but one that we have skipped might have.
    otherwise: message.filterStateRules
      ? contained(() => check.refuse('filter_state_rules'), check)
      : NOTHING,
    named,
    bypassesPreflight: message.bypassCorsPreflight,
    stripsFailures: message.stripFailureResponse,
  };
}

export function validateJwtOverride(bytes: Uint8Array, check: Validation): JwtOverride {
  const { disabled, requirementName } = check.decode(wire.PerRouteConfig, bytes);
  if (!disabled && !requirementName)
    check.reject('', 'needs `disabled: true` or `requirement_name`');
  return { requirementName: requirementName ?? undefined };
}

function contained(read: () => Requirement, check: Validation): Demand {
  const { value, problem = '' } = check.contain(read);
  if (value) return value;
  check.noteFailure(problem);
  return { kind: 'unsupported', problem };
}

function validateRule(
  message: envoy.config.route.v3.RouteMatch,
  demand: Demand,
  check: Validation,
): Rule {
  // Envoy ignores these two in a rule, so the requests that they would leave out need a token too.
  if (message.grpc) check.skip('match.grpc');
  if (message.runtimeFraction) check.skip('match.runtime_fraction');
  const { match, problem } = check.within('match', () =>
    validateMatch({ ...message, grpc: null, runtimeFraction: null }, check),
  );
  if (problem) check.noteFailure(problem);
  return { match, demand: problem ? { kind: 'unsupported', problem } : demand };
}

function validateRequirement(
  message: wire.JwtRequirement,
  providers: ReadonlySet<string>,
  check: Validation,
): Requirement {
  const { providerAndAudiences, requiresAny, requiresAll } = message;
  const name = message.providerName ?? providerAndAudiences?.providerName;
  if (name !== undefined) {
    const field = `${providerAndAudiences ? 'provider_and_audiences.' : ''}provider_name`;
    if (!providers.has(name)) check.reject(field, `is ${quote(name)}, which is not in providers`);
    const audiences = providerAndAudiences?.audiences.map(bareAudience) ?? [];
    return { kind: 'provider', name, audiences };
  }
  if (message.allowMissing) return { kind: 'optional', allows: 'missing' };
  if (message.allowMissingOrFailed) return { kind: 'optional', allows: 'failed' };
  if (message.extractOnlyWithoutValidation) {
    const problem = 'is not supported, because a caller could forge every claim';
    check.refuse('extract_only_without_validation', problem);
  }
  const list = requiresAny ?? requiresAll;
  if (!list) return NOTHING;
  const field = `${requiresAny ? 'requires_any' : 'requires_all'}.requirements`;
  if (list.requirements.length < 2) check.reject(field, 'needs at least two entries');
  const of = check.each(field, list.requirements, each =>
    validateRequirement(each, providers, check),
  );
  return requiresAny ? anyOf(of) : { kind: 'all', of };
}

/** Among alternatives, an allowance looks for no tokens of its own. It excuses the others. */
function anyOf(alternatives: readonly Requirement[]): Requirement {
  const of = alternatives.filter(each => each.kind !== 'optional');
  if (of.length === alternatives.length) return { kind: 'any', of };
  const allowsFailed = alternatives.some(one => one.kind === 'optional' && one.allows === 'failed');
  const allows = allowsFailed ? 'failed' : 'missing';
  return of.length > 0 ? { kind: 'any', of, allows } : { kind: 'optional', allows };
}

function validateProvider(
  name: string,
  message: wire.JwtProvider,
  locations: Map<string, Location>,
  check: Validation,
): Provider {
  const { subjects, remoteJwks, localJwks, forwardPayloadHeader } = message;
  const maxLifetimeMs = check.duration('max_lifetime', message.maxLifetime);
  return {
    name,
    issuer: message.issuer,
    audiences: message.audiences.map(bareAudience),
    subjects: subjects
      ? check.within('subjects', () => validateString(subjects, check))
      : undefined,
    requiresExpiration: message.requireExpiration || maxLifetimeMs !== undefined,
    maxLifetimeSeconds: (maxLifetimeMs ?? Infinity) / 1000,
    clockSkewSeconds: message.clockSkewSeconds || DEFAULT_CLOCK_SKEW_SECONDS,
    keys: remoteJwks
      ? check.within('remote_jwks', () => validateRemoteSource(remoteJwks, check))
      : validateLocalKeys(
          localJwks ?? check.reject('', 'needs `local_jwks` or `remote_jwks`'),
          check,
        ),
    locations: validateLocations(message, locations, check),
    forward: message.forward,
    payloadHeader:
      forwardPayloadHeader &&
      validateWrittenHeader('forward_payload_header', forwardPayloadHeader, check),
    padsPayloadHeader: message.padForwardPayloadHeader,
    claimHeaders: check.each('claim_to_headers', message.claimToHeaders, each => ({
      name: validateWrittenHeader('header_name', each.headerName, check),
      path: validateClaimPath(each, check),
    })),
    payloadInMetadata: message.payloadInMetadata,
    headerInMetadata: message.headerInMetadata,
    failureInMetadata: message.failedStatusInMetadata,
    spaceDelimitedClaims: message.normalizePayloadInMetadata?.spaceDelimitedClaims ?? [],
    clearsRouteCache: message.clearRouteCache,
  };
}

/** `known` has the locations of the providers so far. */
function validateLocations(
  { fromHeaders, fromParams, fromCookies }: wire.JwtProvider,
  known: Map<string, Location>,
  check: Validation,
): Location[] {
  const at = (kind: Location['kind'], name: string, prefix = ''): Location => {
    const key = JSON.stringify([kind, name, prefix]);
    const location = known.get(key) ?? { kind, name, prefix };
    known.set(key, location);
    return location;
  };
  const locations = [
    ...check.each('from_headers', fromHeaders, ({ name, valuePrefix }) =>
      at('header', name.toLowerCase() || check.reject('name', 'is required'), valuePrefix),
    ),
    ...fromParams.map(name => at('parameter', name)),
    ...fromCookies.map(name => at('cookie', name)),
  ];
  if (locations.length === 0) {
    locations.push(at('header', 'authorization', 'Bearer '), at('parameter', 'access_token'));
  }
  return [...new Set(locations)].sort(inCheckingOrder);
}

function validateWrittenHeader(field: string, given: string, check: Validation): string {
  const name = given.toLowerCase() || check.reject(field, 'is required');
  if (!HEADER_NAME.test(name) || RESERVED_HEADERS.has(name)) {
    check.refuse(field, `is ${quote(given)}, which cannot be set from a token`);
  }
  return name;
}

function validateClaimPath(
  { claimName, claimPath }: wire.JwtClaimToHeader,
  check: Validation,
): readonly string[] {
  if ((claimName === '') === (claimPath.length === 0)) {
    check.reject('', 'needs exactly one of `claim_name` and `claim_path`');
  }
  if (claimName) return claimName.split('.');
  return check.each(
    'claim_path',
    claimPath,
    ({ key }) => key || check.reject('key', 'is required'),
  );
}

/** As in Envoy, a file is read once, when its Listener arrives. */
function validateLocalKeys(source: envoy.config.core.v3.DataSource, check: Validation): KeySet {
  const { filename, environmentVariable: variable, inlineBytes, inlineString } = source;
  const { rules, features } = check.context;
  const local = filename ? 'local_jwks.filename' : variable && 'local_jwks.environment_variable';
  if (local && !rules.trustsEveryServer && !features.trusted) {
    check.refuse(local, 'needs trusted_xds_server');
  }
  if (local) check.noteUnrepeatable();
  if (source.watchedDirectory) check.skip('local_jwks.watched_directory');
  if (local && check.context.isOffline) return new KeySet(undefined);
  const text = variable
    ? Object.hasOwn(process.env, variable) && process.env[variable]
    : inlineString;
  if (local && variable && !text) check.reject(local, 'names a variable that is not set');
  try {
    if (filename) return new KeySet(readRegularFile(resolve(filename), MAX_KEY_SET_BYTES));
    return new KeySet(inlineBytes ?? Buffer.from(text || ''));
  } catch (error) {
    // The name is left out, since a key set may have been pasted in its place.
    check.reject(
      local || 'local_jwks',
      `${filename ? 'names a file that ' : ''}${messageOf(error)}`,
    );
  }
}

function validateRemoteSource(message: wire.RemoteJwks, check: Validation): RemoteSource {
  const { httpUri, asyncFetch, retryPolicy } = message;
  if (!httpUri) check.reject('http_uri', 'is required');
  if (!HTTP_URI.test(httpUri.uri)) check.reject('http_uri.uri', 'is not an http or https URI');
  const timeoutMs = check.duration('http_uri.timeout', httpUri.timeout);
  if (timeoutMs === undefined) check.reject('http_uri.timeout', 'is required');
  const cacheMs = check.duration('cache_duration', message.cacheDuration) ?? DEFAULT_CACHE_MS;
  if (cacheMs < 1) check.reject('cache_duration', 'must be at least 1 ms');
  const refetchField = 'async_fetch.failed_refetch_duration';
  return {
    cluster: check.name('http_uri.cluster', httpUri.cluster),
    uri: httpUri.uri,
    // Only one fetch runs at a time, so one with no limit could keep out every other.
    timeoutMs: timeoutMs || MAX_WAIT_MS,
    cacheMs,
    fetchesAhead: Boolean(asyncFetch),
    failedRefetchMs:
      check.duration(refetchField, asyncFetch?.failedRefetchDuration) ?? DEFAULT_RETRY_MS,
    retries: retryPolicy ? (retryPolicy.numRetries?.value ?? 1) : 0,
    backoff: check.within('retry_policy.retry_back_off', () =>
      validateBackoff(retryPolicy?.retryBackOff, check, DEFAULT_RETRY_MS),
    ),
  };
}
