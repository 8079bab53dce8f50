import { setMaxListeners } from 'node:events';
import type { Connection, ConnectionListener } from '../../lb/transport';
import type { Endpoint, HttpProtocol, Locality } from '../../resources/model/clusters';
import { holdProcess } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { messageOf, XdsError } from '../../util/errors';
import type { Dialer, DialerFactory } from './dialer';
import { cannotConnect, excuse, isExcused } from './failures';
import { Http1Sender } from './http1';
import { Http2Sender } from './http2/sender';
import type { Leaf, PoolSettings } from './leaf';
import { isSocket, type LinkRequest, openLink } from './link';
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

/** A caller chooses its request's name, so only those used last keep their connections. */
const MAX_NAMES = 64;

/** Those that were down when the engine let go of them, and must not come back as usable. */
const leftDown = new WeakSet<Endpoint>();

/**
 * An endpoint's connections, which are made as requests need them. It counts as ready until one
 * cannot be made, and is then probed until one can.
 */
export class HttpConnection implements Connection {
  private dialer: Dialer | undefined;
  /** By the name that their handshakes carry, if any, with the last used at the end. */
  private readonly current = new Map<string | undefined, Current>();
  private last: Sender | undefined;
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
    return this.last?.multiplexes ?? this.leaf.settings.version === 'http2';
  }

  dispatch(request: Outgoing, handler: ResponseHandler): void {
    const dialer = this.openDialer();
    const name = dialer.requestName?.(request.headersAsRouted ?? request.headers);
    this.last = this.senderFor(dialer, name);
    this.last.dispatch(request, handler);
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
    this.drainAll();
    this.dialer = undefined;
    // A request in flight may still be waiting for its connection.
    if (dialer) void Promise.resolve(this.draining).then(() => dialer.close());
  }

  private drainAll(): void {
    for (const name of this.current.keys()) this.drain(name);
  }

  private drain(name: string | undefined): void {
    const current = this.current.get(name);
    if (!current) return;
    const drained = this.owner.senders.drain(current.sender, current.abort);
    this.draining = Promise.all([this.draining, drained]).then(() => undefined);
    this.current.delete(name);
    this.last = undefined;
  }

  private senderFor(dialer: Dialer, name: string | undefined): Sender {
    const { current } = this;
    const found = current.get(name);
    if (found?.settings === this.leaf.settings && found.credentials === dialer.credentials) {
      if (current.size > 1 && current.delete(name)) current.set(name, found);
      return found.sender;
    }
    // What has changed for this name has changed for the others.
    if (found) this.drainAll();
    else if (current.size >= MAX_NAMES) this.drain(current.keys().next().value);
    return this.newSender(dialer, name);
  }

  private newSender(dialer: Dialer, requestName: string | undefined): Sender {
    const { settings } = this.leaf;
    const abort = new AbortController();
    setMaxListeners(0, abort.signal);
    const connect = ((version: HttpProtocol['version']) =>
      this.openForRequests(dialer, { version, requestName, wanted: abort.signal })) as Connect;
    const { address, http2Keepalive = settings.http2Keepalive } = this.endpoint;
    const sender = new (settings.version === 'http1' ? Http1Sender : Http2Sender)({
      address,
      scheme: dialer.scheme,
      settings: { ...settings, http2Keepalive },
      connect,
      env: this.owner.env,
    });
    this.current.set(requestName, { sender, settings, credentials: dialer.credentials, abort });
    return sender;
  }

  private openDialer(): Dialer {
    return (this.dialer ??= this.owner.dialerFor(this.endpoint, this.leaf.cluster, this.locality));
  }

  private open(dialer: Dialer, request: LinkRequest): Promise<Link> {
    return openLink(dialer, request, this.leaf, this.owner.env.clock);
  }

  private async openForRequests(dialer: Dialer, request: LinkRequest): Promise<Link> {
    const fail = (error: unknown): XdsError => {
      if (isAboutName(dialer, error)) excuse(error);
      if (!request.wanted.aborted) this.failed(error);
      return cannotConnect(this.leaf.cluster.name, this.endpoint.address, error);
    };
    const hold = holdProcess();
    try {
      const link = await this.open(dialer, request);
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
    if (this.closed || isExcused(error)) return;
    this.probe('soon');
    this.listener.report('failed', error instanceof XdsError ? error : messageOf(error));
  }

  private async reach(wanted: AbortSignal): Promise<void> {
    const dialer = this.openDialer();
    try {
      (await this.open(dialer, { version: this.leaf.settings.version, wanted })).destroy();
    } catch (error) {
      if (!isAboutName(dialer, error)) throw error;
    }
  }

  private probe(when: 'now' | 'soon'): void {
    this.prober ??= new Prober(
      {
        reach: wanted => this.reach(wanted),
        failed: error => this.failed(error),
        recovered: () => {
          // It may have come back speaking another version.
          if (this.leaf.settings.version === 'auto') this.drainAll();
          this.listener.report('ready');
        },
      },
      this.owner.env,
    );
    this.prober.start(when);
  }
}

/** Where callers choose the name, one that the endpoint lacks must not take it out for the others. */
function isAboutName(dialer: Dialer, error: unknown): error is XdsError {
  return !!dialer.requestName && error instanceof XdsError && error.code === 'HANDSHAKE_FAILED';
}
