import { type ClientHttp2Session, connect } from 'node:http2';
import type { Socket } from 'node:net';
import type { Dialer } from '../../../security/dialer';
import { Keepalive } from '../../../security/keepalive';
import type { Timer } from '../../../util/clock';
import { outliveStreams } from '../../../util/http2';
import {
  type Destination,
  MalformedResponse,
  type Outgoing,
  type PoolSettings,
  type ResponseHandler,
  UnprocessedRequest,
} from '../sender';
import { StreamExchange } from './exchange';
import { FrameTap } from './frame-tap';

const STREAM_WINDOW_BYTES = 1024 * 1024;
const SESSION_WINDOW_BYTES = 16 * 1024 * 1024;
/** Node's 10 MB would reset streams once ten large uploads were waiting for a slow server. */
const SESSION_MEMORY_MB = 1024;
/** What HTTP/2 counts for each header, besides its name and value (RFC 9113, 6.5.2). */
const HEADER_OVERHEAD_BYTES = 32;
/** `node:http` takes this many, where Node's HTTP/2 would take only 128. */
const MAX_HEADERS = 2000;
const MAX_SETTING = 2 ** 32 - 1;

/** The server took the connection, and did not answer its preface. */
export class NotHttp2 extends Error {}

/** One HTTP/2 connection. It does not keep the process alive until `socket` is referenced. */
export class Session {
  readonly http2: ClientHttp2Session;
  /** The server's GOAWAY says that it has not processed the streams after this one. */
  lastStreamId = Infinity;
  /** For each stream in use, it counts the fields of each header block that Node has yet to emit. */
  readonly fieldCounts = new Map<number | undefined, number[]>();
  /** Called if the server has broken the rules of the connection as a whole. */
  onProtocolError = (): void => this.destroy();
  private isDestroyed = false;

  constructor(
    readonly socket: Socket,
    { maxHeadersCount = MAX_HEADERS, maxResponseHeadersBytes }: PoolSettings,
  ) {
    // These leave room for the status, and for our own check to say which limit was passed.
    const maxHeaderListPairs = maxHeadersCount + 2;
    const maxHeaderListSize = maxResponseHeadersBytes + maxHeaderListPairs * HEADER_OVERHEAD_BYTES;
    const options = {
      createConnection: () => new FrameTap(socket, this),
      maxSessionMemory: SESSION_MEMORY_MB,
      maxHeaderListPairs: Math.min(maxHeaderListPairs, MAX_SETTING),
      // Otherwise space around a header's value makes its response malformed, as on Node 20.
      strictFieldWhitespaceValidation: false,
      settings: {
        enablePush: false,
        initialWindowSize: STREAM_WINDOW_BYTES,
        maxHeaderListSize: Math.min(maxHeaderListSize, MAX_SETTING),
      },
    };
    // The URL is never used: each request has its own scheme and authority.
    const http2 = (this.http2 = connect('http://localhost', options));
    outliveStreams(http2);
    // Errors reach the requests through their streams.
    http2.on('error', () => undefined);
    http2.on('goaway', (_code, lastStreamId: number) => (this.lastStreamId = lastStreamId));
    socket.unref();
  }

  /** Whether it takes new streams. */
  get isOpen(): boolean {
    return !this.isDestroyed && !this.http2.closed && !this.http2.destroyed;
  }

  /** Resolves once the server has sent its settings, which shows that it has let us in. */
  handshake(dialer: Dialer, signal: AbortSignal): Promise<void> {
    const { http2 } = this;
    return new Promise((resolve, reject) => {
      const settle = (): void => {
        signal.removeEventListener('abort', aborted);
        http2.off('error', broken).off('close', broken);
      };
      const fail = (error: Error): void => {
        settle();
        this.destroy();
        reject(error);
      };
      const aborted = (): void => fail(signal.reason as Error);
      const broken = (cause?: Error): void => {
        const problem = `the server did not answer in HTTP/2 (${cause?.message ?? 'it hung up'})`;
        fail((cause && dialer.refusal?.(cause)) ?? new NotHttp2(problem, { cause }));
      };
      http2.once('error', broken).once('close', broken);
      http2.once('remoteSettings', () => {
        if (http2.destroyed) return;
        settle();
        http2.setLocalWindowSize(SESSION_WINDOW_BYTES);
        resolve();
      });
      if (signal.aborted) aborted();
      else signal.addEventListener('abort', aborted);
    });
  }

  /** Is told how many fields a header block has. Node silently drops those that are malformed. */
  headersReceived(streamId: number, fields: number): void {
    this.fieldCounts.get(streamId)?.push(fields);
  }

  /** nghttp2 has given the connection up, which Node 20 and 24 tell nobody. */
  protocolFailed(): void {
    // The write that showed it comes from inside nghttp2.
    setImmediate(() => this.onProtocolError());
  }

  destroy(): void {
    if (this.isDestroyed) return;
    this.isDestroyed = true;
    // Streams emit their events from inside nghttp2, which must not be torn down under itself.
    setImmediate(() => {
      this.http2.destroy();
      // Node would wait for a server that reads no more to take what is still to be written.
      setImmediate(() => this.socket.destroy());
    });
  }
}

/** These are Envoy's defaults. The last leaves stream ids to spare. */
const IDLE_MS = 3_600_000;
const MAX_STREAMS = 1024;
const MAX_REQUESTS = 2 ** 29;

/** A session with its requests. It closes once it has none, and may take no more. */
export class PooledSession {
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

  /** The exchange has no more use for its stream. It may say so more than once. */
  release(exchange: StreamExchange): void {
    if (!this.exchanges.delete(exchange)) return;
    if (!this.hasRequests) this.rest();
    this.changed(this);
  }

  /** Stops it from taking new requests. */
  drain(): void {
    this.left = 0;
    if (!this.hasRequests) this.close();
    this.changed(this);
  }

  /** Requests that have not left yet can go over another connection. */
  fail(error: Error): void {
    const unsent = [...this.exchanges].filter(exchange => exchange.isUnsent);
    this.close();
    for (const exchange of unsent) exchange.abort(new UnprocessedRequest(error));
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
