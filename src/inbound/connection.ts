// One accepted socket, from its first byte until it closes. It knows neither mesh.
import { constants, type ServerHttp2Session } from 'node:http2';
import type { Socket } from 'node:net';
import type { PeerCertificate, TLSSocket } from 'node:tls';
import type { Verdict } from '../filters/filter';
import type { Http2Keepalive } from '../resources/model/connections';
import type { GatewaySettings } from '../resources/model/http-settings';
import type { Peer } from '../routing/request';
import type { Traffic } from '../routing/traffic';
import type { HandshakeListener, TlsAcceptor } from '../security/acceptor';
import { Keepalive } from '../security/keepalive';
import { certificateOf, identityOf, type PeerIdentity } from '../security/peer-certificate';
import type { Clock, Timer } from '../util/clock';
import type { Environment } from '../util/environment';
import { messageOf } from '../util/errors';
import { type Ends, peerOf } from './caller';
import { TLS_HANDSHAKE } from './inspectors';
import type { InboundRequest } from './request';
import { Countdown, onPush, onWrite, Sweeper } from './timeouts';

/** What a mesh puts between a connection and the application. */
export interface Guard {
  /** Gives undefined if the request, which it may edit, is to go to the application. */
  judge(request: InboundRequest): Verdict;
  /** The header in which the mesh names the caller, and which a caller's trailers may not have. */
  readonly identityHeader?: string;
}

export interface ConnectionLimits extends Pick<
  GatewaySettings,
  | 'idleTimeoutMs'
  | 'maxConnectionMs'
  | 'maxConnectionJitter'
  | 'maxRequestsPerConnection'
  | 'requestHeadersTimeoutMs'
  | 'maxHeaderBytes'
  | 'http1'
> {
  /** It is set under a TCP proxy, which leaves the keeping of HTTP connections to the application. */
  readonly isOpaque?: boolean;
  readonly keepalive?: Http2Keepalive | undefined;
  readonly maxConcurrentStreams?: number | undefined;
}

/** What draining needs of an HTTP/1 connection. */
interface Http1Session {
  endAfterResponse(): void;
  /** It does the same, and closes the connection at once if it is idle. */
  close(): void;
}

export type HttpVersion = 'http1' | 'http2';
export type Protocol = HttpVersion | 'tls' | 'tcp';
/** The ends of a connection as a PROXY header gives them. */
export type RestoredEnds = Ends & Pick<Peer, 'directAddress' | 'metadata'>;
type Deadline = 'opening' | 'age' | 'goaway' | 'grace';

/**
 * A caller may vanish, and Node may stop reading from one that breaks the protocol and never close
 * its socket. Only a PING shows either.
 */
export const KEEPALIVE: Http2Keepalive = {
  intervalMs: 60_000,
  jitter: 0,
  timeoutMs: 20_000,
  idleIntervalMs: 0,
  whileIdle: true,
};
/** How long an HTTP/1 caller that has ended its half may take to read the rest. */
const HALF_CLOSED_MS = 3_600_000;
const HTTP2_PREFACE = Buffer.from('PRI * HTTP/2.0');

export class Connection {
  /** It is the TLS socket, once there is one. */
  socket: Socket;
  peer: Peer;
  /** Where it is set, `peer` has these and not `ends`, which are the socket's own. */
  restored: RestoredEnds | undefined;
  /** Where it is set, the application's socket shows these ends, and none of the mesh's TLS. */
  mask: Ends | undefined;
  /** Until it is set, every request is refused. */
  guard: Guard | undefined;
  limits: ConnectionLimits = {};
  /** Whether its application is a gRPC server. */
  isGrpc = false;
  /** The request that took the connection out of HTTP, as it was sent. */
  upgrade: (() => InboundRequest) | undefined;
  /** What the caller has yet to do before the application has the connection. */
  awaited: string | undefined = 'send its first bytes';
  readonly sweeper: Sweeper;
  /** The outermost socket that we may destroy, which one that belongs to a session is not. */
  private owned: Socket;
  private session: ServerHttp2Session | undefined;
  private http1: Http1Session | undefined;
  private idleTimeout: Countdown | undefined;
  private certificate: PeerCertificate | undefined;
  private readonly timers = new Map<Deadline, { timer: Timer; at: number }>();
  /** They are too many for the socket's own, of which Node warns past ten. */
  private readonly closeListeners: (() => void)[] = [];
  private passesTls = false;
  private isClosing = false;
  private requests = 0;
  private activeRequests = 0;
  private measuredRead = 0;
  private measuredWritten = 0;

