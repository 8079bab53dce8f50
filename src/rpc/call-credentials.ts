import { Metadata, status } from '@grpc/grpc-js';
import { Backoff } from '../util/backoff';
import type { Environment } from '../util/environment';
import { messageOf } from '../util/errors';
import { quote } from '../util/text';
import { MIB, readTextFile } from '../util/text-file';
import type { ServerConfig } from './server-config';

export type Header = readonly [name: string, value: string];

export interface TokenSource {
  /** Throws, or rejects with, a TokenError. */
  headers(): readonly Header[] | Promise<readonly Header[]>;
}

/** Why a stream cannot be authorized, and the status that ends it. It never quotes a token. */
export class TokenError extends Error {
  constructor(
    readonly code: status,
    message: string,
  ) {
    super(message);
  }
}

/** What one stream sends to prove who we are. */
export interface Authorization {
  readonly metadata: Metadata;
  /** For a server that quotes a token when it refuses it. */
  redact(text: string): string;
}

/** Hiding a value as short as "1" would garble the server's words, and protect nothing. */
const MIN_SECRET_LENGTH = 4;

/** Returns nothing if the server is sent no token or metadata. Throws if a package is missing. */
export function createAuthorizer(config: ServerConfig, env: Environment): Authorizer | undefined {
  const { callCredentials, metadata, credentials } = config;
  if (!callCredentials && !metadata && credentials.type !== 'google_default') return undefined;
  return new Authorizer(config, env);
}

/** The call credentials and initial metadata of one management server. */
export class Authorizer {
  private readonly sources: TokenSource[];
  private readonly initial: NonNullable<ServerConfig['metadata']>;

  constructor(
    { credentials, callCredentials = [], metadata = [] }: ServerConfig,
    env: Environment,
  ) {
    this.initial = metadata;
    this.sources = callCredentials.map(({ path }) => new JwtTokenFile(path, env));
    if (credentials.type === 'google_default') this.sources.unshift(new GoogleDefault());
  }

  /** Rejects with a TokenError. */
  async authorize(): Promise<Authorization> {
    const initial = this.initial.map(([name, value]): Header => [name, value.reveal()]);
    const headers = [...initial];
    for (const source of this.sources) headers.push(...(await source.headers()));
    const metadata = new Metadata();
    try {
      // Node's HTTP/2 refuses to repeat `authorization`, so repeats are joined as HTTP allows.
      for (const [name, value] of headers) {
        if (name.endsWith('-bin')) metadata.add(name, Buffer.from(value));
        else metadata.set(name, [...metadata.get(name), value].join());
      }
    } catch {
      // grpc-js's own message quotes the value.
      throw new TokenError(
        status.UNAUTHENTICATED,
        'a token has characters that no header can hold',
      );
    }
    const tokens = headers
      .filter(([name]) => name.toLowerCase() === 'authorization')
      .map(([, value]) => value.replace(/^Bearer /i, ''))
      .concat(initial.map(([, value]) => value).filter(({ length }) => length >= MIN_SECRET_LENGTH))
      .filter(Boolean)
      // One value may be a part of another.
      .sort((a, b) => b.length - a.length);
    return {
      metadata,
      redact: text => tokens.reduce((rest, token) => rest.replaceAll(token, '[token]'), text),
    };
  }
}

/** Allows for clock skew, and for the time that the server takes. */
const SKEW_MS = 30_000;
const REFRESH_AHEAD_MS = 60_000;
const BACKOFF = { initialMs: 1000, maxMs: 120_000, multiplier: 1.6 };

/** The `exp` claim, in seconds since 1970. Checking the rest is the server's job. */
function expiryOf(token: string): number | undefined {
  const payload = /^[\w=-]+\.([\w=-]+)\.[\w=-]*$/.exec(token)?.[1] ?? '';
  try {
    const { exp } = JSON.parse(Buffer.from(payload, 'base64url').toString()) as { exp?: unknown };
    return typeof exp === 'number' && Number.isFinite(exp) ? exp : undefined;
  } catch {
    return undefined;
  }
}

/**
 * A token in a file that something else renews (gRFC A97). It is read only when a stream starts.
 */
export class JwtTokenFile implements TokenSource {
  private cached: { token: string; expiresAt: number } | undefined;
  private failure: { error: TokenError; retryAt: number } | undefined;
  private readonly backoff: Backoff;

  constructor(
    private readonly path: string,
    private readonly env: Environment,
  ) {
    this.backoff = new Backoff(BACKOFF, env.random);
  }

  headers(): Header[] {
    const now = this.env.clock.now();
    const isDue = !this.cached || this.cached.expiresAt - now < REFRESH_AHEAD_MS;
    if (isDue && now >= (this.failure?.retryAt ?? now)) this.refresh(now);
    const { cached, failure } = this;
    if (failure && (!cached || cached.expiresAt <= now)) throw failure.error;
    return cached ? [['authorization', `Bearer ${cached.token}`]] : [];
  }

  private refresh(now: number): void {
    const fail = (code: status, problem: string): void => {
      const error = new TokenError(code, `jwt_token_file ${quote(this.path)} ${problem}`);
      this.failure = { error, retryAt: now + this.backoff.next() };
    };
    let token: string;
    try {
      token = readTextFile(this.path, MIB).trim();
    } catch (error) {
      return fail(status.UNAVAILABLE, messageOf(error));
    }
    const expiry = expiryOf(token);
    if (expiry === undefined) {
      return fail(status.UNAUTHENTICATED, 'does not hold a JWT with an `exp` claim');
    }
    this.cached = { token, expiresAt: now + (expiry * 1000 - Date.now()) - SKEW_MS };
    this.failure = undefined;
    this.backoff.reset();
  }
}

/** The little that we use of `google-auth-library`. */
interface Library {
  GoogleAuth: new (options: { scopes: string }) => GoogleAuth;
}

interface GoogleAuth {
  /** A plain object up to version 9, and a `Headers` from version 10. */
  getRequestHeaders(): Promise<Record<string, string> | Iterable<Header>>;
}

const SCOPE = 'https://www.googleapis.com/auth/cloud-platform';

function loadLibrary(): Library {
  try {
    // Bundlers let a missing package pass only if its `require` is directly inside a `try`.
    return require('google-auth-library') as Library;
  } catch (cause) {
    const problem = messageOf(cause).split('\n', 1).join('');
    throw new Error(
      `google_default needs a package that could not be loaded (${problem}): run \`npm install google-auth-library\``,
      { cause },
    );
  }
}

/** Google's Application Default Credentials. The library finds, caches and renews the token. */
export class GoogleDefault implements TokenSource {
  private readonly auth = new (loadLibrary().GoogleAuth)({ scopes: SCOPE });

  async headers(): Promise<Header[]> {
    try {
      const headers = await this.auth.getRequestHeaders();
      return Symbol.iterator in headers ? [...headers] : Object.entries(headers);
    } catch (error) {
      // Only the message: the error also holds the request, with the secrets that it carried.
      throw new TokenError(status.UNAVAILABLE, `google_default has no token: ${messageOf(error)}`);
    }
  }
}
