// A connection under its filter chain: its handshake, its network filters, the judging of its
// requests, and what becomes of it when the Listener changes.
import { connectionRunner } from '../filters/connection';
import type { Verdict } from '../filters/filter';
import type { FilterRunner } from '../filters/runner';
import { MAX_CLIENT_HELLO_BYTES } from '../resources/listener/served-listener';
import type { Inspected } from '../resources/model/listener';
import type { Refusal } from '../routing/stream';
import { messageOf } from '../util/errors';
import { PEER_EXCHANGE } from '../util/protocol';
import type { LiveChain } from './chains';
import type { Connection, ConnectionLimits, Guard, Protocol } from './connection';
import { type ClientHello, readClientHello } from './inspectors';
import { SILENCE_MS } from './listener-filters';
import type { Application } from './port';
import { type InboundRequest, NOT_SERVED } from './request';

const DRAIN_TIMEOUT_MS = 5000;
const IDLE_TIMEOUT_MS = 3_600_000;
/** The ALPN values of each kind of application, its favourite first. */
const SPOKEN = {
  grpc: ['h2'],
  http2: ['h2', 'http/1.1'],
  http: ['http/1.1', 'h2'],
  tcp: [] as string[],
};

export interface GuardOwner {
  readonly application: Application;
  /** The application's own limit on a connection's streams, which a Listener cannot raise. */
  readonly maxStreams: number;
  /** Whether the application is shown the sidecar's connection in place of the caller's. */
  readonly masksCallers: boolean;
  warn(problem: string): void;
}

export class ChainGuard implements Guard {
  readonly identityHeader = 'x-forwarded-client-cert';
  private runner: FilterRunner | undefined;
  /** It is set while network filters hold the connection, and resolves once they have let go. */
  private pending: Promise<void> | undefined;
  private stage: 'securing' | 'filtering' | 'admitted' | 'closed' = 'securing';
  /** It is set while the port's Listener has no chain that can judge the connection. */
  private isRevoked = false;

  /** It holds its chain's Listener, whose routes are followed until it lets go. */
  constructor(
    readonly connection: Connection,
    readonly inspected: Inspected,
    public chain: LiveChain,
    private readonly owner: GuardOwner,
  ) {
    chain.version.hold();
    connection.guard = this;
    // Rules on SNI hold for TLS that passes through too, where only the inspector has seen the name.
    const { serverName } = inspected;
    if (serverName) connection.peer = { ...connection.peer, serverName };
    connection.limits = this.limits();
    connection.onClose(() => {
      this.stage = 'closed';
      this.runner?.end({});
      this.chain.version.release();
    });
  }

  /** `hello` is the caller's ClientHello, if that has been read already. */
  open(hello: ClientHello | undefined): void {
    const { connection, chain } = this;
    if (!chain.served?.tls) return this.filter();
    const { handshakeTimeoutMs: limitMs } = chain.served;
    const failed = (reason: string): void => this.owner.warn(`refused a TLS handshake: ${reason}`);
    const cancel = this.within(limitMs || SILENCE_MS, failed);
    const secure = (protocol: string | undefined): void => {
      const acceptor = this.chain.acceptorFor(protocol);
      if (!acceptor) return connection.destroy();
      const secured = (): void => {
        cancel();
        this.filter();
      };
      connection.secure(acceptor, { secured, failed });
    };
    if (chain.version.role === 'server') return secure('h2');
    if (hello) return secure(this.negotiate(hello));
    let read: ClientHello | null | undefined;
    connection.awaited = 'finish its TLS handshake';
    connection.read(
      start => {
        read = readClientHello(start, MAX_CLIENT_HELLO_BYTES);
        if (read === null) throw new Error('the caller does not speak TLS');
        return read && 0;
      },
      () => secure(read ? this.negotiate(read) : undefined),
      error => failed(messageOf(error)),
    );
  }

