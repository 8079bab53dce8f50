// What one provider asks of a token's claims, and what it makes of a token that it has accepted.
import { matchesString } from '../../resources/matchers';
import type { StringMatcher } from '../../resources/model/matchers';
import { isObject } from '../../util/collections';
import {
  AUDIENCE_NOT_ALLOWED,
  EXPIRED,
  type Failure,
  NOT_VERIFIED,
  NOT_YET_VALID,
} from './failures';
import type { KeySet } from './key-set';
import type { Location } from './locations';
import type { RemoteSource } from './remote-keys';
import type { Claims, JsonObject, Token } from './token';

/** A text that is empty, or a list of audiences that is, sets nothing. */
export interface Provider {
  readonly name: string;
  readonly issuer: string;
  readonly audiences: readonly string[];
  readonly subjects: StringMatcher | undefined;
  readonly requiresExpiration: boolean;
  readonly maxLifetimeSeconds: number;
  readonly clockSkewSeconds: number;
  readonly keys: KeySet | RemoteSource;
  /** In the order in which they are checked. */
  readonly locations: readonly Location[];
  readonly forward: boolean;
  readonly payloadHeader: string;
  readonly padsPayloadHeader: boolean;
  readonly claimHeaders: readonly { readonly name: string; readonly path: readonly string[] }[];
  readonly payloadInMetadata: string;
  readonly headerInMetadata: string;
  readonly failureInMetadata: string;
  readonly spaceDelimitedClaims: readonly string[];
  readonly clearsRouteCache: boolean;
}

/** What a provider adds to every request that carries one token. */
export interface Output {
  readonly headers: readonly (readonly [name: string, value: string])[];
  /** It is false if a claim has a control character, and so cannot be sent in its header. */
  readonly fitsHeaders: boolean;
  /** The entries for the filter's namespace. */
  readonly metadata: JsonObject;
  readonly metadataSize: number;
  /** The entry for `VERIFIED_CLAIMS`. */
  readonly claims: JsonObject;
  readonly clearsRouteCache: boolean;
}

const HEADER_VALUE = /^[\t -~\x80-\xff]*$/;

const outputs = new WeakMap<Token, WeakMap<Provider, Output>>();

/** It checks neither the issuer nor the signature. `audiences` may be a requirement's own. */
export function checkClaims(
  provider: Provider,
  audiences: readonly string[],
  token: Token,
): Failure | undefined {
  const { clockSkewSeconds: skew, subjects } = provider;
  const { nbf = 0, exp, sub = '' } = token.claims;
  // The client's own clock has an arbitrary start.
  const now = Math.floor(Date.now() / 1000);
  if (now + skew < Math.floor(nbf)) return NOT_YET_VALID;
  if (exp !== undefined && now > exp + skew) return EXPIRED;
  if (audiences.length > 0 && !token.audiences.some(audience => audiences.includes(audience))) {
    return AUDIENCE_NOT_ALLOWED;
  }
  if (subjects && !matchesString(subjects, sub)) return NOT_VERIFIED;
  if (exp === undefined) return provider.requiresExpiration ? NOT_VERIFIED : undefined;
  return Math.floor(exp) > now + provider.maxLifetimeSeconds ? NOT_VERIFIED : undefined;
}

/** It is worked out once for a token that repeats. */
export function outputOf(provider: Provider, token: Token): Output {
  let byProvider = outputs.get(token);
  if (!byProvider) outputs.set(token, (byProvider = new WeakMap()));
  let output = byProvider.get(provider);
  if (!output) byProvider.set(provider, (output = createOutput(provider, token)));
  return output;
}

function createOutput(provider: Provider, token: Token): Output {
  const { payloadHeader, payloadInMetadata, headerInMetadata } = provider;
  const { claims, header } = token;
  const headers = provider.claimHeaders
    .map(({ name, path }) => [name, headerValueOf(claimAt(path, claims))] as const)
    .filter(([, value]) => value !== '');
  const affectsRoute = headers.length > 0 || payloadInMetadata !== '';
  if (payloadHeader) {
    const [, payload = ''] = token.reveal().split('.');
    const length = provider.padsPayloadHeader ? Math.ceil(payload.length / 4) * 4 : 0;
    headers.unshift([payloadHeader, payload.padEnd(length, '=')]);
  }
  const metadata = {
    ...(headerInMetadata && { [headerInMetadata]: header }),
    ...(payloadInMetadata && { [payloadInMetadata]: normalize(claims, provider) }),
  };
  return {
    headers,
    fitsHeaders: headers.every(([, value]) => HEADER_VALUE.test(value)),
    metadata,
    metadataSize: Object.keys(metadata).length,
    claims: Object.freeze({ [provider.name]: claims }),
    clearsRouteCache: provider.clearsRouteCache && affectsRoute,
  };
}

function claimAt(path: readonly string[], claims: Claims): unknown {
  return path.reduce<unknown>(
    (value, key) => (isObject(value) && Object.hasOwn(value, key) ? value[key] : undefined),
    claims,
  );
}

/** Spells a claim as Envoy does. It is empty if there is to be no header. */
function headerValueOf(claim: unknown): string {
  // Node writes each character of a header as one byte.
  if (typeof claim === 'string') return Buffer.from(claim).toString('latin1');
  if (typeof claim === 'boolean') return String(claim);
  if (typeof claim !== 'number') {
    return claim ? Buffer.from(JSON.stringify(claim)).toString('base64') : '';
  }
  if (!Number.isInteger(claim)) return claim.toFixed(6);
  return `${BigInt(claim)}${claim >= 0 && claim < 2 ** 64 ? '' : '.000000'}`;
}

/**
 * RBAC remembers its answers for a frozen object. The lists in it are not frozen, because V8 is slow
 * to walk such a list.
 */
function normalize(claims: Claims, { spaceDelimitedClaims }: Provider): JsonObject {
  const lists = spaceDelimitedClaims.flatMap(name => {
    const claim = claims[name];
    const words = typeof claim === 'string' ? claim.split(' ').filter(Boolean) : [];
    return words.length > 0 ? [[name, words] as const] : [];
  });
  return Object.freeze({ ...structuredClone(claims), ...Object.fromEntries(lists) });
}
