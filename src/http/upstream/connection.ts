import { setMaxListeners } from 'node:events';
import type { Connection, ConnectionListener } from '../../lb/transport';
import type { Endpoint, HttpProtocol, Locality } from '../../resources/model/clusters';
import { holdProcess } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { messageOf, XdsError } from '../../util/errors';
import type { Dialer, DialerFactory } from './dialer';
import { cannotConnect, isShortage } from './failures';
import { Http1Sender } from './http1';
import { Http2Sender } from './http2/sender';
import type { Leaf, PoolSettings } from './leaf';
import { isSocket, openLink } from './link';
import { Prober } from './prober';
import type { Connect, Link, Outgoing, ResponseHandler, Sender, Senders } from './sender';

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
  private prober: Prober | undefined;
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

  dispatch(request: Outgoing, handler: ResponseHandler): void {
    const { current } = this;
    const isCurrent =
      current?.settings === this.leaf.settings && current.credentials === this.dialer?.credentials;
    (isCurrent ? current.sender : this.renew()).dispatch(request, handler);
    // The endpoint went between the pick and now.
    if (this.closed) this.release();
  }

  connect(): void {
    if (this.prober?.isRunning) return;
    if (leftDown.delete(this.endpoint)) this.probe('now');
    else this.listener.report('ready');
  }

  close(): void {
    this.closed = true;
    if (this.prober?.isRunning) leftDown.add(this.endpoint);
    this.prober?.stop();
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
    const connect = ((version: HttpProtocol['version']) =>
      this.openForRequests(dialer, version, abort.signal)) as Connect;
    const { address, http2Keepalive = settings.http2Keepalive } = this.endpoint;
    const sender = new (settings.version === 'http1' ? Http1Sender : Http2Sender)({
      address,
      scheme: dialer.scheme,
      settings: { ...settings, http2Keepalive },
      connect,
      env: this.owner.env,
    });
    this.current = { sender, settings, credentials: dialer.credentials, abort };
    return sender;
  }

  private openDialer(): Dialer {
    return (this.dialer ??= this.owner.dialerFor(this.endpoint, this.leaf.cluster, this.locality));
  }

  private open(
    dialer: Dialer,
    version: HttpProtocol['version'],
    wanted: AbortSignal,
  ): Promise<Link> {
    const { settings, cluster } = this.leaf;
    const timeoutMs = cluster.connectTimeoutMs;
    return openLink(dialer, { version, settings, timeoutMs, wanted }, this.owner.env.clock);
  }

  private async openForRequests(
    dialer: Dialer,
    version: HttpProtocol['version'],
    wanted: AbortSignal,
  ): Promise<Link> {
    const fail = (error: unknown): XdsError => {
      if (!wanted.aborted) this.failed(error);
      return cannotConnect(this.leaf.cluster.name, this.endpoint.address, error);
    };
    const hold = holdProcess();
    try {
      const link = await this.open(dialer, version, wanted);
      if (dialer.refusal && isSocket(link)) {
        // Before undici's own listener, which fails the request.
        link.once('error', error => {
          const refusal = link.bytesRead === 0 && dialer.refusal?.(error);
          if (!refusal) return;
          fail(refusal);
          // Or the request would hear only of the hang-up that follows.
          link.destroy();
        });
      }
      return link;
    } catch (error) {
      throw fail(error);
    } finally {
      hold.cancel();
    }
  }

  private failed(error: unknown): void {
    if (this.closed || isShortage(error)) return;
    this.probe('soon');
    this.listener.report('failed', error instanceof XdsError ? error : messageOf(error));
  }

  private probe(when: 'now' | 'soon'): void {
    this.prober ??= new Prober(
      {
        open: wanted => this.open(this.openDialer(), this.leaf.settings.version, wanted),
        failed: error => this.failed(error),
        recovered: () => {
          // It may have come back speaking another version.
          if (this.current?.settings.version === 'auto') this.drain();
          this.listener.report('ready');
        },
      },
      this.owner.env,
    );
    this.prober.start(when);
  }
}