  judge(request: InboundRequest): Verdict {
    if (this.pending) return this.pending.then(() => this.judge(request));
    const { router, served } = this.chain;
    if (this.stage === 'closed' || this.isRevoked) return NOT_SERVED;
    if (router) return router.judge(request);
    return served?.tcp ? undefined : NOT_SERVED;
  }

  /**
   * Takes the chain that a new Listener gives it, if there is one. An unchanged chain changes nothing.
   * Otherwise it drains, and meanwhile the new chain judges it, if its TLS and PROXY filters are the same.
   */
  follow(next: LiveChain | undefined, graceMs: number): void {
    const { connection, chain } = this;
    const { served, version } = chain;
    const isSamePeer =
      next?.served?.tlsId === served?.tlsId && next?.version.proxyId === version.proxyId;
    if (!next?.served || !isSamePeer) return this.revoke(graceMs);
    next.version.hold();
    this.chain = next;
    this.isRevoked = false;
    version.release();
    if (next.served.id === served?.id && next.version.inspectionId === version.inspectionId) return;
    const { drainTimeoutMs = DRAIN_TIMEOUT_MS } = next.config.http?.settings?.gateway ?? {};
    connection.drainSoon(drainTimeoutMs, graceMs);
    if (this.stage !== 'securing') this.filter();
  }

  /**
   * Its chain would no longer let it in, so it is closed unless it may have a request to finish. A
   * gRPC caller that is still connecting gets a GOAWAY, which unlike a broken handshake fails no call.
   */
  revoke(graceMs: number): void {
    const { kind } = this.owner.application;
    this.isRevoked = true;
    if (kind === 'tcp' || (this.connection.awaited && kind !== 'grpc')) this.close();
    else this.connection.drain(graceMs);
  }

  private limits(): ConnectionLimits {
    const { served, config, version } = this.chain;
    if (served?.tcp) return { ...served.tcp, isOpaque: true };
    const settings = config.http?.settings?.gateway;
    const { keepalive, maxConcurrentStreams: streams = Infinity } = settings?.http2 ?? {};
    const maxConcurrentStreams = streams < this.owner.maxStreams ? streams : undefined;
    const usualMs = version.listener.isGrpc ? undefined : IDLE_TIMEOUT_MS;
    const idleTimeoutMs = settings?.idleTimeoutMs ?? usualMs;
    return { ...settings, keepalive, maxConcurrentStreams, idleTimeoutMs };
  }

  /** As in Envoy, the Listener's order decides, and a caller that shares no value gets none. */
  private negotiate({ protocols: offered }: ClientHello): string | undefined {
    const { kind } = this.owner.application;
    const { served, config } = this.chain;
    const listed = served?.tls?.alpn ?? [];
    const codec = config.http?.settings?.gateway?.codec;
    const isSpoken = (protocol: string): boolean =>
      kind === 'tcp'
        ? protocol !== PEER_EXCHANGE
        : SPOKEN[kind].includes(protocol) && codec !== (protocol === 'h2' ? 'HTTP1' : 'HTTP2');
    // gRPC's own Listeners list none, and yet its clients insist on one.
    const candidates = listed.length > 0 ? listed : SPOKEN[kind];
    return candidates.find(protocol => isSpoken(protocol) && offered.includes(protocol));
  }

  /** Runs the network filters of the chain that it has now, in place of any that are running. */
  private filter(): void {
    const { connection } = this;
    const filters = this.chain.networkFilters;
    if (this.stage === 'closed') return;
    if (this.stage === 'securing') this.stage = 'filtering';
    const runner =
      filters.length > 0 ? connectionRunner(connection.peer, filters, connection.env) : undefined;
    if (runner?.traffic && this.runner?.traffic) {
      // It is still the same connection, so what has been reported of it goes on.
      runner.traffic = this.runner.traffic;
      this.runner.traffic = undefined;
    } else if (runner?.traffic) {
      runner.traffic.cluster = this.chain.served?.tcp?.cluster ?? '';
      runner.traffic.noteCaller(connection.peer);
      runner.traffic.follow(connection.socket, 'caller');
    }
    this.runner?.end({});
    this.runner = runner;
    this.pending = undefined;
    const verdict = runner?.start();
    if (!(verdict instanceof Promise)) return this.conclude(verdict);
    this.pending = verdict.then(refusal => {
      if (this.runner !== runner) return;
      this.pending = undefined;
      // What the application throws is then an uncaught exception, as it is without us.
      if (refusal) this.conclude(refusal);
      else process.nextTick(() => this.runner === runner && this.conclude(undefined));
    });
  }

