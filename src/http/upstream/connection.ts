import { setMaxListeners } from 'node:events';
import type { Socket } from 'node:net';
import type { Dispatcher } from 'undici';
import type { Connection, ConnectionListener } from '../../lb/transport';
import type { Endpoint, Locality } from '../../resources/model/clusters';
import { Backoff } from '../../util/backoff';
import { holdProcess, type Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { messageOf, XdsError } from '../../util/errors';
import type { Dialer, DialerFactory } from './dialer';
import { cannotConnect } from './failures';
import { Http1Sender } from './http1';
import type { Leaf, PoolSettings } from './leaf';
import type { Connect, Outgoing, Sender, Senders } from './sender';

export interface ConnectionOwner {
  readonly env: Environment;
  readonly dialerFor: DialerFactory;
  readonly senders: Senders;
}

/** A sender, and what it was made under. */
interface Current {
  readonly sender: Sender;
  readonly settings: PoolSettings;
  readonly credentials: object | undefined;
  readonly abort: AbortController;
}

/** Short, because an endpoint that is back gets no request until a probe has found that out. */
const PROBING = { initialMs: 100, maxMs: 2000, multiplier: 1.6 };
const VERSIONS = { http1: ['http/1.1'], http2: ['h2'], auto: ['h2', 'http/1.1'] };

/** Those that were down when the engine let go of them, and must not come back as usable. */
const leftDown = new WeakSet<Endpoint>();

/**
 * An endpoint's connections, which are made as requests need them. It counts as ready until one
 * cannot be made, and is then probed until one can.
 */
export class HttpConnection implements Connection {
  private dialer: Dialer | undefined;
  private current: Current | undefined;
  private draining: Promise<unknown> | undefined;
  /** Set while it is down. */
  private probing: { backoff: Backoff; abort: AbortController; timer?: Timer } | undefined;
  private closed = false;

  constructor(
    private readonly endpoint: Endpoint,
    private readonly locality: Locality,
    readonly leaf: Leaf,
    private readonly listener: ConnectionListener,
    private readonly owner: ConnectionOwner,
  ) {}

  get multiplexes(): boolean {
    return this.current?.sender.multiplexes ?? this.leaf.settings.version === 'http2';
  }

  /** `handler` is of undici's new kind. */
  dispatch(request: Outgoing, handler: Dispatcher.DispatchHandler): void {
    const { current } = this;
    const isCurrent =
      current?.settings === this.leaf.settings && current.credentials === this.dialer?.credentials;
    (isCurrent ? current.sender : this.renew()).dispatch(request, handler);
    // The endpoint went between the pick and now.
    if (this.closed) this.release();
  }

  connect(): void {
    if (this.probing) return;
    if (leftDown.delete(this.endpoint)) this.probe(0);
    else this.listener.report('ready');
  }

  close(): void {
    this.closed = true;
    if (this.probing) leftDown.add(this.endpoint);
    this.stopProbing();
    this.release();
  }

  private release(): void {
    const { dialer } = this;
    this.drain();
    this.dialer = undefined;
    // A request in flight may still be waiting for its connection.
    if (dialer) void Promise.resolve(this.draining).then(() => dialer.close());
  }

  private drain(): void {
    if (!this.current) return;
    const drained = this.owner.senders.drain(this.current.sender, this.current.abort);
    this.draining = Promise.all([this.draining, drained]).then(() => undefined);
    this.current = undefined;
  }

  private renew(): Sender {
    this.drain();
    const { settings } = this.leaf;
    const dialer = this.openDialer();
    const abort = new AbortController();
    setMaxListeners(0, abort.signal);
    const connect: Connect = async versions => {
      const hold = holdProcess();
      try {
        return (await this.dial(dialer, versions, abort.signal)).ref();
      } catch (error) {
        if (!abort.signal.aborted) this.failed(error);
        throw cannotConnect(this.leaf.cluster.name, this.endpoint.address, error);
      } finally {
        hold.cancel();
      }
    };
    const sender = this.createSender(settings, dialer, connect);
    this.current = { sender, settings, credentials: dialer.credentials, abort };
    return sender;
  }

  private createSender(settings: PoolSettings, _: Dialer, connect: Connect): Sender {
    return new Http1Sender(this.endpoint.address, settings, connect);
  }

  private openDialer(): Dialer {
    return (this.dialer ??= this.owner.dialerFor(this.endpoint, this.leaf.cluster, this.locality));
  }

  private async dial(
    dialer: Dialer,
    versions: readonly string[],
    wanted: AbortSignal,
  ): Promise<Socket> {
    const ms = this.leaf.cluster.connectTimeoutMs;
    const abort = new AbortController();
    const unwanted = (): void => abort.abort(wanted.reason);
    const timer = this.owner.env.clock.after(ms, () =>
      abort.abort(new Error(`no answer in ${ms / 1000} s`)),
    );
    wanted.addEventListener('abort', unwanted);
    try {
      wanted.throwIfAborted();
      return await dialer.dial({ versions, signal: abort.signal });
    } finally {
      timer.cancel();
      wanted.removeEventListener('abort', unwanted);
    }
  }

  private failed(error: unknown): void {
    if (this.closed) return;
    if (!this.probing) this.probe();
    this.listener.report('failed', error instanceof XdsError ? error : messageOf(error));
  }

  private probe(delayMs?: number): void {
    const { clock, random } = this.owner.env;
    const probing = (this.probing ??= {
      backoff: new Backoff(PROBING, random),
      abort: new AbortController(),
    });
    const { signal } = probing.abort;
    const run = (): void => {
      this.dial(this.openDialer(), VERSIONS[this.leaf.settings.version], signal).then(
        socket => {
          socket.destroySoon();
          if (signal.aborted) return;
          this.stopProbing();
          this.listener.report('ready');
        },
        (error: unknown) => {
          if (signal.aborted) return;
          this.probe();
          this.failed(error);
        },
      );
    };
    if (delayMs === 0) run();
    else probing.timer = clock.after(probing.backoff.next(), run);
  }

  private stopProbing(): void {
    this.probing?.timer?.cancel();
    this.probing?.abort.abort();
    this.probing = undefined;
  }
}
