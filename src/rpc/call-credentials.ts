// What our own calls send to prove who we are: initial metadata, and tokens.
import { Metadata, status } from '@grpc/grpc-js';
import { Backoff } from '../util/backoff';
import { isObject } from '../util/collections';
import { exemptAddress } from '../util/direct';
import type { Environment } from '../util/environment';
import { messageOf } from '../util/errors';
import { quote } from '../util/text';
import { MIB, readTextFile } from '../util/text-file';
import type { ServerConfig } from './server-config';

/** Hiding a value as short as "1" would garble the server's words, and protect nothing. */
const MIN_SECRET_LENGTH = 4;
/** A token counts as expired this early, for clock skew and for the time that the server takes. */
const SKEW_MS = 30_000;
const REFRESH_AHEAD_MS = 60_000;
const BACKOFF = { initialMs: 1000, maxMs: 120_000, multiplier: 1.6 };
/** With no byte order mark, UTF-16 passes for UTF-8, and only fails to be a token. */
const IF_UTF16 = 'if it is in UTF-16, save it as UTF-8';
const GOOGLE_SCOPE = 'https://www.googleapis.com/auth/cloud-platform';
/** Where Google's library gets tokens. It must reach them before there is any configuration. */
const GOOGLE_TOKEN_HOSTS = [
  '169.254.169.254',
  'metadata.google.internal',
  ...['www', 'oauth2', 'sts', 'iamcredentials'].map(name => `${name}.googleapis.com:443`),
];

type Header = readonly [name: string, value: string];

/** It throws, or rejects with, a TokenError. */
type TokenSource = () => readonly Header[] | Promise<readonly Header[]>;

/** Why a call cannot be authorized, and the status that ends it. It never quotes a token. */
export class TokenError extends Error {
  constructor(
    readonly code: status,
    message: string,
  ) {
    super(message);
  }
}

export interface Authorization {
  readonly metadata: Metadata;
  /** Hides our tokens in the words of a server, which may quote one that it refuses. */
  redact(text: string): string;
}

export interface Authorizer {
  /** Rejects with a TokenError. */
  authorize(): Promise<Authorization>;
}

/** Returns nothing if the server is sent no token or metadata. Throws if a package is missing. */
export function createAuthorizer(config: ServerConfig, env: Environment): Authorizer | undefined {
  const { callCredentials = [], metadata = [], credentials } = config;
  const sources = callCredentials.map(({ path }) => jwtTokenFile(path, env));
  if (credentials.type === 'google_default') sources.unshift(googleDefault());
  if (sources.length + metadata.length === 0) return undefined;
  return {
    async authorize() {
      const initial = metadata.map(([name, value]): Header => [name, value.reveal()]);
      const headers = [...initial];
      for (const source of sources) headers.push(...(await source()));
      const secrets = headers
        .filter(([name]) => name.toLowerCase() === 'authorization')
        .map(([, value]) => value.replace(/^Bearer /i, ''))
        .concat(initial.map(([, value]) => value).filter(text => text.length >= MIN_SECRET_LENGTH))
        .filter(Boolean)
        // One value may be a part of another.
        .sort((a, b) => b.length - a.length);
      return {
        metadata: toMetadata(headers),
        redact: text => secrets.reduce((rest, secret) => rest.replaceAll(secret, '[token]'), text),
      };
    },
  };
}

function toMetadata(headers: readonly Header[]): Metadata {
  const metadata = new Metadata();
  try {
    // Node's HTTP/2 refuses to repeat `authorization`, so repeats are joined as HTTP allows.
    for (const [name, value] of headers) {
      if (name.endsWith('-bin')) metadata.add(name, Buffer.from(value));
      else metadata.set(name, [...metadata.get(name), value].join());
    }
  } catch {
    // grpc-js's own message quotes the value.
    throw new TokenError(status.UNAUTHENTICATED, 'a token has characters that no header can hold');
  }
  return metadata;
}

