// Judges one request's tokens against a requirement, as Envoy's verifiers do.
import { NONE } from '../../resources/validation';
import type { Stream } from '../../routing/stream';
import type { Environment } from '../../util/environment';
import {
  type Failure,
  FETCH_FAILED,
  MAX_TOKENS,
  MISSING,
  TOO_MANY,
  UNFIT_CLAIM,
  UNKNOWN_ISSUER,
} from './failures';
import { KeySet } from './key-set';
import { findTokens, inCheckingOrder, isRemoved, type Location } from './locations';
import { checkClaims, type Output, outputOf, type Provider } from './provider';
import { RemoteKeys, type RemoteSource } from './remote-keys';
import { readToken, Token } from './token';
import type { Allowance, Requirement } from './validate';

export interface Accepted {
  readonly provider: Provider;
  readonly location: Location;
  readonly token: Token;
  readonly output: Output;
}

/** It is undefined for success. A promise says to wait for it, and then to judge afresh. */
export type Judgement = Failure | undefined | Promise<unknown>;

/** One configuration's providers, with the remote keys that they have come to use. */
export class Providers {
  /** Those of all the providers, in the order in which they are checked. */
  readonly locations: readonly Location[];
  private readonly byName: ReadonlyMap<string, Provider>;
  private readonly remoteKeys = new Map<RemoteSource, RemoteKeys>();

  constructor(readonly all: readonly Provider[]) {
    this.locations = [...new Set(all.flatMap(({ locations }) => locations))].sort(inCheckingOrder);
    this.byName = new Map(all.map(provider => [provider.name, provider]));
  }

  named(name: string): Provider {
    const provider = this.byName.get(name);
    if (!provider) throw new Error('a requirement names no provider');
    return provider;
  }

  /** A provider that names the issuer comes before one that takes any. */
  forIssuer(issuer: string | undefined, location: Location): Provider | undefined {
    const find = (wanted: string | undefined): Provider | undefined =>
      this.all.find(each => each.issuer === wanted && each.locations.includes(location));
    return find(issuer) ?? find('');
  }

  keysFrom(source: RemoteSource, env: Environment): RemoteKeys {
    let keys = this.remoteKeys.get(source);
    if (!keys) this.remoteKeys.set(source, (keys = RemoteKeys.of(source, env)));
    return keys;
  }
}

/**
 * It changes nothing in the request, so it can start again once it has what it was waiting for. A
 * token that has been verified before needs no wait, and is judged in one synchronous pass.
 */
export class Verifier {
  /** These two are from the last pass. */
  accepted: Accepted[] = [];
  /** By their keys in the metadata. */
  failures: Record<string, Failure> | undefined = undefined;
  private found: Map<Location, readonly (Token | Failure)[]> | undefined = undefined;
  private signatures: { token: Token; keys: KeySet; failure: Failure | undefined }[] | undefined;
  private awaited: Set<RemoteKeys> | undefined = undefined;

  /** `earlier` has the tokens that were accepted on the request's former routes. */
  constructor(
    protected readonly providers: Providers,
    private readonly stream: Stream,
    readonly earlier: readonly Accepted[],
  ) {}

  judge(requirement: Requirement): Judgement {
    if (this.accepted.length > 0) this.accepted = [];
    this.failures = undefined;
    return this.meet(requirement);
  }

  /** `owner` is the provider that is looking, unless they all are. */
  protected tokensAt(location: Location, _owner?: Provider): readonly (Token | Failure)[] {
    const found = this.found?.get(location) ?? this.read(location);
    if (this.earlier.length === 0) return found;
    const removed = this.earlier.filter(
      each => each.location === location && isRemoved(location, each.provider.forward),
    );
    return [...new Set(removed.map(({ token }) => token)), ...found];
  }

  protected checkSignature(token: Token, { keys: source }: Provider): Judgement {
    if (source instanceof KeySet) return this.verifyWith(source, token);
    const remote = this.providers.keysFrom(source, this.stream.env);
    // A request waits for each key set at most once.
    const fetched = this.awaited?.has(remote) ? undefined : remote.waitFor(token, source);
    if (!fetched) return remote.current ? this.verifyWith(remote.current, token) : FETCH_FAILED;
    (this.awaited ??= new Set()).add(remote);
    return fetched;
  }

  private verifyWith(keys: KeySet, token: Token): Judgement {
    if (keys.hasSignerOf(token)) return undefined;
    const signatures = (this.signatures ??= []);
    const known = signatures.find(each => each.token === token && each.keys === keys);
    if (known) return known.failure;
    return keys.verify(token).then(failure => signatures.push({ token, keys, failure }));
  }

  private meet(requirement: Requirement): Judgement {
    switch (requirement.kind) {
      case 'provider':
        return this.checkTokens(this.providers.named(requirement.name), requirement.audiences);
      case 'optional':
        return excuse(this.checkTokens(undefined, NONE, requirement.allows), requirement.allows);
      case 'any':
        return excuse(this.meetAny(requirement.of), requirement.allows);
      case 'all':
        for (const each of requirement.of) {
          const judgement = this.meet(each);
          if (judgement) return judgement;
        }
        return undefined;
    }
  }

