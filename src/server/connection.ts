import type { ServerHttp2Session } from 'node:http2';
import type { Socket } from 'node:net';
import type { Clock, Timer } from '../util/clock';
import type { LiveChain } from './generation';
import type { Ends } from '../routing/peer';

/** One accepted socket, from before its handshake until it closes. */
export class Connection {
  private session: ServerHttp2Session | undefined;
  private handshakeTimer: Timer | undefined;
  private grace: { timer: Timer; end: number } | undefined;
  private draining = false;

  constructor(
    private readonly socket: Socket,
    readonly ends: Ends,
    readonly chain: LiveChain,
    private readonly clock: Clock,
    onTimeout: () => void,
  ) {
    const timeoutMs = chain.config.handshakeTimeoutMs;
    if (timeoutMs > 0) {
      this.handshakeTimer = clock.after(timeoutMs, () => {
        this.destroy();
        onTimeout();
      });
    }
    socket.once('close', () => {
      this.handshakeTimer?.cancel();
      this.grace?.timer.cancel();
    });
  }

  get isEstablished(): boolean {
    return this.session !== undefined;
  }

  established(session: ServerHttp2Session): void {
    this.handshakeTimer?.cancel();
    this.handshakeTimer = undefined;
    this.session = session;
    // Its caller is told to reconnect, which unlike a broken handshake fails no call.
    if (this.draining) session.close();
  }

  /** Takes no more calls, and ends those that are left after `graceMs`. */
  drain(graceMs: number): void {
    this.draining = true;
    this.session?.close();
    const end = this.clock.now() + graceMs;
    if (end >= (this.grace?.end ?? Infinity)) return;
    this.grace?.timer.cancel();
    this.grace = { end, timer: this.clock.after(graceMs, () => this.destroy()) };
  }

  destroy(): void {
    this.session?.destroy();
    this.socket.destroy();
  }
}