/** Returns the token in a file's text. What it throws follows the file's name, and quotes nothing. */
export function parseToken(text: string): string {
  const token = text.trim();
  if (!token) throw new Error('is empty');
  if (/^[\t -~]+$/.test(token)) return token;
  throw new Error(`has characters that no token can hold; ${IF_UTF16}`);
}

/** Reads a token that the kubelet replaces, as each call must. Throws a TokenError. */
export function readToken(path: string): string {
  try {
    return parseToken(readTextFile(path, MIB));
  } catch (error) {
    throw new TokenError(status.UNAVAILABLE, `the token file ${quote(path)} ${messageOf(error)}`);
  }
}

/** A token in a file that something else renews (gRFC A97). It is read only as a stream starts. */
function jwtTokenFile(path: string, { clock, random }: Environment): TokenSource {
  const backoff = new Backoff(BACKOFF, random);
  let cached: { token: string; expiresAt: number } | undefined;
  let failure: { error: TokenError; retryAt: number } | undefined;
  const refresh = (now: number): void => {
    const fail = (code: status, problem: string): void => {
      const error = new TokenError(code, `jwt_token_file ${quote(path)} ${problem}`);
      failure = { error, retryAt: now + backoff.next() };
    };
    let token: string;
    try {
      token = readTextFile(path, MIB).trim();
    } catch (error) {
      return fail(status.UNAVAILABLE, messageOf(error));
    }
    const expiry = claimsOf(token)?.exp;
    if (typeof expiry !== 'number' || !Number.isFinite(expiry)) {
      return fail(status.UNAUTHENTICATED, `does not hold a JWT with an \`exp\` claim; ${IF_UTF16}`);
    }
    cached = { token, expiresAt: now + (expiry * 1000 - Date.now()) - SKEW_MS };
    failure = undefined;
    backoff.reset();
  };
  return () => {
    const now = clock.now();
    const isDue = !cached || cached.expiresAt - now < REFRESH_AHEAD_MS;
    if (isDue && now >= (failure?.retryAt ?? now)) refresh(now);
    if (failure && (!cached || cached.expiresAt <= now)) throw failure.error;
    return cached ? [['authorization', `Bearer ${cached.token}`]] : [];
  };
}

/** Returns a JWT's claims, if it is one. Checking its signature is the server's job. */
export function claimsOf(token: string): Readonly<Record<string, unknown>> | undefined {
  const payload = /^[\w=-]+\.([\w=-]+)\.[\w=-]*$/.exec(token)?.[1] ?? '';
  try {
    const claims: unknown = JSON.parse(Buffer.from(payload, 'base64url').toString());
    return isObject(claims) ? claims : undefined;
  } catch {
    return undefined;
  }
}

interface GoogleAuthLibrary {
  GoogleAuth: new (options: { scopes: string }) => {
    /** It gives a plain object up to version 9, and a `Headers` from version 10. */
    getRequestHeaders(): Promise<Record<string, string> | Iterable<Header>>;
  };
}

/** Google's Application Default Credentials. The library finds, caches and renews the token. */
function googleDefault(): TokenSource {
  let library: GoogleAuthLibrary;
  try {
    // Bundlers let a missing package pass only if its `require` is directly inside a `try`.
    library = require('google-auth-library') as GoogleAuthLibrary;
  } catch (cause) {
    const problem = messageOf(cause).split('\n', 1).join('');
    throw new Error(
      `google_default needs a package that could not be loaded (${problem}): run \`npm install google-auth-library\``,
      { cause },
    );
  }
  const { GCE_METADATA_IP, GCE_METADATA_HOST } = process.env;
  for (const host of [...GOOGLE_TOKEN_HOSTS, GCE_METADATA_IP, GCE_METADATA_HOST]) {
    if (host) exemptAddress(host);
  }
  const auth = new library.GoogleAuth({ scopes: GOOGLE_SCOPE });
  return async () => {
    try {
      const headers = await auth.getRequestHeaders();
      return Symbol.iterator in headers ? [...headers] : Object.entries(headers);
    } catch (error) {
      // Only the message is kept: the error also holds the request, with its secrets.
      throw new TokenError(status.UNAVAILABLE, `google_default has no token: ${messageOf(error)}`);
    }
  };
}
