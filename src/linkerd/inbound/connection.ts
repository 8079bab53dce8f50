import { constants, type ServerHttp2Session } from 'node:http2';
import type { Socket } from 'node:net';
import type { TLSSocket } from 'node:tls';
import { DenialLog } from '../../filters/rbac/denial-log';
import type { Http2Keepalive } from '../../resources/model/connections';
import { addressBits } from '../../routing/address-bits';
import { certificateOf, type Ends, endsOf } from '../../routing/peer';
import { Keepalive } from '../../security/dial/keepalive';
import type { Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import type { TlsAcceptor } from './accept';
import type { Caller } from './policy';
import type { InboundRequest } from './request';

/** For the handshake, the transport header and the first bytes of HTTP together. */
const OPENING_TIMEOUT_MS = 10_000;
/** A pod that vanishes sends no FIN, and nothing else would close its idle connections. */
const KEEPALIVE_MS = 10_000;
/** After a caller's protocol error, Node 20 reads no more from it, and so never sees it hang up. */
const PINGS: Http2Keepalive = {
  intervalMs: KEEPALIVE_MS,
  timeoutMs: 20_000,
  whileIdle: true,
  jitter: 0,
  idleIntervalMs: 0,
};

const refusals = new DenialLog('The Linkerd server closed');

/** By the socket that a request has, or the certificate that a gRPC call has. */
export const identities = new WeakMap<object, string | undefined>();

/** One accepted socket, from its first byte until it closes. */
export class Connection {
  caller: Caller;
  session: ServerHttp2Session | undefined;
  /** The request that took it out of HTTP. */
  upgrade: InboundRequest | undefined;
  /** What it has yet to do before it is served. */
  awaited: string | undefined = 'send its first bytes';
  private readonly timer: Timer;

  /** Undefined if the socket has already gone. */
  static of(socket: Socket, env: Environment): Connection | undefined {
    socket.on('error', () => socket.destroy());
    const ends = endsOf(socket);
    if (ends) return new Connection(socket, ends, env);
    socket.destroy();
    return undefined;
  }

  private constructor(
    /** The TLS socket, once there is one. */
    public socket: Socket,
    ends: Ends,
    private readonly env: Environment,
  ) {
    const peer = { ...ends, secure: false, serverName: '', principals: [] };
    this.caller = { peer, identity: undefined, bits: addressBits(ends.remoteAddress) };
    this.timer = env.clock.after(OPENING_TIMEOUT_MS, () =>
      this.refuse(`it did not ${this.awaited} within ${OPENING_TIMEOUT_MS / 1000} s`),
    );
    socket.setKeepAlive(true, KEEPALIVE_MS).once('close', () => this.timer.cancel());
  }

  secure(acceptor: TlsAcceptor, done: (socket: TLSSocket) => void): void {
    this.awaited = 'finish its TLS handshake';
    acceptor.accept(this.socket, {
      failed: reason => reason && this.report(`its TLS handshake failed: ${reason}`),
      secured: (socket, identity) => {
        const principals = identity === undefined ? [] : [identity];
        const peer = { ...this.caller.peer, secure: true, principals };
        this.socket = socket;
        this.caller = { ...this.caller, peer, identity };
        this.awaited = 'send its first bytes';
        identities.set(socket, identity);
        const certificate = certificateOf(socket);
        if (certificate) identities.set(certificate, identity);
        done(socket);
      },
    });
  }

  established(): void {
    this.awaited = undefined;
    this.timer.cancel();
  }

  attach(session: ServerHttp2Session): void {
    this.session = session;
    // Node would wait for a caller that may never read or hang up.
    session.once('error', () => this.socket.destroy());
    new Keepalive(session, PINGS, this.env, () => true);
  }

  refuse(why: string): void {
    this.report(why);
    this.destroy();
  }

  private report(why: string): void {
    const { peer } = this.caller;
    refusals.add(this.env, peer, `port ${peer.localPort}`, why);
  }

  destroy(): void {
    // With no error, Node would end each stream with NO_ERROR, and half a response would look whole.
    this.session?.destroy(new Error('the connection was closed'), constants.NGHTTP2_CANCEL);
    this.socket.destroy();
  }
}
