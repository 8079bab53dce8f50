import type { ServerHttp2Session, ServerHttp2Stream } from 'node:http2';
import type { Socket } from 'node:net';
import type { Http2Keepalive } from '../resources/model/connections';
import type { GatewaySettings } from '../resources/model/http-settings';
import type { Ends } from '../routing/peer';
import { Keepalive } from '../security/dial/keepalive';
import type { Timer } from '../util/clock';
import type { Environment } from '../util/environment';
import type { LiveChain } from './generation';

/**
 * A caller may vanish, and Node 20 stops reading from one that breaks the protocol and never closes
 * its socket. Only a PING shows either.
 */
const KEEPALIVE: Http2Keepalive = {
  intervalMs: 60_000,
  jitter: 0,
  timeoutMs: 20_000,
  idleIntervalMs: 0,
  whileIdle: true,
};
const DRAIN_TIMEOUT_MS = 5000;

type Deadline = 'handshake' | 'idle' | 'age' | 'goaway' | 'grace';

/** One accepted socket, from before its handshake until it closes. */
export class Connection {
  private session: ServerHttp2Session | undefined;
  /** Those of the chain that accepted it. */
  private readonly settings: GatewaySettings;
  private readonly timers = new Map<Deadline, { timer: Timer; at: number }>();
  private isClosing = false;
  private calls = 0;
  private activeCalls = 0;

  constructor(
    private readonly socket: Socket,
    readonly ends: Ends,
    /** What judges its calls. */
    public chain: LiveChain,
    private readonly env: Environment,
    onTimeout: () => void,
  ) {
    this.settings = chain.config.http?.settings?.gateway ?? {};
    chain.generation.hold();
    socket.once('close', () => {
      for (const { timer } of this.timers.values()) timer.cancel();
      this.chain.generation.release();
    });
    const timeoutMs = chain.config.handshakeTimeoutMs;
    if (timeoutMs === 0) return;
    this.within('handshake', timeoutMs, () => {
      this.destroy();
      onTimeout();
    });
  }

  get isEstablished(): boolean {
    return this.session !== undefined;
  }

  /** `maxStreams` is the application's own limit, which a Listener cannot raise. */
  established(session: ServerHttp2Session, maxStreams: number): void {
    this.cancel('handshake');
    this.session = session;
    // Node would wait for the caller to close its side.
    session.once('error', () => this.socket.destroy());
    // After an orderly end it waits too, and no PING can be sent to a caller that has vanished.
    session.socket.once('finish', () => this.drain(KEEPALIVE.timeoutMs));
    const { http2, maxConnectionMs, maxConnectionJitter = 0 } = this.settings;
    const keepalive = http2?.keepalive?.intervalMs ? http2.keepalive : KEEPALIVE;
    new Keepalive(session, keepalive, this.env, () => true);
    const maxConcurrentStreams = http2?.maxConcurrentStreams ?? Infinity;
    if (maxConcurrentStreams < maxStreams) session.settings({ maxConcurrentStreams });
    if (maxConnectionMs) {
      const ageMs = maxConnectionMs * (1 + maxConnectionJitter * this.env.random());
      this.within('age', ageMs, () => this.close());
    }
    this.becameIdle();
    // Its caller is told to reconnect, which unlike a broken handshake fails no call.
    if (this.isClosing) session.close();
  }

  callStarted(stream: ServerHttp2Stream): void {
    const { maxRequestsPerConnection, idleTimeoutMs } = this.settings;
    if (++this.calls === maxRequestsPerConnection) this.close();
    if (!idleTimeoutMs) return;
    this.activeCalls++;
    this.cancel('idle');
    stream.once('close', () => --this.activeCalls === 0 && this.becameIdle());
  }

  /** Takes no more calls, and ends those that are left after `graceMs`. */
  drain(graceMs: number): void {
    this.close();
    this.within('grace', graceMs, () => this.destroy());
  }

  /**
   * Has the chain of a newer Listener judge its calls from now on, and drains it at a random moment.
   * Node cannot announce a GOAWAY ahead of time, so a call that crosses one is refused, and gRPC
   * sends it again only once. If servers that get one update drained together, it would meet a second.
   */
  handOver(chain: LiveChain, graceMs: number): void {
    chain.generation.hold();
    this.chain.generation.release();
    this.chain = chain;
    if (this.timers.has('grace')) return;
    const { drainTimeoutMs = DRAIN_TIMEOUT_MS } = chain.config.http?.settings?.gateway ?? {};
    const delayMs = this.env.random() * Math.min(drainTimeoutMs, graceMs / 2);
    this.within('goaway', delayMs, () => this.close());
    this.within('grace', graceMs, () => this.destroy());
  }

  destroy(): void {
    this.session?.destroy();
    this.socket.destroy();
  }

  private close(): void {
    this.isClosing = true;
    this.session?.close();
  }

  private becameIdle(): void {
    const { idleTimeoutMs } = this.settings;
    if (idleTimeoutMs) this.within('idle', idleTimeoutMs, () => this.drain(KEEPALIVE.timeoutMs));
  }

  /** Of two deadlines of one kind, the earlier stands. */
  private within(deadline: Deadline, delayMs: number, callback: () => void): void {
    const { clock } = this.env;
    const at = clock.now() + delayMs;
    if (this.socket.destroyed || at >= (this.timers.get(deadline)?.at ?? Infinity)) return;
    this.cancel(deadline);
    this.timers.set(deadline, { at, timer: clock.after(delayMs, callback) });
  }

  private cancel(deadline: Deadline): void {
    this.timers.get(deadline)?.timer.cancel();
    this.timers.delete(deadline);
  }
}