  constructor(
    private readonly tcp: Socket,
    readonly ends: Ends,
    readonly env: Environment,
  ) {
    this.socket = this.owned = tcp;
    this.peer = peerOf(tcp, ends);
    this.sweeper = new Sweeper(env.clock);
    tcp.once('close', () => {
      this.sweeper.stop();
      this.timers.forEach(({ timer }) => timer.cancel());
      for (const listener of this.closeListeners.splice(0)) listener();
    });
  }

  /** Who the caller's verified certificate says it is. */
  get identity(): PeerIdentity | undefined {
    return this.certificate && identityOf(this.certificate);
  }

  /** Whether a server that has TLS of its own is to use it on this connection. */
  get needsOwnTls(): boolean {
    return this.passesTls || !this.peer.secure;
  }

  /** HTTP/1 has one request at a time, which is given all that has passed since the last ended. */
  measureRequest({ request, response }: Traffic): void {
    const { bytesRead, bytesWritten } = this.socket;
    // A TLS socket has no counts between the loss of its handle and its own destruction.
    this.measuredRead += request.bytes = Math.max(bytesRead - this.measuredRead || 0, 0);
    this.measuredWritten += response.bytes = Math.max(bytesWritten - this.measuredWritten || 0, 0);
  }

  onClose(listener: () => void): void {
    this.closeListeners.push(listener);
  }

  /** Destroys the connection unless the application has it within `limitMs`. */
  openWithin(limitMs: number, onTimeout: () => void): void {
    this.within('opening', limitMs, () => {
      this.destroy();
      onTimeout();
    });
  }

  /** Lifts that limit, for a wait that has one of its own. */
  clearOpening(): void {
    this.cancel('opening');
  }

  restore(ends: RestoredEnds): void {
    this.restored = ends;
    this.peer = peerOf(this.socket, ends);
  }

  /**
   * Shows `parse` all that has come, until it says how many bytes to consume, and puts the rest back.
   * It must bound what it waits for. Closes a socket that ends before that. The function that is
   * returned stops the read and puts everything back, and `done` is then not called.
   */
  read(
    parse: (start: Buffer) => number | undefined,
    done: () => void,
    failed?: (error: unknown) => void,
  ): () => void {
    const { socket } = this;
    let buffer: Buffer = Buffer.alloc(0);
    let length = 0;
    let next: NodeJS.Immediate | undefined;
    const ended = (): void => void socket.destroy();
    const putBack = (consumed: number): void => {
      socket.off('readable', read).off('end', ended);
      if (consumed < length && !socket.destroyed) socket.unshift(buffer.subarray(consumed, length));
      length = 0;
    };
    const read = (): void => {
      const more = socket.read() as Buffer | null;
      if (!more) return;
      if (length === 0) buffer = more;
      else {
        // The buffer doubles, so that bytes which come one by one are not copied again for each.
        const needed = length + more.length;
        if (needed > buffer.length) buffer = Buffer.concat([buffer], 2 * needed);
        more.copy(buffer, length);
      }
      length += more.length;
      let consumed;
      try {
        consumed = parse(buffer.subarray(0, length));
      } catch (error) {
        this.destroy();
        putBack(length);
        return failed?.(error);
      }
      // This read finds an end that came with the last bytes, for which there is no other event.
      if (consumed === undefined) return read();
      putBack(consumed);
      // What takes the socket over takes its handle too, which must not be in the middle of a read.
      next = setImmediate(() => socket.destroyed || done());
    };
    socket.on('readable', read).on('end', ended);
    // Its caller may have hung up while it waited for the port's first configuration.
    if (socket.readableEnded) ended();
    return () => {
      clearImmediate(next);
      putBack(0);
    };
  }

  /** Looks at the first bytes, and leaves them to be read. Returns what `read` does. */
  inspect(done: (protocol: HttpVersion | 'tls') => void): () => void {
    this.awaited = 'send its first bytes';
    let protocol: HttpVersion | 'tls' | undefined;
    const parse = (start: Buffer): number | undefined => {
      protocol = protocolOf(start);
      return protocol && 0;
    };
    return this.read(parse, () => protocol && done(protocol));
  }

