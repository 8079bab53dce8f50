// A workload's own certificate, which a mesh's authority issues and renews while the process runs.
import type { IssuedCertificate } from '../../resources/model/tls';
import { Backoff } from '../../util/backoff';
import { holdProcess, type Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { messageOf, XdsError } from '../../util/errors';
import { quote } from '../../util/text';

/** What differs between meshes. `Credentials` is whatever one needs of a key and its chain. */
export interface Issuer<Credentials> {
  /** Whom the certificates are for. */
  readonly name: string;
  /** It reads like "the identity controller". */
  readonly description: string;
  /** The longest pause between attempts that fail. */
  readonly maxRetryMs: number;
  /** Makes one attempt. `expiresAt` is in milliseconds since 1970. */
  issue(): Promise<{ readonly credentials: Credentials; readonly expiresAt: number }>;
  /** How long to wait before the next attempt while a certificate serves. Unset, it backs off. */
  renewalDelayMs(remainingMs: number, hasFailed: boolean): number | undefined;
}

interface IdentityDump {
  readonly name: string;
  readonly state: 'pending' | 'ready' | 'failed' | 'expired' | 'closed';
  readonly expiresAt?: string | undefined;
  /** Why the last attempt to get a certificate failed, if it did. */
  readonly error?: string | undefined;
}

/** How long calls wait for the first certificate, once it has been asked for. */
const FIRST_WAIT_MS = 2000;
const FIRST_RETRY_MS = 100;

/** This workload's key and certificate, which is asked for at once and renewed until `close`. */
export class Identity<Credentials extends object> implements IssuedCertificate {
  readonly name: string;
  isSettled = false;
  readonly #backoff: Backoff;
  readonly #listeners = new Set<() => void>();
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
    private readonly issuer: Issuer<Credentials>,
    private readonly env: Environment,
  ) {
    this.name = issuer.name;
    const maxMs = Math.max(issuer.maxRetryMs, FIRST_RETRY_MS);
    this.#backoff = new Backoff({ initialMs: FIRST_RETRY_MS, maxMs, multiplier: 2 }, env.random);
    queueMicrotask(() => void this.renew());
  }

  /** The key and chain, as the same object until they are renewed, or why there are none. */
  current(): Credentials | XdsError {
    // A machine that was suspended finds its timers late.
    if (this.#credentials && this.#end && this.#end.date <= Date.now()) {
      this.#credentials = this.#error = undefined;
      this.renewSoon();
      queueMicrotask(() => this.expire());
    }
    return this.#credentials ?? (this.#error ??= this.whyNone());
  }

  /** Whether an attempt to get a certificate is under way. */
  get isAsking(): boolean {
    return !this.#next && !this.#closed;
  }

  /** Brings the next attempt forward, unless one is under way. */
  renewSoon(): void {
    if (!this.#next) return;
    this.#next.cancel();
    this.#next = undefined;
    queueMicrotask(() => void this.renew());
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
    if (this.#closed) return;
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
    const { clock } = this.env;
    const issuing = this.issuer.issue();
    if (!this.isSettled) {
      // The wait begins only here, since a process short of CPU spends that long loading its code.
      const wait = clock.after(FIRST_WAIT_MS, () => this.isSettled || this.changed());
      void this.settled().then(() => wait.cancel());
    }
    const { credentials, expiresAt } = await issuing;
    if (this.#closed) return;
    this.#credentials = credentials;
    const lifeMs = expiresAt - Date.now();
    this.#end = { date: expiresAt, time: clock.now() + lifeMs };
    this.#expiry?.cancel();
    this.#expiry = clock.after(lifeMs, () => {
      this.#credentials = undefined;
      this.expire();
    });
  }

  /** With nothing to serve, the first retries come sooner than the shortest refresh. */
  private delayMs(): number {
    if (!this.#credentials || !this.#end) return this.#backoff.next();
    const remainingMs = this.#end.time - this.env.clock.now();
    const delayMs = this.issuer.renewalDelayMs(remainingMs, this.#failure !== undefined);
    return Math.max(delayMs ?? this.#backoff.next(), FIRST_RETRY_MS);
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
    const cause = why ?? (this.#end ? '' : `${this.issuer.description} has not answered yet`);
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
