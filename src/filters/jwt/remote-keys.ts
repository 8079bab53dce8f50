// Key sets that are fetched through a cluster, refreshed, and kept while their server is down.
import { gunzipSync } from 'node:zlib';
import { LRUCache } from 'lru-cache';
import { HeaderList } from '../../routing/http-headers';
import { Backoff, type BackoffPolicy } from '../../util/backoff';
import type { Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { messageOf } from '../../util/errors';
import { quote } from '../../util/text';
import { type HttpServiceResponse, servicesOf } from '../services';
import { KeySet, MAX_KEY_SET_BYTES } from './key-set';
import type { Token } from './token';

export interface RemoteSource {
  readonly cluster: string;
  readonly uri: string;
  readonly timeoutMs: number;
  readonly cacheMs: number;
  /** Whether keys are fetched ahead of the requests that need them. */
  readonly fetchesAhead: boolean;
  /** How long after a failed fetch the next may start. */
  readonly failedRefetchMs: number;
  readonly retries: number;
  readonly backoff: BackoffPolicy;
}

/** The authority and the target of an HTTP URI, which are sent as they are written. */
export const HTTP_URI = /^https?:\/\/([\w.~%:[\]-]+)([/?][!"$-~]*)?(?:#.*)?$/i;

/** No request waits longer for a fetch, whatever its timeout and retries add up to. */
export const MAX_WAIT_MS = 30_000;
/** A request that expired keys can judge waits only this long for fresh ones. */
const REFRESH_WAIT_MS = 1000;
/** Callers choose key ids, so they can cause a fetch only this often. */
const UNKNOWN_KEY_INTERVAL_MS = 10_000;
const REFRESH_AHEAD_MS = 5000;
const MAX_REMEMBERED_SETS = 1000;

const setsByClient = new WeakMap<Environment, LRUCache<string, RemoteKeys>>();

/** The fetch that is under way. Each promise is unset once its time has run out. */
interface Fetch {
  fullWait?: Promise<void> | undefined;
  refreshWait?: Promise<void> | undefined;
}

/** One URI's keys. They belong to the client, so they outlive a Listener's versions. */
export class RemoteKeys {
  /** The last set that was fetched, however old. */
  current: KeySet | undefined = undefined;
  private fetchedAt = -Infinity;
  /** When the last fetch ended, if it failed. */
  private failedAt = -Infinity;
  private unknownKeyAt = -Infinity;
  private fetch: Fetch | undefined = undefined;
  private refreshTimer: Timer | undefined = undefined;
  private isUsed = false;

  private constructor(private readonly env: Environment) {}

  static of({ cluster, uri }: RemoteSource, env: Environment): RemoteKeys {
    const sets =
      setsByClient.get(env) ??
      new LRUCache({ maxSize: MAX_REMEMBERED_SETS, sizeCalculation: () => 1 });
    setsByClient.set(env, sets);
    const name = JSON.stringify([cluster, uri]);
    const keys = sets.get(name) ?? new RemoteKeys(env);
    sets.set(name, keys);
    return keys;
  }

  /** Starts a fetch if the keys are missing or expired. Gives whether they are. */
  refresh(source: RemoteSource): boolean {
    const isDue = this.isDue(source);
    if (isDue) this.startFetch(source);
    return isDue;
  }

  /** Gives a promise if the token should wait for a fetch before `current` judges it. */
  waitFor(token: Token, source: RemoteSource): Promise<void> | undefined {
    this.isUsed = true;
    const isDue = this.refresh(source);
    if (this.current?.hasKeyFor(token)) {
      // A server that is known to be down holds nobody up.
      return isDue && !this.isDown(source) ? this.fetch?.refreshWait : undefined;
    }
    // The issuer may have begun to sign with a new key.
    const now = this.env.clock.now();
    if (now >= this.unknownKeyAt + UNKNOWN_KEY_INTERVAL_MS && this.startFetch(source)) {
      this.unknownKeyAt = now;
    }
    return this.fetch?.fullWait;
  }

  private isDue({ cacheMs }: RemoteSource): boolean {
    return this.env.clock.now() >= this.fetchedAt + cacheMs;
  }

  /** An old failure says nothing of the server, which may since have withdrawn a key. */
  private isDown({ failedRefetchMs }: RemoteSource): boolean {
    return this.env.clock.now() < this.failedAt + failedRefetchMs + MAX_WAIT_MS;
  }

  /** Gives false if one is under way, or the last failed only just now. */
  private startFetch(source: RemoteSource): boolean {
    const { clock } = this.env;
    if (this.fetch || clock.now() < this.failedAt + source.failedRefetchMs) {
      return false;
    }
    const fetch: Fetch = (this.fetch = {});
    const done = this.fetchKeys(source).finally(() => (this.fetch = undefined));
    const limit = (wait: keyof Fetch, ms: number): void => {
      fetch[wait] = new Promise(resolve => {
        const end = (): void => resolve((fetch[wait] = undefined));
        const timer = clock.after(ms, end);
        void done.then(() => timer.cancel()).then(end);
      });
    };
    limit('fullWait', MAX_WAIT_MS);
    limit('refreshWait', REFRESH_WAIT_MS);
    return true;
  }

  private async fetchKeys(source: RemoteSource): Promise<void> {
    const { clock, log } = this.env;
    const subject = `The token keys from cluster ${quote(source.cluster)}`;
    try {
      this.current = keySetOf(await this.getWithRetries(source));
    } catch (error) {
      this.failedAt = clock.now();
      const effect = this.current ? 'the last ones stay in use' : 'tokens that need them fail';
      log.warn(`${subject} could not be fetched, so ${effect}: ${messageOf(error)}`, subject);
      return;
    }
    log.forget(subject);
    this.fetchedAt = clock.now();
    this.failedAt = -Infinity;
    if (source.fetchesAhead) this.scheduleRefresh(source);
  }

  /** Nothing says when a provider is removed, so refreshing stops once no token needs the keys. */
  private scheduleRefresh(source: RemoteSource): void {
    const delayMs = Math.max(source.cacheMs - REFRESH_AHEAD_MS, source.cacheMs / 2);
    this.refreshTimer?.cancel();
    this.refreshTimer = this.env.clock.after(delayMs, () => {
      if (this.isUsed) this.startFetch(source);
      this.isUsed = false;
    });
  }

  private async getWithRetries(source: RemoteSource): Promise<HttpServiceResponse | Error> {
    const backoff = new Backoff(source.backoff, this.env.random);
    for (let retries = 0; ; retries++) {
      const answer = await this.get(source);
      const isFinal = !(answer instanceof Error) && answer.status < 500;
      if (isFinal || retries >= source.retries) return answer;
      await new Promise<void>(resolve => this.env.clock.after(backoff.next(), resolve));
    }
  }

  private get({ cluster, uri, timeoutMs }: RemoteSource): Promise<HttpServiceResponse | Error> {
    const [, authority = '', target = ''] = HTTP_URI.exec(uri) ?? [];
    const request = {
      method: 'GET',
      authority,
      path: target.startsWith('/') ? target : `/${target}`,
      // Some issuers refuse a request that has no user agent.
      headers: new HeaderList(['user-agent', 'xds-mesh']),
      timeoutMs,
      maxResponseBytes: MAX_KEY_SET_BYTES,
    };
    return new Promise(resolve => servicesOf(this.env).http(cluster, request, resolve));
  }
}

function keySetOf(answer: HttpServiceResponse | Error): KeySet {
  if (answer instanceof Error) throw answer;
  const { status, headers, body } = answer;
  if (status !== 200) {
    const redirect = headers.get('location') ? ', and redirects are not followed' : '';
    throw new Error(`its response has status ${status}${redirect}`);
  }
  try {
    return new KeySet(headers.get('content-encoding') === 'gzip' ? unzip(body) : body);
  } catch (error) {
    throw new Error(`its response ${messageOf(error)}`);
  }
}

/** An object store sends a file as it was uploaded, whatever the request accepts. */
function unzip(body: Buffer): Buffer {
  try {
    return gunzipSync(body, { maxOutputLength: MAX_KEY_SET_BYTES });
  } catch {
    throw new Error(`is not gzip that unpacks to at most ${MAX_KEY_SET_BYTES} bytes`);
  }
}
