// HTTP/2 on Node's own client. undici 7 gives each request with a body a connection of its own,
// and answers a graceful GOAWAY by failing one request in flight and sending the others again.
import type { ClientHttp2Session } from 'node:http2';
import type { Socket } from 'node:net';
import type { Clock, Timer } from '../../../util/clock';
import { Http1Sender } from '../http1';
import type { PoolSettings } from '../leaf';
import { isSocket } from '../link';
import type { Connect, Link, Outgoing, ResponseHandler, Sender } from '../sender';
import { StreamExchange } from './exchange';

interface Destination {
  readonly address: string;
  readonly scheme: string;
  readonly settings: PoolSettings;
  readonly connect: Connect;
}

interface Pooled {
  readonly session: ClientHttp2Session;
  /** How many more requests it may be given. */
  left: number;
  active: number;
  maxActive: number;
  idle: Timer | undefined;
}

type Queued = readonly [Outgoing, ResponseHandler];

/** Envoy's defaults. The last leaves stream ids to spare. */
const IDLE_MS = 3_600_000;
const MAX_STREAMS = 1024;
const MAX_REQUESTS = 2 ** 29;

/**
 * Opens another session only when the others are full. With `auto` it may fall back on HTTP/1.1.
 */
export class Http2Sender implements Sender {
  private readonly sessions = new Set<Pooled>();
  private readonly queue = new Set<Queued>();
  private isConnecting = false;
  private http1: Http1Sender | undefined;
  /** What the server chose when it was last offered both. */
  private agreed: 'http1' | 'http2' | undefined;
  /** The connection on which it chose HTTP/1.1, until the pool takes it. */
  private spare: Socket | undefined;
  private closing: (() => void) | undefined;

  constructor(
    private readonly to: Destination,
    private readonly clock: Clock,
  ) {}

  get multiplexes(): boolean {
    return this.to.settings.version === 'http2' || this.agreed === 'http2';
  }

  dispatch(request: Outgoing, handler: ResponseHandler): void {
    // Few servers take upgrades over HTTP/2.
    const prefersHttp1 = request.upgrade && this.to.settings.version === 'auto';
    if (prefersHttp1 || this.agreed === 'http1') return this.fallback().dispatch(request, handler);
    const pooled = this.queue.size === 0 ? this.withRoom() : undefined;
    if (pooled) return this.send(pooled, request, handler);
    const queued: Queued = [request, handler];
    this.queue.add(queued);
    handler.onRequestQueued?.(() => {
      if (this.queue.delete(queued) && this.closing) queueMicrotask(() => this.flush());
    });
    this.flush();
  }

  async close(): Promise<void> {
    await new Promise<void>(resolve => {
      this.closing = resolve;
      this.flush();
    });
    await this.http1?.close();
    this.spare?.destroy();
  }

  destroy(error: Error): void {
    this.failQueue(error);
    this.http1?.destroy(error);
    for (const { session } of this.sessions) session.destroy(error);
  }

  private withRoom(): Pooled | undefined {
    for (const pooled of this.sessions) {
      if (isOpen(pooled) && pooled.active < pooled.maxActive) return pooled;
    }
    return undefined;
  }

  /** Sends what there is room for, and makes room for the rest. */
  private flush(): void {
    for (const queued of this.queue) {
      const pooled = this.withRoom();
      if (!pooled && this.agreed !== 'http1') return this.connect();
      this.queue.delete(queued);
      if (pooled) this.send(pooled, ...queued);
      else this.fallback().dispatch(...queued);
    }
    if (!this.closing) return;
    const all = [...this.sessions];
    for (const { session, active } of all) if (active === 0) session.destroy();
    if (all.every(({ active }) => active === 0)) this.closing();
  }

  private connect(): void {
    const { version, maxConnections = Infinity } = this.to.settings;
    const open = [...this.sessions].filter(isOpen);
    // A server that allows no streams for now would otherwise be dialled without end.
    const isBarred = open.some(({ maxActive }) => maxActive === 0);
    if (this.isConnecting || isBarred || open.length >= maxConnections) return;
    this.isConnecting = true;
    this.to.connect(version).then(
      link => this.connected(link),
      (error: Error) => {
        this.isConnecting = false;
        this.failQueue(error);
      },
    );
  }

  private connected(link: Link): void {
    this.isConnecting = false;
    this.agreed = isSocket(link) ? 'http1' : 'http2';
    if (isSocket(link)) {
      if (this.queue.size > 0) this.spare = link;
      else link.destroy();
      return this.flush();
    }
    const { maxRequestsPerConnection: left = MAX_REQUESTS, maxConcurrentStreams = MAX_STREAMS } =
      this.to.settings;
    const pooled: Pooled = { session: link, left, active: 0, maxActive: 0, idle: undefined };
    if (!isOpen(pooled)) return this.failQueue(new Error('the server closed the connection'));
    const readSettings = (): void => {
      const allowed = link.remoteSettings.maxConcurrentStreams ?? Infinity;
      pooled.maxActive = Math.min(allowed, maxConcurrentStreams);
      this.flush();
    };
    this.sessions.add(pooled);
    link.on('remoteSettings', readSettings);
    // Node marks it closed once the listeners have run.
    link.on('goaway', () => queueMicrotask(() => this.flush()));
    link.once('close', () => {
      pooled.idle?.cancel();
      this.sessions.delete(pooled);
      this.flush();
    });
    this.rest(pooled);
    readSettings();
  }

  private send(pooled: Pooled, request: Outgoing, handler: ResponseHandler): void {
    pooled.left--;
    if (pooled.active++ === 0) {
      pooled.idle?.cancel();
      pooled.session.ref();
    }
    new StreamExchange(request, handler).start(pooled.session, this.to.scheme, () => {
      if (--pooled.active === 0) this.rest(pooled);
      if (this.queue.size > 0 || this.closing) queueMicrotask(() => this.flush());
    });
  }

  private rest(pooled: Pooled): void {
    const { session, left } = pooled;
    const { idleTimeoutMs = IDLE_MS } = this.to.settings;
    if (session.destroyed) return;
    session.unref();
    if (left === 0) session.close();
    else if (idleTimeoutMs) pooled.idle = this.clock.after(idleTimeoutMs, () => session.close());
  }

  private failQueue(error: Error): void {
    const queued = [...this.queue];
    this.queue.clear();
    for (const [, handler] of queued) handler.onResponseError(error);
    this.flush();
  }

  private fallback(): Http1Sender {
    const { address, settings, connect } = this.to;
    return (this.http1 ??= new Http1Sender(address, settings, () => {
      const { spare } = this;
      this.spare = undefined;
      return spare && !spare.destroyed ? Promise.resolve(spare) : connect('http1');
    }));
  }
}

function isOpen({ session, left }: Pooled): boolean {
  return left > 0 && !session.closed && !session.destroyed;
}
