import { status } from '@grpc/grpc-js';
import { Backoff } from '../../util/backoff';
import type { Environment } from '../../util/environment';
import { messageOf } from '../../util/errors';
import { quote } from '../../util/text';
import { MIB, readTextFile } from '../../util/text-file';
import { type Header, TokenError, type TokenSource } from './token-source';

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