  /** `identify` says who the caller is, for a mesh that reads certificates in a way of its own. */
  secure(
    acceptor: TlsAcceptor,
    listener: HandshakeListener,
    identify: (socket: TLSSocket, ends: Ends) => Peer = peerOf,
  ): void {
    this.awaited = 'finish its TLS handshake';
    acceptor.accept(this.socket, {
      failed: reason => listener.failed(reason),
      secured: socket => {
        this.socket = this.owned = socket;
        try {
          this.peer = identify(socket, this.restored ?? this.ends);
        } catch (error) {
          socket.destroy();
          return listener.failed(messageOf(error));
        }
        listener.secured(socket);
      },
    });
  }

  /**
   * The application's own TLS is to run inside any of the mesh's. It has authorities of its own, so
   * it changes nothing of who the mesh takes the caller to be.
   */
  passTlsThrough(): void {
    this.keepCertificate();
    this.passesTls = true;
  }

  /** The application's own handshake has ended. */
  securedByApplication(socket: TLSSocket): void {
    this.socket = this.owned = socket.on('error', () => socket.destroy());
    if (!this.passesTls) this.peer = peerOf(socket, this.restored ?? this.ends);
  }

  /** The application has the connection, as bytes. */
  establishedTcp(): void {
    const { socket, env } = this;
    this.established(() => this.destroy());
    const { idleTimeout } = this;
    if (!idleTimeout) return;
    const touch = (): void => idleTimeout.start(env.clock.now());
    onPush(socket, touch);
    onWrite(socket, touch);
  }

  establishedHttp1(session: Http1Session): void {
    this.http1 = session;
    // Node never finishes a write to a caller that reset the connection as its handshake ended.
    this.socket.once('end', () => this.destroyWithin(HALF_CLOSED_MS));
    this.established(
      () => this.close(),
      () => this.socket.destroySoon(),
    );
    if (this.isClosing || this.timers.has('goaway')) session.endAfterResponse();
  }

  establishedHttp2(session: ServerHttp2Session): void {
    this.session = session;
    feedWhileAlive(this.socket, session);
    if (session.encrypted && !this.peer.secure && !this.passesTls) {
      // The application's own credentials have secured it.
      this.socket = session.socket;
      this.peer = peerOf(this.socket, this.restored ?? this.ends);
    }
    // Node would wait for a caller that may never read or hang up.
    session.once('error', () => this.owned.destroy());
    // It reports no end, orderly or not, until its last write is done and the caller has hung up.
    const destroy = session.destroy.bind(session);
    session.destroy = (...given) => {
      this.destroyWithin(KEEPALIVE.timeoutMs);
      // Node would write to it, and abort as the failed write made it parse the frames that are left.
      // The socket's close ends the session with no write.
      if (isReset(this.tcp)) this.owned.destroy();
      else destroy(...given);
    };
    const { keepalive, maxConcurrentStreams } = this.limits;
    new Keepalive(session, keepalive?.intervalMs ? keepalive : KEEPALIVE, this.env, () => true);
    if (maxConcurrentStreams !== undefined) session.settings({ maxConcurrentStreams });
    this.established(
      () => this.close(),
      () => this.drain(KEEPALIVE.timeoutMs),
    );
    // Its caller is told to reconnect, which unlike a broken handshake fails no call.
    if (this.isClosing) session.close();
  }

  requestStarted(): void {
    this.activeRequests++;
    this.idleTimeout?.stop();
    if (++this.requests === this.limits.maxRequestsPerConnection) this.close();
  }

  /** It need be called only if there is an idle timeout. */
  requestEnded(): void {
    if (--this.activeRequests === 0) this.idleTimeout?.start(this.env.clock.now());
  }

  /** Takes no more requests, and ends whatever is left after `graceMs`. */
  drain(graceMs: number): void {
    this.close();
    this.destroyWithin(graceMs);
  }

