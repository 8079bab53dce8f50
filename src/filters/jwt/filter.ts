// Envoy's jwt_authn filter, on a server and on a gateway.
import { isDeepStrictEqual } from 'node:util';
import { NONE } from '../../resources/validation';
import { withHyphens } from '../../routing/header-edits';
import { createLooseFinder, type LooseFinder } from '../../routing/loose-path';
import { createRouteFinder, type RouteFinder } from '../../routing/route-index';
import {
  ASSUMED_CLAIMS,
  filterFailure,
  fitsMetadata,
  type Refusal,
  type Stream,
  type StreamRequest,
  VERIFIED_CLAIMS,
} from '../../routing/stream';
import type { Environment } from '../../util/environment';
import { listSome, quote } from '../../util/text';
import type { Filter, FilterType, Forecast, Verdict } from '../filter';
import { AUDIENCE_NOT_ALLOWED, type Failure, MISSING } from './failures';
import { KeySet } from './key-set';
import { removeToken } from './locations';
import { assumeToken, type JsonObject } from './token';
import {
  type Demand,
  type JwtConfig,
  type JwtOverride,
  NOTHING,
  type Requirement,
  type Rule,
  validateJwtConfig,
  validateJwtOverride,
} from './validate';
import { type Accepted, ForecastVerifier, Providers, Verifier } from './verifier';

const PACKAGE = 'envoy.extensions.filters.http.jwt_authn.v3';
/** Envoy uses it whatever the filter is named. */
const NAMESPACE = 'envoy.filters.http.jwt_authn';
const ADMISSIONS = 'xds_mesh.jwt_authn.';
const MAX_REALM_PATH_LENGTH = 256;

/** Routes that share a configuration share what has been worked out from it. */
const authenticators = new WeakMap<JwtConfig, Authenticator>();
let authenticatorCount = 0;

export const jwtAuthn: FilterType<JwtConfig | JwtOverride> = {
  type: `${PACKAGE}.JwtAuthentication`,
  sides: ['inbound'],
  enforcesSecurity: true,
  parse: validateJwtConfig,
  override: { type: `${PACKAGE}.PerRouteConfig`, parse: validateJwtOverride },
  create(config, { name, inChain }) {
    if (!('providers' in inChain)) return undefined;
    return new JwtFilter(
      name,
      authenticatorOf(inChain),
      'providers' in config ? undefined : config,
    );
  },
  prepare(inChain, env) {
    if ('providers' in inChain) authenticatorOf(inChain).start(env);
  },
  whenDisabled(inChain) {
    if (!('providers' in inChain)) return undefined;
    const authenticator = authenticatorOf(inChain);
    const clean = (stream: Stream): undefined =>
      void authenticator.removeForgeries(stream, headersWrittenOn(stream));
    return { onRequest: clean, onReroute: clean };
  },
};

function authenticatorOf(config: JwtConfig): Authenticator {
  const authenticator = authenticators.get(config) ?? new Authenticator(config);
  authenticators.set(config, authenticator);
  return authenticator;
}

/** The names of the headers that a filter of this type has already filled from a token. */
function headersWrittenOn({ metadata }: Stream): readonly string[] {
  return [...metadata]
    .flatMap(([key, value]) => (key.startsWith(ADMISSIONS) ? (value as Admission).accepted : []))
    .flatMap(({ output }) => output.headers.map(([name]) => name));
}

/** What all of one configuration's routes have in common. */
class Authenticator {
  /** The namespace of its `Admission`. Filters may share a name, so that would not do. */
  readonly ownNamespace = `${ADMISSIONS}${authenticatorCount++}`;
  readonly providers: Providers;
  private readonly rules: RouteFinder<Rule>;
  private readonly looseRules: LooseFinder<Rule> | undefined;
  /** It has every key that the filter can supply, which tells a matcher that a filter has looked. */
  private readonly blankMetadata: JsonObject;
  private readonly metadataSize: number;
  private readonly isWritten: ((header: string) => boolean) | undefined;
  private hasStarted = false;

  constructor(readonly config: JwtConfig) {
    const { providers, rules } = config;
    this.providers = new Providers(providers);
    this.rules = createRouteFinder(rules);
    this.looseRules = createLooseFinder(rules);
    const keys = providers.flatMap(each => [
      each.payloadInMetadata,
      each.headerInMetadata,
      each.failureInMetadata,
    ]);
    this.blankMetadata = Object.fromEntries(keys.filter(Boolean).map(key => [key, undefined]));
    this.metadataSize = Object.keys(this.blankMetadata).length;
    const written = providers
      .flatMap(each => [each.payloadHeader, ...each.claimHeaders.map(({ name }) => name)])
      .filter(Boolean);
    const names = new Set(written.map(withHyphens));
    // To look a header up would hash it, which costs far more than to compare its length.
    const lengths = new Set(written.map(name => name.length));
    const isWritten = (header: string): boolean =>
      lengths.has(header.length) && names.has(withHyphens(header));
    this.isWritten = names.size > 0 ? isWritten : undefined;
  }