  private conclude(refusal: Refusal | undefined): void {
    if (this.stage === 'closed') return;
    if (refusal?.error) this.owner.warn(`refused a connection: ${refusal.error.message}`);
    if (refusal) return this.close();
    if (this.stage === 'admitted') return;
    this.stage = 'admitted';
    this.handOver();
  }

  private handOver(): void {
    const { connection, chain, owner } = this;
    const { kind, ownTls } = owner.application;
    // The caller hung up while a filter held the connection, and there will be no event for that.
    if (kind !== 'tcp' && connection.socket.readableEnded) return this.close();
    const refused = (reason: string): void => owner.warn(`refused a connection: ${reason}`);
    if (chain.served?.tcp && chain.cluster?.takeConnection(connection) === false) {
      this.close();
      return refused('the application has all that `max_connections` allows');
    }
    if (owner.masksCallers) connection.mask = chain.cluster?.endsFor(connection.ends);
    const serve = (protocol: Protocol): void => {
      const codec = this.chain.config.http?.settings?.gateway?.codec;
      if (codec && protocol !== 'tls' && protocol.toUpperCase() !== codec) {
        this.close();
        return refused(`it spoke ${protocol.toUpperCase()}, and the codec_type is ${codec}`);
      }
      try {
        owner.application.serve(connection, protocol);
      } catch (error) {
        // The application has thrown this itself, once it had the connection.
        if (kind === 'tcp' && !connection.awaited) throw error;
        this.close();
        refused(messageOf(error));
      }
    };
    // The connection keeps these closures, which must not keep a chain that has been replaced.
    const limitMs = chain.served?.handshakeTimeoutMs || SILENCE_MS;
    const serveOwnTls = (): void => {
      connection.openWithin(limitMs, () =>
        owner.warn(`refused a TLS handshake: it took over ${limitMs} ms`),
      );
      serve('tls');
    };
    if (ownTls && !connection.peer.secure) return serveOwnTls();
    // A TCP proxy carries whatever comes, and a caller that expects the server's own TLS begins that.
    const mayNestTls = ownTls !== undefined && chain.served?.tcp !== undefined;
    const { alpnProtocol } = connection.socket as { alpnProtocol?: unknown };
    const agreed =
      kind === 'grpc' || alpnProtocol === 'h2'
        ? 'http2'
        : alpnProtocol === 'http/1.1'
          ? 'http1'
          : undefined;
    const known = kind === 'tcp' ? 'tcp' : agreed;
    if (known && !mayNestTls) return serve(known);
    const { idleTimeoutMs } = connection.limits;
    const cancel = this.within(idleTimeoutMs || SILENCE_MS, () => undefined);
    connection.inspect(protocol => {
      cancel();
      if (protocol !== 'tls' || !mayNestTls) return serve(known ?? protocol);
      connection.passTlsThrough();
      serveOwnTls();
    });
  }

  /** Closes the connection after `limitMs`, unless the function that it returns is called first. */
  private within(limitMs: number, failed: (reason: string) => void): () => void {
    const timer = this.connection.env.clock.after(limitMs, () => {
      this.close();
      failed(`it took over ${limitMs} ms`);
    });
    const cancel = (): void => timer.cancel();
    this.connection.onClose(cancel);
    return cancel;
  }

  private close(): void {
    this.stage = 'closed';
    this.connection.destroy();
  }
}