  /**
   * Drains from a random moment within `spreadMs`. Node cannot announce a GOAWAY ahead of time, so a
   * call that crosses one is refused, and gRPC sends it again only once. If servers that get one
   * update drained together, that call would meet a second GOAWAY. An HTTP/1 caller can be told only
   * in a response, so an idle one is given all of that time to ask for one.
   */
  drainSoon(spreadMs: number, graceMs: number): void {
    if (this.timers.has('grace')) return;
    const share = this.http1 ? 1 : this.env.random();
    this.http1?.endAfterResponse();
    this.within('goaway', share * Math.min(spreadMs, graceMs / 2), () => this.close());
    this.destroyWithin(graceMs);
  }

  destroy(): void {
    // With no error, Node would end each stream with NO_ERROR, and half a response would look whole.
    // A gRPC caller can tell by the missing status, and retries UNAVAILABLE where it would not CANCEL.
    if (this.isGrpc) this.session?.destroy();
    else this.session?.destroy(new Error('the connection was closed'), constants.NGHTTP2_CANCEL);
    this.owned.destroy();
  }

  private destroyWithin(graceMs: number): void {
    this.within('grace', graceMs, () => this.destroy());
  }

  private close(): void {
    this.isClosing = true;
    this.session?.close();
    this.http1?.close();
  }

  private established(onAged: () => void, onIdle = onAged): void {
    const { env, limits } = this;
    const { maxConnectionMs, maxConnectionJitter = 0, idleTimeoutMs } = limits;
    this.awaited = undefined;
    this.cancel('opening');
    if (!this.passesTls) this.keepCertificate();
    if (maxConnectionMs) {
      this.within('age', maxConnectionMs * (1 + maxConnectionJitter * env.random()), onAged);
    }
    if (!idleTimeoutMs) return;
    this.idleTimeout = new Countdown(this.sweeper, idleTimeoutMs, onIdle);
    this.idleTimeout.start(env.clock.now());
  }

  /** It cannot be read once the socket has closed, when a handler may still ask. */
  private keepCertificate(): void {
    if (this.peer.principals.length > 0) this.certificate = certificateOf(this.socket as TLSSocket);
  }

  /** Of two deadlines of one kind, the earlier stands. */
  private within(deadline: Deadline, delayMs: number, callback: () => void): void {
    const { clock } = this.env;
    const at = clock.now() + delayMs;
    if (this.tcp.destroyed || at >= (this.timers.get(deadline)?.at ?? Infinity)) return;
    this.cancel(deadline);
    this.timers.set(deadline, { at, timer: clock.after(delayMs, callback) });
  }

  private cancel(deadline: Deadline): void {
    this.timers.get(deadline)?.timer.cancel();
    this.timers.delete(deadline);
  }
}

/** Calls `onIdle` once `touch` has not been called for `idleMs`. A touch sets no timer. */
export function watchIdle(
  clock: Clock,
  idleMs: number,
  onIdle: () => void,
): { touch: () => void; cancel: () => void } {
  let activeAt = clock.now();
  let timer = clock.after(idleMs, check);
  function check(): void {
    const leftMs = activeAt + idleMs - clock.now();
    if (leftMs > 0) timer = clock.after(leftMs, check);
    else onIdle();
  }
  return { touch: () => void (activeAt = clock.now()), cancel: () => timer.cancel() };
}

/**
 * On the next tick Node gives a new session the bytes that the socket holds, and throws if the session
 * has ended first. From Node 26 on they go a chunk at a time, so any chunk can end it.
 */
function feedWhileAlive(socket: Socket, session: ServerHttp2Session): void {
  if (socket.readableLength === 0) return;
  const read = socket.read.bind(socket);
  socket.read = (size): unknown => (session.destroyed ? null : read(size));
  process.nextTick(() => Reflect.deleteProperty(socket, 'read'));
}

/** Whether the caller has reset a socket that is still open. `remoteAddress` would be a cached one. */
function isReset(socket: Socket): boolean {
  const { _handle: handle } = socket as { _handle?: { getpeername?(out: object): number } | null };
  return Boolean(handle?.getpeername?.({}));
}

/** Gives undefined while `start` could still be either version of HTTP. */
function protocolOf(start: Buffer): HttpVersion | 'tls' | undefined {
  if (start[0] === TLS_HANDSHAKE) return 'tls';
  const length = Math.min(start.length, HTTP2_PREFACE.length);
  if (HTTP2_PREFACE.compare(start, 0, length, 0, length) !== 0) return 'http1';
  return length === HTTP2_PREFACE.length ? 'http2' : undefined;
}
