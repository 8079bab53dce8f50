import { setTimeout as sleep } from 'node:timers/promises';
import { Backoff, type BackoffPolicy } from '../util/backoff';
import type { Clock, Timer } from '../util/clock';
import type { Environment } from '../util/environment';
import type { Stream } from './server-channel';

/** A server may throw away what it has not read when a stream is cancelled. It gets this long. */
const LINGER_MS = 100;
const MAX_LINGER_MS = 1000;

/**
 * A long-lived stream that is opened again, with backoff, each time it ends. Its owner says what
 * counts as success, by resetting `backoff`, and which endings call for a `retry`.
 */
export class RetryingStream<S extends { cancel(): void } = Stream> {
  readonly backoff: Backoff;
  /** It is unset between streams. */
  current: S | undefined;
  private readonly clock: Clock;
  /** The timers of the current stream by name or, between streams, the wait for the next. */
  private readonly timers = new Map<string, Timer>();
  private isClosed = false;

  /**
   * @param start Makes one attempt, whose handlers must not run before it returns. If it returns
   * nothing, no stream follows until `open` is called.
   */
  constructor(
    private readonly start: (isRetry: boolean) => S | undefined,
    policy: BackoffPolicy,
    env: Pick<Environment, 'clock' | 'random'>,
  ) {
    this.clock = env.clock;
    this.backoff = new Backoff(policy, env.random);
  }

  /** Whether there is no stream, and none is due. */
  get isIdle(): boolean {
    return !this.current && this.timers.size === 0;
  }

  /** Opens a stream now. Any that it replaces ends afterwards, so that the connection is kept. */
  open(isRetry = false): void {
    if (this.isClosed) return;
    const previous = this.current;
    this.current = undefined;
    this.stop();
    this.current = this.start(isRetry);
    previous?.cancel();
  }

  /** Ends the stream, and opens another after `delayMs`. */
  retry(delayMs = this.backoff.next()): void {
    this.stop();
    this.setTimer('retry', delayMs, () => this.open(true));
  }

  /** Cancels the timer of that name and, given a delay, sets another that ends with the stream. */
  setTimer(name: string, delayMs: number | undefined, callback: () => void): void {
    this.timers.get(name)?.cancel();
    if (this.isClosed || delayMs === undefined) return;
    this.timers.set(name, this.clock.after(delayMs, callback));
  }

  /** Ends the stream, until `open` is called. */
  stop(): void {
    const { current } = this;
    this.current = undefined;
    this.cancelTimers();
    current?.cancel();
  }

  close(): void {
    this.isClosed = true;
    this.stop();
  }

  /** Closes once the last message `isWritten` and has had time to be read, or after a second. */
  async closeAfter(isWritten: () => boolean): Promise<void> {
    this.isClosed = true;
    this.cancelTimers();
    // These waits are in real time: they must hold the process, and a test's clock may never move.
    for (let waitedMs = 0; this.current && waitedMs < MAX_LINGER_MS; waitedMs += LINGER_MS) {
      const wasWritten = isWritten();
      await sleep(LINGER_MS);
      if (wasWritten) break;
    }
    this.stop();
  }

  private cancelTimers(): void {
    for (const timer of this.timers.values()) timer.cancel();
    this.timers.clear();
  }
}
