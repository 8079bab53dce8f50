import type { IssuedCertificate } from '../../resources/model/tls';
import type { TlsMaterial } from '../../security/certificates';
import { Backoff } from '../../util/backoff';
import { holdProcess, type Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { messageOf, XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { IdentityConfig } from '../config';
import {
  type Anchors,
  type Certifier,
  certify,
  linkerdContexts,
  parseAnchors,
  verify,
} from './certify';
import type { SigningRequest } from './request';

export type Credentials = TlsMaterial;

interface IdentityDump {
  readonly name: string;
  readonly state: 'pending' | 'ready' | 'failed' | 'expired' | 'closed';
  readonly expiresAt?: string | undefined;
  /** Why the last attempt to get a certificate failed, if it did. */
  readonly error?: string | undefined;
}

/** How long calls wait for the first certificate, once it has been asked for. */
const FIRST_WAIT_MS = 2000;
/** The share of a certificate's remaining life after which the next is asked for. */
const RENEW_AFTER = 0.7;
const FIRST_RETRY_MS = 100;

/** This workload's key and certificate, which is asked for at once and renewed until `close`. */
export class Identity implements IssuedCertificate {
  readonly name: string;
  isSettled = false;
  readonly #anchors: Anchors;
  readonly #backoff: Backoff;
  readonly #listeners = new Set<() => void>();
  #request: SigningRequest | undefined;
  #credentials: Credentials | undefined;
  /** When the last certificate expires, by the calendar and by `env.clock`. */
  #end: { readonly date: number; readonly time: number } | undefined;
  #failure: string | undefined;
  #error: XdsError | undefined;
  #settling: Promise<void> | undefined;
  #next: Timer | undefined;
  #expiry: Timer | undefined;
  #closed = false;

  constructor(
    private readonly settings: IdentityConfig,
    private readonly controller: () => Certifier,
    private readonly env: Environment,
  ) {
    this.name = settings.name;
    this.#anchors = parseAnchors(settings.trustAnchors);
    const maxMs = Math.max(settings.minRefreshMs, FIRST_RETRY_MS);
    this.#backoff = new Backoff({ initialMs: FIRST_RETRY_MS, maxMs, multiplier: 2 }, env.random);
    queueMicrotask(() => void this.renew());
  }

  /** The key and chain, as the same object until they are renewed, or why there are none. */
  current(): Credentials | XdsError {
    // A machine that was suspended finds its timers late.
    if (this.#credentials && this.#end && this.#end.date <= Date.now()) {
      this.#credentials = this.#error = undefined;
      this.#next?.cancel();
      if (this.#next) this.#next = this.env.clock.after(0, () => void this.renew());
      queueMicrotask(() => this.expire());
    }
    return this.#credentials ?? (this.#error ??= this.whyNone());
  }

  settled(): Promise<void> {
    if (this.isSettled) return Promise.resolve();
    return (this.#settling ??= new Promise(resolve => {
      const stop = this.onChange(() => (stop(), resolve()));
    }));
  }

  /** Waits through failures. Rejects with the reason for them if `signal` aborts, or on `close`. */
  whenReady(signal?: AbortSignal): Promise<void> {
    return new Promise((resolve, reject) => {
      const check = (): void => {
        const current = this.current();
        const isMissing = current instanceof XdsError;
        if (isMissing && !this.#closed && !signal?.aborted) return;
        hold.cancel();
        stop();
        signal?.removeEventListener('abort', check);
        if (isMissing) reject(current);
        else resolve();
      };
      const hold = holdProcess();
      const stop = this.onChange(check);
      signal?.addEventListener('abort', check);
      check();
    });
  }

  onChange(listener: () => void): () => void {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  describe(): IdentityDump {
    const lacking = this.#end ? 'expired' : this.#failure ? 'failed' : 'pending';
    const state = this.current() instanceof XdsError ? lacking : 'ready';
    return {
      name: this.name,
      state: this.#closed ? 'closed' : state,
      expiresAt: this.#end && new Date(this.#end.date).toJSON(),
      error: this.#failure,
    };
  }

  /** The certificate serves until it expires, for whatever is still finishing. */
  close(): void {
    this.#closed = true;
    this.#next?.cancel();
    this.#next = undefined;
    this.#expiry?.cancel();
    this.changed();
  }

  private async renew(): Promise<void> {
    const { clock, log } = this.env;
    this.#next = undefined;
    try {
      await this.obtain();
      if (this.#failure) log.forget(this.#failure);
      this.#failure = undefined;
      this.#backoff.reset();
    } catch (error) {
      if (this.#closed) return;
      this.#failure = messageOf(error);
      const verb = this.#end ? 'renew the' : 'get a';
      log.warn(
        `Could not ${verb} certificate for ${quote(this.name)}: ${this.#failure}`,
        this.#failure,
      );
    }
    if (this.#closed) return;
    this.#next = clock.after(this.delayMs(), () => void this.renew());
    this.changed();
  }

  private async obtain(): Promise<void> {
    const { name } = this;
    const { clock } = this.env;
    const { createRequest } = require('./request') as typeof import('./request');
    const { key, csr } = (this.#request ??= await createRequest(name));
    if (this.#closed) return;
    if (!this.isSettled) {
      // The wait begins only here, since a process short of CPU spends that long loading its code.
      const wait = clock.after(FIRST_WAIT_MS, () => this.isSettled || this.changed());
      void this.settled().then(() => wait.cancel());
    }
    const issued = await certify(this.controller(), this.settings, csr);
    if (this.#closed) return;
    const own = verify(issued, { name, key, anchors: this.#anchors });
    const { context, options } = linkerdContexts().get(own, this.#anchors);
    const material = { context, options, checksNames: false, checkPeer: () => undefined };
    this.#credentials = Object.defineProperty(material, 'options', { enumerable: false });
    const lifeMs = own.expiresAt - Date.now();
    this.#end = { date: own.expiresAt, time: clock.now() + lifeMs };
    this.#expiry?.cancel();
    this.#expiry = clock.after(lifeMs, () => {
      this.#credentials = undefined;
      this.expire();
    });
  }

  /** With nothing to serve, the first retries come sooner than the shortest refresh. */
  private delayMs(): number {
    if (!this.#credentials || !this.#end) return this.#backoff.next();
    const { minRefreshMs, maxRefreshMs } = this.settings;
    const share = RENEW_AFTER * (this.#end.time - this.env.clock.now());
    return Math.max(Math.min(share, maxRefreshMs), minRefreshMs, FIRST_RETRY_MS);
  }

  private expire(): void {
    if (this.#credentials) return;
    this.env.log.warn(`Mutual TLS has stopped: ${this.whyNone().message}`);
    this.changed();
  }

  private whyNone(): XdsError {
    const name = quote(this.name);
    const why = this.#closed ? 'the client is closed' : this.#failure;
    const problem = this.#end
      ? `our certificate for ${name} expired at ${new Date(this.#end.date).toJSON()}, and has not been renewed`
      : `we have no certificate for ${name}`;
    const cause = why ?? (this.#end ? '' : 'the identity controller has not answered yet');
    return new XdsError('CERTIFICATE_UNAVAILABLE', cause ? `${problem}: ${cause}` : problem);
  }

  private changed(): void {
    this.isSettled = true;
    this.#error = undefined;
    for (const listener of [...this.#listeners]) {
      try {
        if (this.#listeners.has(listener)) listener();
      } catch (error) {
        this.env.log.warn(`A change of certificate could not be applied: ${messageOf(error)}`);
      }
    }
  }
}
