// HTTP/2 on Node's own client. undici 7 gives each request with a body a connection of its own,
// and answers a graceful GOAWAY by failing one request in flight and sending the others again.
import { Socket } from 'node:net';
import { Http1Sender } from '../http1/sender';
import type { Destination, Outgoing, ResponseHandler, Sender } from '../sender';
import { PooledSession, type Session } from './session';

type Queued = readonly [Outgoing, ResponseHandler];

/**
 * Opens another session only when the others are full. With `auto` it may fall back on HTTP/1.1.
 */
export class Http2Sender implements Sender {
  private readonly sessions = new Set<PooledSession>();
  private readonly queue = new Set<Queued>();
  private isConnecting = false;
  private http1: Http1Sender | undefined;
  /** What the server chose when it was last offered both. */
  private agreed: 'http1' | 'http2' | undefined;
  /** The connection on which it chose HTTP/1.1, until the pool takes it. */
  private spare: Socket | undefined;
  private closing: (() => void) | undefined;

  constructor(private readonly to: Destination) {}

  get multiplexes(): boolean {
    return this.to.settings.version === 'http2' || this.agreed === 'http2';
  }

  dispatch(request: Outgoing, handler: ResponseHandler): void {
    // Few servers take upgrades over HTTP/2.
    const prefersHttp1 = request.upgrade && this.to.settings.version === 'auto';
    if (prefersHttp1 || this.agreed === 'http1') return this.fallback().dispatch(request, handler);
    const pooled = this.queue.size === 0 ? this.withRoom() : undefined;
    if (pooled) return pooled.send(request, handler);
    const queued: Queued = [request, handler];
    this.queue.add(queued);
    handler.onRequestQueued(() => {
      if (this.queue.delete(queued)) this.flushSoon();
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
    for (const pooled of this.sessions) pooled.destroy(error);
  }

  private withRoom(): PooledSession | undefined {
    for (const pooled of this.sessions) if (pooled.hasRoom) return pooled;
    return undefined;
  }

  /** Flushes once whatever made the change has finished. */
  private flushSoon(): void {
    if (this.queue.size > 0 || this.closing) queueMicrotask(() => this.flush());
  }

  /** Sends what there is room for, and makes room for the rest. */
  private flush(): void {
    for (const queued of this.queue) {
      const pooled = this.withRoom();
      if (!pooled && this.agreed !== 'http1') return this.connect();
      this.queue.delete(queued);
      if (pooled) pooled.send(...queued);
      else this.fallback().dispatch(...queued);
    }
    if (!this.closing) return;
    for (const pooled of this.sessions) if (pooled.isOpen || !pooled.hasRequests) pooled.drain();
    if (this.sessions.size === 0) this.closing();
  }

  private connect(): void {
    const { version, maxConnectionsPerHost } = this.to.settings;
    const open = [...this.sessions].filter(pooled => pooled.isOpen);
    // A server that allows no streams for now would otherwise be dialled without end.
    const isBarred = open.some(({ maxActive }) => maxActive === 0);
    if (this.isConnecting || isBarred || open.length >= maxConnectionsPerHost) return;
    this.isConnecting = true;
    this.to.connect(version).then(
      opened => this.connected(opened),
      (error: Error) => {
        this.isConnecting = false;
        this.failQueue(error);
      },
    );
  }

  private connected(opened: Socket | Session): void {
    this.isConnecting = false;
    this.agreed = opened instanceof Socket ? 'http1' : 'http2';
    if (opened instanceof Socket) {
      if (this.queue.size > 0) this.spare = opened;
      else opened.destroy();
      return this.flush();
    }
    if (!opened.isOpen) {
      opened.destroy();
      return this.failQueue(closedUnused());
    }
    this.sessions.add(new PooledSession(opened, this.to, pooled => this.changed(pooled)));
    this.flush();
  }

  private changed(pooled: PooledSession): void {
    if (pooled.isClosed && this.sessions.delete(pooled) && pooled.maxActive === 0) {
      // Otherwise a server that allows no streams, and then hangs up, would be dialled without end.
      this.failQueue(closedUnused());
    }
    this.flushSoon();
  }

  private failQueue(error: Error): void {
    const queued = [...this.queue];
    this.queue.clear();
    for (const [, handler] of queued) handler.onResponseError(error);
    this.flush();
  }

  private fallback(): Http1Sender {
    const connect = (): Promise<Socket> => {
      const { spare } = this;
      this.spare = undefined;
      return spare && !spare.destroyed ? Promise.resolve(spare) : this.to.connect('http1');
    };
    return (this.http1 ??= new Http1Sender({ ...this.to, connect }));
  }
}

function closedUnused(): Error {
  return new Error('the server closed the connection before it took a request');
}
