// A JSON Web Key Set, and the check of a token's signature against it.
import { createPublicKey, createSecretKey, type KeyObject } from 'node:crypto';
import { compactVerify } from 'jose';
import { isObject } from '../../util/collections';
import { Secret } from '../../util/secret';
import { checkSize, decodeText, MIB } from '../../util/text-file';
import { type Failure, NO_SUCH_KEY, NOT_VERIFIED } from './failures';
import type { Token } from './token';

export const MAX_KEY_SET_BYTES = MIB;
/** A token that names no key is tried against each. */
const MAX_KEYS = 100;

interface Key {
  readonly id: unknown;
  readonly algorithm: unknown;
  readonly material: KeyObject;
  /** It is equal for equal material, in whatever set. */
  readonly fingerprint: string;
}

/** Printing or serializing it shows no key. */
export class KeySet {
  readonly #keys: readonly Key[] = [];
  readonly fingerprint: string = '';

  /**
   * Keys that cannot verify signatures are passed over (RFC 7517, section 5). It throws an Error
   * whose message continues a sentence about the set, and quotes none of it. With no bytes, it
   * verifies nothing.
   */
  constructor(bytes: Uint8Array | undefined) {
    if (!bytes) return;
    checkSize(bytes.length, MAX_KEY_SET_BYTES);
    const text = decodeText(bytes);
    const entries = parseEntries(text);
    if (entries.length > MAX_KEYS) {
      throw new Error(`has ${entries.length} keys, above the limit of ${MAX_KEYS}`);
    }
    this.#keys = entries.flatMap(entry => importKey(entry) ?? []);
    if (this.#keys.length === 0) throw new Error('has no key that can verify a signature');
    this.fingerprint = new Secret(text).fingerprint;
  }

  /** Whether the token is already known to be signed by one of these keys. */
  hasSignerOf(token: Token): boolean {
    for (const key of this.#keys) {
      if (key.fingerprint === token.signer && fits(key, token)) return true;
    }
    return false;
  }

  hasKeyFor(token: Token): boolean {
    return this.#keys.some(key => fits(key, token));
  }

  async verify(token: Token): Promise<Failure | undefined> {
    const keys = this.#keys.filter(key => fits(key, token));
    if (keys.length === 0) return NO_SUCH_KEY;
    // No extension is understood here, and `b64` would change what the payload is (RFC 7797).
    if (token.header.crit !== undefined) return NOT_VERIFIED;
    for (const { material, fingerprint } of keys) {
      try {
        await compactVerify(token.reveal(), material, { algorithms: [token.header.alg] });
        return void token.markSignedBy(fingerprint);
      } catch {
        // jose also throws for a key of the wrong type or curve, and for RSA below 2048 bits.
      }
    }
    return NOT_VERIFIED;
  }
}

function fits({ id, algorithm }: Key, { header }: Token): boolean {
  return (!id || !header.kid || id === header.kid) && (!algorithm || algorithm === header.alg);
}

function parseEntries(text: string): unknown[] {
  let set: unknown;
  try {
    set = JSON.parse(text);
  } catch {
    // The parser's own message quotes the text.
    const isPem = text.trimStart().startsWith('-----BEGIN ');
    throw new Error(isPem ? 'is PEM, and a JSON Web Key Set is needed' : 'is not JSON');
  }
  const { keys, jwks_uri: uri } = isObject(set) ? set : ({} as Record<string, unknown>);
  if (Array.isArray(keys)) return keys;
  if (uri) throw new Error('is an OpenID configuration, whose "jwks_uri" says where the keys are');
  throw new Error('has no list named "keys"');
}

function importKey(jwk: unknown): Key | undefined {
  if (!isObject(jwk) || jwk.use === 'enc') return undefined;
  try {
    const material =
      jwk.kty === 'oct' && typeof jwk.k === 'string'
        ? createSecretKey(jwk.k, 'base64url')
        : createPublicKey({ key: jwk, format: 'jwk' });
    // Anyone could sign with an empty secret.
    if (material.symmetricKeySize === 0) return undefined;
    const { fingerprint } = new Secret(JSON.stringify(material.export({ format: 'jwk' })));
    return { id: jwk.kid, algorithm: jwk.alg, material, fingerprint };
  } catch {
    return undefined;
  }
}
