import { Keepalive } from '../../../security/dial/keepalive';
import type { Timer } from '../../../util/clock';
import { MalformedResponse, TurnedAway } from '../failures';
import type { Destination, Outgoing, ResponseHandler } from '../sender';
import { type ExchangeOwner, StreamExchange } from './exchange';
import type { Session } from './session';

/** Envoy's defaults. The last leaves stream ids to spare. */
const IDLE_MS = 3_600_000;
const MAX_STREAMS = 1024;
const MAX_REQUESTS = 2 ** 29;

/** A session with its requests. It closes once it has none, and may take no more. */
export class PooledSession implements ExchangeOwner {
  /** How many requests it may have at a time. */
  maxActive = 0;
  isClosed = false;
  private readonly exchanges = new Set<StreamExchange>();
  /** How many more requests it may be given. */
  private left: number;
  private idle: Timer | undefined;
  private readonly expiry: Timer | undefined;
  private readonly keepalive: Keepalive | undefined;

  /** `changed` is called when it may have gained or lost room. */
  constructor(
    readonly session: Session,
    readonly to: Destination,
    private readonly changed: (pooled: PooledSession) => void,
  ) {
    const { http2 } = session;
    const { maxConnectionDurationMs: maxMs, http2Keepalive, ...limits } = to.settings;
    session.onProtocolError = () =>
      this.fail(new MalformedResponse('the server broke the rules of HTTP/2'));
    this.left = limits.maxRequestsPerConnection ?? MAX_REQUESTS;
    this.expiry = maxMs ? to.env.clock.after(maxMs, () => this.drain()) : undefined;
    this.keepalive =
      http2Keepalive && new Keepalive(http2, http2Keepalive, to.env, () => this.hasRequests);
    const readSettings = (): void => {
      const allowed = http2.remoteSettings.maxConcurrentStreams ?? Infinity;
      this.maxActive = Math.min(allowed, limits.maxConcurrentStreams ?? MAX_STREAMS);
      changed(this);
    };
    http2.on('remoteSettings', readSettings);
    http2.on('goaway', () => this.drain());
    http2.once('close', () => this.close());
    readSettings();
    this.rest();
  }

  get isOpen(): boolean {
    return this.left > 0 && this.session.isOpen;
  }

  get hasRoom(): boolean {
    return this.exchanges.size < this.maxActive && this.isOpen;
  }

  get hasRequests(): boolean {
    return this.exchanges.size > 0;
  }

  send(request: Outgoing, handler: ResponseHandler): void {
    this.left--;
    if (!this.hasRequests) {
      this.idle?.cancel();
      this.session.socket.ref();
    }
    this.keepalive?.requesting();
    const exchange = new StreamExchange(request, handler, this);
    this.exchanges.add(exchange);
    exchange.start();
  }

  release(exchange: StreamExchange): void {
    if (!this.exchanges.delete(exchange)) return;
    if (!this.hasRequests) this.rest();
    this.changed(this);
  }

  /** It takes no new request. */
  drain(): void {
    this.left = 0;
    if (!this.hasRequests) this.close();
    this.changed(this);
  }

  /** Requests that have not left yet can go over another connection. */
  fail(error: Error): void {
    const unsent = [...this.exchanges].filter(exchange => exchange.isUnsent);
    this.close();
    for (const exchange of unsent) exchange.abort(new TurnedAway(error));
    this.destroy(error);
  }

  destroy(error: Error): void {
    this.close();
    for (const exchange of this.exchanges) exchange.abort(error);
  }

  private rest(): void {
    const { idleTimeoutMs = IDLE_MS } = this.to.settings;
    if (!this.isOpen) return this.close();
    this.session.socket.unref();
    if (idleTimeoutMs) this.idle = this.to.env.clock.after(idleTimeoutMs, () => this.close());
  }

  private close(): void {
    if (this.isClosed) return;
    this.isClosed = true;
    this.idle?.cancel();
    this.expiry?.cancel();
    this.session.destroy();
    this.changed(this);
  }
}
