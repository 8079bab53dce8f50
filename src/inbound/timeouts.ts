// The timeouts of a connection and of its requests, all of which share one timer.
import type { Readable, Writable } from 'node:stream';
import type { Refusal, Stream } from '../routing/stream';
import type { Clock, Timer } from '../util/clock';

const DEADLINE_EXCEEDED = 4;
/** How long a caller whose request has timed out may take to read that it has. */
export const FLUSH_MS = 1000;
/** The body of the answer to a request whose route's `timeout` has run out. */
export const ROUTE_TIMEOUT = 'upstream request timeout';

/** Each is in milliseconds, and zero or unset is no limit. */
export interface RequestLimits {
  /** With no byte in either direction. */
  readonly idleMs?: number | undefined;
  /** For the caller to send the whole request, unless the response has begun. */
  readonly requestMs?: number | undefined;
  /** From the request's last byte to the response's, as a route's `timeout` is. */
  readonly responseMs?: number | undefined;
  /** From first to last. */
  readonly totalMs?: number | undefined;
}

export interface Timeout {
  /** Acts if its time has come, and says when to ask again, which is Infinity for never. */
  check(now: number): number;
}

/**
 * Nearly every request ends long before it is due, and the one after it is due later still. So the
 * timer is left to run out, and is set again only for something that is due before it.
 */
export class Sweeper {
  private readonly timeouts = new Set<Timeout>();
  /** It stays out of the set, which one request after another would keep rebuilding. */
  private newest: Timeout | undefined;
  private timer: Timer | undefined;
  private dueAt = Infinity;

  constructor(private readonly clock: Clock) {}

  /** It must be called again if the timeout's time has become earlier. */
  watch(timeout: Timeout, now: number): void {
    if (timeout !== this.newest && !this.timeouts.has(timeout)) {
      if (this.newest) this.timeouts.add(this.newest);
      this.newest = timeout;
    }
    const dueAt = timeout.check(now);
    if (dueAt >= this.dueAt) return;
    this.timer?.cancel();
    this.dueAt = dueAt;
    this.timer = this.clock.after(dueAt - now, this.sweep);
  }

  forget(timeout: Timeout): void {
    if (timeout === this.newest) this.newest = undefined;
    else this.timeouts.delete(timeout);
  }

  stop(): void {
    this.timer?.cancel();
    this.timeouts.clear();
    this.newest = undefined;
    this.dueAt = -Infinity;
  }

  private readonly sweep = (): void => {
    const now = this.clock.now();
    this.dueAt = Infinity;
    if (this.newest) this.timeouts.add(this.newest);
    this.newest = undefined;
    for (const timeout of this.timeouts) this.watch(timeout, now);
  };
}

/** Calls `onDue` once it has run for `limitMs`. To start or stop it sets no timer, as a rule. */
export class Countdown implements Timeout {
  private dueAt = Infinity;

  constructor(
    private readonly sweeper: Sweeper,
    private readonly limitMs: number,
    private readonly onDue: () => void,
  ) {}

  start(now: number): void {
    this.dueAt = now + this.limitMs;
    this.sweeper.watch(this, now);
  }

  stop(): void {
    this.dueAt = Infinity;
  }

  check(now: number): number {
    if (now < this.dueAt) return this.dueAt;
    this.stop();
    this.onDue();
    return Infinity;
  }
}

interface TimedRequest {
  readonly limits: RequestLimits | undefined;
  forwardedAt: number | undefined;
  /** How much of its response the application has written. */
  readonly progress: 'none' | 'begun' | 'ended';
  readonly filtered?: Pick<Stream, 'traffic'> | undefined;
  /** Gives the caller `refusal` if no response has begun, and else a reset. */
  timedOut(refusal: Refusal): void;
}

export class RequestTimeout implements Timeout {
  activeAt: number;
  /** When the last of the request came, and when the application was given it. */
  receivedAt = Infinity;
  servedAt = Infinity;
  private isOver = false;

  constructor(
    private readonly request: TimedRequest,
    private readonly startedAt: number,
  ) {
    this.activeAt = startedAt;
  }

  check(now: number): number {
    const { request, startedAt, receivedAt } = this;
    const { limits, progress } = request;
    if (!limits || this.isOver) return Infinity;
    const isReceived = receivedAt < Infinity;
    const idle = this.activeAt + (limits.idleMs || Infinity);
    const total = startedAt + (limits.totalMs || Infinity);
    const upload =
      startedAt + ((!isReceived && progress === 'none' && limits.requestMs) || Infinity);
    const response =
      Math.max(receivedAt, this.servedAt) +
      ((progress !== 'ended' && limits.responseMs) || Infinity);
    const dueAt = Math.min(idle, total, upload, response);
    if (now < dueAt) return dueAt;
    this.isOver = true;
    request.forwardedAt = undefined;
    // The statuses and the words are Envoy's, which blames the caller only for an unfinished request.
    const httpStatus = isReceived ? 504 : 408;
    request.filtered?.traffic?.flag(dueAt === total ? 'DT' : dueAt === response ? 'UT' : 'SI');
    if (dueAt === total) {
      const refusal = timeout(httpStatus, 'downstream duration timeout');
      request.timedOut({ ...refusal, grpcStatus: DEADLINE_EXCEEDED });
    } else if (dueAt === response) request.timedOut(timeout(504, ROUTE_TIMEOUT));
    else
      request.timedOut(timeout(httpStatus, dueAt === idle ? 'stream timeout' : 'request timeout'));
    return Infinity;
  }
}

export function timeout(httpStatus: number, body: string): Refusal {
  return { httpStatus, message: body, body };
}

/** Tells of each chunk that arrives, and of the end. A listener for data would set it flowing. */
export function onPush(stream: Readable, listener: (isEnd: boolean) => void): void {
  const push = stream.push.bind(stream);
  // Written straight into the property, it would keep the request alive until a full collection.
  const watched: Readable['push'] = (chunk: unknown, encoding) => {
    listener(chunk === null);
    return push(chunk, encoding);
  };
  stream.push = watched;
}

export function onWrite(stream: Pick<Writable, 'write'>, listener: () => void): void {
  const write = stream.write.bind(stream) as (...given: unknown[]) => boolean;
  const watched = (chunk: unknown, encoding?: unknown, done?: unknown): boolean => {
    listener();
    return write(chunk, encoding, done);
  };
  stream.write = watched;
}
