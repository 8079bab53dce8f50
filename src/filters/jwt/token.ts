// Reads a JSON Web Token, and remembers those whose signatures have been verified.
import { LRUCache } from 'lru-cache';
import { isObject } from '../../util/collections';
import * as failures from './failures';
import type { Failure } from './failures';

export type JsonObject = Readonly<Record<string, unknown>>;

interface Header extends JsonObject {
  readonly alg: string;
  readonly kid?: string;
}

export interface Claims extends JsonObject {
  readonly iss?: string;
  readonly sub?: string;
  readonly aud?: string | readonly string[];
  readonly nbf?: number;
  readonly exp?: number;
}

const ALGORITHM = /^(?:[EHPR]S(?:256|384|512)|EdDSA)$/;
const BASE64URL = /^(?:[\w-]{4})*(?:[\w-]{2}(?:==)?|[\w-]{3}=?)?$/;
const MAX_DEPTH = 100;
const MAX_CACHED_BYTES = 8 * 1024 * 1024;
/** A token counts for at least this much, which bounds their number too. */
const MIN_CACHED_BYTES = 1024;
/** A token is looked up by the end of its signature, since hashing all of it would cost the most. */
const CACHE_KEY_LENGTH = 24;
const utf8 = new TextDecoder('utf-8', { fatal: true });

/**
 * That a key signed a token holds whoever asks, so every Listener and client shares this. Whether
 * that key is still trusted, and the token's times and audiences, are judged for each request.
 */
const verified = new LRUCache<string, Token>({
  maxSize: MAX_CACHED_BYTES,
  sizeCalculation: token => Math.max(token.reveal().length, MIN_CACHED_BYTES),
});

/** A well-formed token, which may yet be forged. Printing it does not show its text. */
export class Token {
  readonly #text: string;
  /** The fingerprint of the key that is known to have signed it. */
  signer: string | undefined = undefined;
  readonly audiences: readonly string[];

  constructor(
    text: string,
    readonly header: Header,
    readonly claims: Claims,
  ) {
    // The text may be a slice of a far longer header, which the cache would otherwise keep alive.
    this.#text = Buffer.from(text, 'latin1').toString('latin1');
    this.audiences = [claims.aud ?? []].flat().map(bareAudience);
  }

  reveal(): string {
    return this.#text;
  }

  markSignedBy(fingerprint: string): void {
    this.signer = fingerprint;
    verified.set(this.#text.slice(-CACHE_KEY_LENGTH), this);
  }
}

/** Envoy compares audiences without their HTTP scheme and their final slash. */
export function bareAudience(audience: string): string {
  return audience.replace(/^https?:\/\//, '').replace(/\/$/, '');
}

export function readToken(text: string): Token | Failure {
  if (text.length > failures.MAX_TOKEN_BYTES) return failures.TOO_LONG;
  const known = verified.get(text.slice(-CACHE_KEY_LENGTH));
  return known?.reveal() === text ? known : parse(text);
}

/** The checks come in Envoy's order, so that a token with several faults gets the same answer. */
function parse(text: string): Token | Failure {
  const [head, payload, signature, extra] = text.split('.', 4);
  if (!head || !payload || !signature || extra !== undefined) return failures.BAD_FORMAT;
  if (!BASE64URL.test(head)) return failures.BAD_HEADER_ENCODING;
  const header = parseObject(head);
  if (!header) return failures.BAD_HEADER_JSON;
  if (typeof header.alg !== 'string') return failures.BAD_ALGORITHM;
  if (!ALGORITHM.test(header.alg)) return failures.UNSUPPORTED_ALGORITHM;
  if (!isTextOrAbsent(header.kid)) return failures.BAD_KEY_ID;
  if (!BASE64URL.test(payload)) return failures.BAD_PAYLOAD_ENCODING;
  const claims = parseObject(payload);
  if (!claims) return failures.BAD_PAYLOAD_JSON;
  const failure = checkClaimTypes(claims);
  if (failure) return failure;
  if (!BASE64URL.test(signature)) return failures.BAD_SIGNATURE_ENCODING;
  return new Token(text, header as Header, claims);
}

/** A token that stands for claims which `explain` was given. It has no signature. */
export function assumeToken(given: unknown): Token | Failure {
  const payload = Buffer.from(JSON.stringify(given)).toString('base64url');
  const claims = parseObject(payload);
  if (!claims) return failures.BAD_PAYLOAD_JSON;
  return checkClaimTypes(claims) ?? new Token(`.${payload}.`, { alg: 'none' }, claims);
}

function checkClaimTypes(claims: JsonObject): Failure | undefined {
  if (!isTextOrAbsent(claims.iss)) return failures.BAD_ISSUER;
  if (!isTextOrAbsent(claims.sub)) return failures.BAD_SUBJECT;
  for (const [name, failure] of Object.entries(failures.BAD_TIMES)) {
    const { [name]: time = 0 } = claims;
    if (typeof time !== 'number') return failure.type;
    if (time < 0 || time >= 2 ** 64) return failure.range;
  }
  if (!isTextOrAbsent(claims.jti)) return failures.BAD_ID;
  return [claims.aud].flat().every(isTextOrAbsent) ? undefined : failures.BAD_AUDIENCE;
}

function isTextOrAbsent(value: unknown): boolean {
  return value === undefined || typeof value === 'string';
}

function parseObject(base64url: string): JsonObject | undefined {
  try {
    const value: unknown = JSON.parse(utf8.decode(Buffer.from(base64url, 'base64url')));
    return isObject(value) && freeze(value, MAX_DEPTH) ? value : undefined;
  } catch {
    return undefined;
  }
}

/** Requests share a token's claims, so no handler may change them. False if they nest too deep. */
function freeze(value: unknown, depth: number): boolean {
  if (typeof value !== 'object' || value === null) return true;
  return depth > 0 && Object.values(Object.freeze(value)).every(item => freeze(item, depth - 1));
}
