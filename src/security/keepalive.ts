import type { Http2Session } from 'node:http2';
import type { Http2Keepalive } from '../resources/model/connections';
import type { Timer } from '../util/clock';
import type { Environment } from '../util/environment';

/** Pings an HTTP/2 session for as long as it lasts, and destroys it once its peer falls silent. */
export class Keepalive {
  private readonly socket: Http2Session['socket'];
  private timer: Timer | undefined;
  private isPinging = false;
  /** It is set while the interval has passed with no request under way, and so with no PING. */
  private isDue = false;
  private bytesRead = 0;
  /** When `bytesRead` was last looked at, and the earliest time at which it may have last grown. */
  private lookedAt: number;
  private heardAt: number;

  /** @param isBusy Whether a request is under way. */
  constructor(
    private readonly session: Http2Session,
    private readonly settings: Http2Keepalive,
    private readonly env: Pick<Environment, 'clock' | 'random'>,
    private readonly isBusy: () => boolean,
  ) {
    this.socket = session.socket;
    this.lookedAt = this.heardAt = env.clock.now();
    session.once('close', () => this.timer?.cancel());
    this.schedule();
  }

  /** Call it before each request. */
  requesting(): void {
    const { idleIntervalMs } = this.settings;
    if (this.isPinging || this.session.destroyed) return;
    if (this.isDue) return this.ping();
    if (idleIntervalMs === 0) return;
    this.hasHeard();
    if (this.lookedAt - this.heardAt > idleIntervalMs) this.ping();
  }

  private schedule(): void {
    const { intervalMs, jitter, whileIdle } = this.settings;
    if (intervalMs === 0) return;
    this.timer = this.env.clock.after(intervalMs * (1 + jitter * this.env.random()), () => {
      if (whileIdle || this.isBusy()) this.ping();
      else this.isDue = true;
    });
  }

  private ping(): void {
    const { session } = this;
    this.timer?.cancel();
    this.isDue = false;
    if (session.destroyed) return;
    this.isPinging = true;
    this.hasHeard();
    this.awaitAnswer();
    const answered = (error: Error | null): void => {
      if (error) return;
      this.timer?.cancel();
      this.isPinging = false;
      this.hasHeard();
      this.heardAt = this.lookedAt;
      this.schedule();
    };
    // Node sends no PING on a session that is draining, but SETTINGS must be answered too.
    if (session.closed) session.settings({}, answered);
    else session.ping(answered);
  }

  /** The answer may be queued behind a large response, so any bytes show that the peer lives. */
  private awaitAnswer(): void {
    const { timeoutMs } = this.settings;
    this.timer = this.env.clock.after(timeoutMs, () => {
      if (this.session.destroyed) return;
      if (this.hasHeard()) return this.awaitAnswer();
      const error = new Error(`no answer to a keepalive PING in ${timeoutMs / 1000} s`);
      // By this code grpc-js knows a lost connection, and fails its calls as UNAVAILABLE.
      this.session.destroy(Object.assign(error, { code: 'ETIMEDOUT' }));
    });
  }

  /** Whether anything has arrived since the last look. Node has no event for that. */
  private hasHeard(): boolean {
    const { bytesRead } = this.socket;
    const hasGrown = bytesRead !== this.bytesRead;
    if (hasGrown) this.heardAt = this.lookedAt;
    this.bytesRead = bytesRead;
    this.lookedAt = this.env.clock.now();
    return hasGrown;
  }
}