  /** Starts the fetches that `async_fetch` asks for, unless it has already. */
  start(env: Environment): void {
    if (this.hasStarted) return;
    this.hasStarted = true;
    for (const { keys } of this.providers.all) {
      if (keys instanceof KeySet || !keys.fetchesAhead) continue;
      this.providers.keysFrom(keys, env).refresh(keys);
    }
  }

  /** A request must also meet the rule for any path that the application may take its own for. */
  demandOf({ request, env }: Stream): Demand {
    const own = this.rules.find(request, env)?.demand ?? this.config.otherwise;
    const other = this.looseRules?.(request, env)?.demand;
    if (!other || other === NOTHING || own.kind === 'unsupported') return own;
    if (own === NOTHING || other.kind === 'unsupported') return other;
    return isDeepStrictEqual(own, other) ? own : { kind: 'all', of: [own, other] };
  }

  /** Removes the caller's own copies of the headers that any provider writes. */
  removeForgeries(stream: Stream, genuine: readonly string[] = NONE): void {
    const { isWritten } = this;
    if (!isWritten) return;
    stream.request.headers.removeWhere(name => {
      if (!isWritten(name) || genuine.includes(name)) return false;
      // The forged header may have chosen the route.
      stream.clearRouteCache();
      return true;
    });
  }

  /** Leaves the tokens' claims for the filters that follow, and for the application. */
  apply(stream: Stream, accepted: readonly Accepted[], failures?: JsonObject): void {
    const { request, metadata } = stream;
    const before = metadata.get(NAMESPACE) as JsonObject | undefined;
    const isRerouted = before && metadata.has(this.ownNamespace);
    let entries = before ? { ...this.blankMetadata, ...before } : this.blankMetadata;
    if (failures) entries = { ...entries, ...failures };
    for (const { provider, location, output } of accepted) {
      for (const [name, value] of output.headers) {
        // Another provider may have written it, on the request's former route.
        if (isRerouted && request.headers.all(name).includes(value)) continue;
        if (!request.isCall || fitsMetadata(name, value)) request.headers.add(name, value);
      }
      removeToken(location, provider.forward, request);
      if (output.clearsRouteCache) stream.clearRouteCache();
      const isWhole = !before && output.metadataSize === this.metadataSize;
      entries = isWhole ? output.metadata : { ...entries, ...output.metadata };
      const others = metadata.get(VERIFIED_CLAIMS) as JsonObject | undefined;
      const claims = others ? Object.freeze({ ...others, ...output.claims }) : output.claims;
      metadata.set(VERIFIED_CLAIMS, claims);
    }
    metadata.set(NAMESPACE, entries);
  }
}

/** How a request got through, in case it is routed again. */
interface Admission {
  readonly override: JwtOverride | undefined;
  readonly path: string;
  readonly requirement: Requirement;
  readonly accepted: readonly Accepted[];
}

class JwtFilter implements Filter {
  private readonly config: JwtConfig;

  constructor(
    private readonly name: string,
    private readonly authenticator: Authenticator,
    private readonly override: JwtOverride | undefined,
  ) {
    this.config = authenticator.config;
  }

  onRequest(stream: Stream): Verdict {
    const { authenticator } = this;
    authenticator.start(stream.env);
    const earlier = this.admissionOf(stream);
    const requirement = this.begin(stream, earlier);
    if (!('kind' in requirement)) return requirement;
    const verifier = new Verifier(authenticator.providers, stream, earlier?.accepted ?? NONE);
    return this.enforce(requirement, verifier, stream);
  }

  onReroute(stream: Stream): Refusal | undefined {
    const earlier = this.admissionOf(stream);
    if (earlier && this.stillHolds(earlier, stream)) return undefined;
    const requirement = this.begin(stream, earlier);
    if (!('kind' in requirement)) return requirement;
    const verifier = new Verifier(this.authenticator.providers, stream, earlier?.accepted ?? NONE);
    const judgement = verifier.judge(requirement);
    if (!(judgement instanceof Promise)) {
      return this.conclude(requirement, judgement, verifier, stream);
    }
    const problem = 'the request has moved to a route that needs a token not yet verified';
    return { ...this.cannotRun(problem), canJudgeAgain: true };
  }

  foresee(stream: Stream): Forecast {
    const earlier = this.admissionOf(stream);
    const requirement = this.begin(stream, earlier);
    if (!('kind' in requirement)) {
      return { refusal: { value: requirement, share: 1 }, reason: requirement.message };
    }
    const claims = stream.metadata.get(ASSUMED_CLAIMS);
    const assumed = claims ? assumeToken(claims) : undefined;
    const { providers } = this.authenticator;
    const verifier = new ForecastVerifier(providers, stream, earlier?.accepted ?? NONE, assumed);
    const failure = verifier.judge(requirement) as Failure | undefined;
    const value = this.conclude(requirement, failure, verifier, stream);
    if (value) {
      const reason = `it needs ${describe(requirement)}, and the answer is ${quote(failure?.message ?? '')}`;
      return { refusal: { value, share: 1 }, reason };
    }
    if (requirement === NOTHING) return { reason: 'it needs no token' };
    const names = listSome(verifier.accepted, ({ provider }) => quote(provider.name));
    if (!names) return { reason: 'it may go without a valid token' };
    const reason = `provider ${names} accepts its token`;
    return assumed
      ? { reason }
      : { reason: `${reason} if the signature is good`, isUndecided: true };
  }