  /** If all fail, it gives the failure of the last one that had a token of its own to judge. */
  private meetAny(alternatives: readonly Requirement[]): Judgement {
    let failure = MISSING;
    for (const each of alternatives) {
      const judgement = this.meet(each);
      if (!judgement || judgement instanceof Promise) return judgement;
      const isOwn = judgement !== MISSING && judgement !== UNKNOWN_ISSUER;
      if (isOwn || failure === MISSING) failure = judgement;
    }
    return failure;
  }

  /**
   * Every token must pass, or the application might read a forged one that came with a good one.
   * With no `owner`, each token is judged by the provider of its issuer.
   */
  private checkTokens(
    owner: Provider | undefined,
    audiences: readonly string[],
    allows?: Allowance,
  ): Judgement {
    const { length: acceptedBefore } = this.accepted;
    let count = 0;
    let result: Failure | undefined;
    for (const location of (owner ?? this.providers).locations) {
      if (this.isEmptied(location, acceptedBefore)) continue;
      for (const token of this.tokensAt(location, owner)) {
        if (++count > MAX_TOKENS) return this.fail(TOO_MANY, owner);
        const judgement = this.checkToken(token, location, owner, audiences);
        if (judgement instanceof Promise || (judgement && !allows)) return judgement;
        // Envoy's `allow_missing` lets a good token hide a bad one that was checked before it.
        result = judgement ?? result;
      }
    }
    return count === 0 ? this.fail(MISSING, undefined) : result;
  }

  /** As in Envoy, a requirement does not see a token that an earlier one has taken out. */
  private isEmptied({ kind, name }: Location, acceptedBefore: number): boolean {
    if (acceptedBefore === 0) return false;
    return this.accepted.some(
      ({ location, provider }, i) =>
        i < acceptedBefore &&
        location.kind === kind &&
        location.name === name &&
        isRemoved(location, provider.forward),
    );
  }

  private checkToken(
    token: Token | Failure,
    location: Location,
    owner: Provider | undefined,
    audiences: readonly string[],
  ): Judgement {
    if (!(token instanceof Token)) return this.fail(token, owner);
    const { iss } = token.claims;
    const provider = owner ?? this.providers.forIssuer(iss, location);
    if (!provider || (provider.issuer && provider.issuer !== iss)) {
      return this.fail(UNKNOWN_ISSUER, provider);
    }
    const judgement =
      checkClaims(provider, audiences.length > 0 ? audiences : provider.audiences, token) ??
      this.checkSignature(token, provider);
    if (judgement) return judgement instanceof Promise ? judgement : this.fail(judgement, provider);
    const output = outputOf(provider, token);
    if (!output.fitsHeaders) return this.fail(UNFIT_CLAIM, provider);
    this.accepted.push({ provider, location, token, output });
    return undefined;
  }

  /** Envoy reports a failure that no provider owns only if there is just one provider. */
  private fail(failure: Failure, provider: Provider | undefined): Failure {
    const { all } = this.providers;
    const key = (provider ?? (all.length === 1 ? all[0] : undefined))?.failureInMetadata;
    if (key) this.failures = { ...this.failures, [key]: failure };
    return failure;
  }

  /** A location is read once, however many providers and passes there are, unless that is cheap. */
  private read(location: Location): readonly (Token | Failure)[] {
    const texts = findTokens(location, this.stream.request);
    const tokens = texts.length > MAX_TOKENS ? [TOO_MANY] : texts.map(readToken);
    if (this.providers.all.length > 1 || !tokens.every(isSigned)) {
      (this.found ??= new Map()).set(location, tokens);
    }
    return tokens;
  }
}

function isSigned(token: Token | Failure): boolean {
  return token instanceof Token && token.signer !== undefined;
}

function excuse(judgement: Judgement, allows: Allowance | undefined): Judgement {
  if (judgement instanceof Promise) return judgement;
  return allows === 'failed' || (allows && judgement === MISSING) ? undefined : judgement;
}

/** Says what would happen if every signature were good, and so fetches nothing. */
export class ForecastVerifier extends Verifier {
  /** `assumed` stands for a token that the request would carry where its issuer's provider looks. */
  constructor(
    providers: Providers,
    stream: Stream,
    earlier: readonly Accepted[],
    private readonly assumed: Token | Failure | undefined,
  ) {
    super(providers, stream, earlier);
  }

  protected override tokensAt(location: Location, owner?: Provider): readonly (Token | Failure)[] {
    const { assumed, providers } = this;
    if (!assumed) return super.tokensAt(location);
    const iss = assumed instanceof Token ? assumed.claims.iss : undefined;
    const home = owner?.issuer === iss ? owner : providers.all.find(each => each.issuer === iss);
    return location === (home ?? owner ?? providers).locations.at(-1) ? [assumed] : NONE;
  }

  protected override checkSignature(): Judgement {
    return undefined;
  }
}