  private admissionOf({ metadata }: Stream): Admission | undefined {
    return metadata.get(this.authenticator.ownNamespace) as Admission | undefined;
  }

  /** The rules are not tried again for the same path, since one may test for a token that has gone. */
  private stillHolds({ override, path }: Admission, { request }: Stream): boolean {
    if (!override || !this.override) return override === this.override && path === request.path;
    return override.requirementName === this.override.requirementName;
  }

  /** Removes forged headers from a request that is new to the filter, and says what it needs. */
  private begin(stream: Stream, earlier: Admission | undefined): Requirement | Refusal {
    const { config, override } = this;
    if (!earlier) this.authenticator.removeForgeries(stream);
    else if (this.stillHolds(earlier, stream)) return earlier.requirement;
    if (config.bypassesPreflight && isPreflight(stream.request)) return NOTHING;
    const name = override?.requirementName;
    let demand: Demand | undefined = NOTHING;
    if (!override) demand = this.authenticator.demandOf(stream);
    if (name !== undefined) {
      demand = Object.hasOwn(config.named, name) ? config.named[name] : undefined;
      if (!demand) return this.refuseName(name);
    }
    return demand.kind === 'unsupported' ? this.cannotRun(demand.problem) : demand;
  }

  private enforce(requirement: Requirement, verifier: Verifier, stream: Stream): Verdict {
    const judgement = verifier.judge(requirement);
    if (!(judgement instanceof Promise))
      return this.conclude(requirement, judgement, verifier, stream);
    return judgement.then(() =>
      stream.outcome ? undefined : this.enforce(requirement, verifier, stream),
    );
  }

  private conclude(
    requirement: Requirement,
    failure: Failure | undefined,
    { accepted: all, earlier, failures }: Verifier,
    stream: Stream,
  ): Refusal | undefined {
    const { authenticator, override } = this;
    const { request } = stream;
    const refusal = failure && this.refuse(failure, request);
    const added = earlier.length > 0 ? all.filter(each => !isAmong(earlier, each)) : all;
    authenticator.apply(stream, added, failures);
    const accepted = earlier.length > 0 ? [...earlier, ...added] : added;
    const admission: Admission = { override, path: request.path, requirement, accepted };
    stream.metadata.set(authenticator.ownNamespace, admission);
    return refusal;
  }

  private refuse(failure: Failure, request: StreamRequest): Refusal {
    const httpStatus = failure === AUDIENCE_NOT_ALLOWED ? 403 : 401;
    if (this.config.stripsFailures) return { httpStatus, message: '' };
    const { message } = failure;
    const error = failure === MISSING ? '' : ', error="invalid_token"';
    const challenge = `Bearer realm="${realmOf(request)}"${error}`;
    return { httpStatus, message, body: message, headers: [['www-authenticate', challenge]] };
  }

  /** Routes are validated apart from the filter, so a wrong name is found only by a request. */
  private refuseName(name: string): Refusal {
    if (this.config.stripsFailures) return { httpStatus: 403, message: '' };
    const names = Object.keys(this.config.named).sort().join();
    const message = `Failed JWT authentication: Wrong requirement_name: ${name}. It should be one of [${names}]`;
    return { httpStatus: 403, message, body: message };
  }

  private cannotRun(problem: string): Refusal {
    return filterFailure(`Filter ${quote(this.name)} cannot run: ${problem}`);
  }
}

function isAmong(known: readonly Accepted[], { provider, token }: Accepted): boolean {
  return known.some(old => old.provider === provider && old.token.reveal() === token.reveal());
}

function isPreflight(request: StreamRequest): boolean {
  return (
    request.header(':method') === 'OPTIONS' &&
    Boolean(request.header('origin') && request.header('access-control-request-method'))
  );
}

/** The request's URL. The caller chose its text, so nothing in it may end the quoted string. */
function realmOf(request: StreamRequest): string {
  const scheme = request.header('x-forwarded-proto') ?? (request.peer?.secure ? 'https' : 'http');
  const path = request.header('x-envoy-original-path') ?? request.header(':path') ?? '';
  const url = `${scheme}://${request.header(':authority')}${path.slice(0, MAX_REALM_PATH_LENGTH)}`;
  return url.replace(/[^ !#-[\]-~]/g, text =>
    Buffer.from(text, 'latin1').toString('hex').toUpperCase().replace(/../g, '%$&'),
  );
}

function describe(requirement: Requirement): string {
  if (requirement.kind === 'provider') return `a token from provider ${quote(requirement.name)}`;
  if (requirement.kind === 'optional') return 'a valid token or none';
  const none = requirement.kind === 'any' && requirement.allows ? ', or no token' : '';
  return `${requirement.kind} of (${listSome(requirement.of, describe)}${none})`;
}
