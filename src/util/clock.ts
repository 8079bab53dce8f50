export interface Timer {
  cancel(): void;
}

/** The time source behind every TTL, backoff and timeout. Replace it to test without waiting. */
export interface Clock {
  /** Milliseconds since an arbitrary start. It never goes back. */
  now(): number;
  /** Runs `callback` once, `delayMs` from now. The timer does not keep the process alive. */
  after(delayMs: number, callback: () => void): Timer;
  /** @internal During a callback: a time before which all that reached our sockets has been read. */
  readonly caughtUpAt?: number;
}

/** Draws uniformly from [0, 1). */
export type Random = () => number;

/** Node runs a longer timeout at once. */
export const MAX_TIMEOUT_MS = 2 ** 31 - 1;

const { hrtime } = process;
const start = hrtime();
/** A test runner's fake stands still, and would stay ours after the test had put it away. */
const isHrtimeReal = String(start) !== String(hrtime());

/**
 * Returns milliseconds. `performance.now()` would do, but its first use loads a dozen of Node's modules.
 * `uptime()` costs a few times as much as `hrtime()`.
 */
export function monotonicNow(): number {
  if (!isHrtimeReal) return process.uptime() * 1000;
  const time = hrtime();
  return (time[0] - start[0]) * 1000 + time[1] / 1e6;
}

/** A timer that is later than this was held up by our own process. It is less than a slice. */
const LATE_MS = 5;
/** What we could not send during a stall goes out after it, and its answer needs time to return. */
const MAX_GRACE_MS = 250;
/** A process that stays busy holds a timer for a few times its lateness, and no longer than this. */
const MAX_HOLD_MS = 1000;
/** However long its turns are, it gets as many as TCP, TLS and HTTP/2 take to connect. */
const MIN_HELD_TURNS = 3;

let caughtUpAt = 0;

/**
 * Node runs timers before it reads sockets, so after a stall a timer would blame a peer whose answer
 * is waiting to be read. This one always lets the sockets be read first. If it finds itself late,
 * it also gives peers a moment, and then waits until the event loop has worked off its backlog.
 */
class SystemTimer implements Timer {
  private timeout: NodeJS.Timeout | undefined;
  private immediate: NodeJS.Immediate | undefined;
  private heldTurns = 0;
  private holdUntil = 0;

  constructor(
    delayMs: number,
    private readonly callback: () => void,
  ) {
    this.wait(delayMs);
  }

  cancel(): void {
    clearTimeout(this.timeout);
    clearImmediate(this.immediate);
  }

  /** A negative delay counts as lateness. */
  private wait(delayMs: number): void {
    const step = Math.min(Math.max(Math.ceil(delayMs), 0), MAX_TIMEOUT_MS);
    const dueAt = monotonicNow() + delayMs;
    this.timeout = setTimeout(() => {
      if (step < delayMs) this.wait(delayMs - step);
      else this.fallDue(dueAt);
    }, step).unref();
  }

  private fallDue(dueAt: number): void {
    const now = monotonicNow();
    const lateMs = now - dueAt;
    const isLate = lateMs > LATE_MS;
    const turn = this.heldTurns++;
    if (turn === 0 && isLate) {
      this.holdUntil = now + Math.min(4 * lateMs, MAX_HOLD_MS);
      return this.wait(Math.min(lateMs, MAX_GRACE_MS));
    }
    // Only the shortest wait shows by being on time that the loop has nothing long left to do.
    if (turn === 1 || (isLate && (turn < MIN_HELD_TURNS || now < this.holdUntil))) {
      return this.wait(1);
    }
    this.immediate = setImmediate(() => {
      caughtUpAt = now;
      this.callback();
    });
  }
}

export const systemClock: Clock = {
  now: monotonicNow,
  after: (delayMs, callback) => new SystemTimer(delayMs, callback),
  get caughtUpAt() {
    return caughtUpAt;
  },
};

/** Keeps the process alive until it is cancelled. */
export function holdProcess(): Timer {
  const interval = setInterval(() => undefined, MAX_TIMEOUT_MS);
  return { cancel: () => clearInterval(interval) };
}

/** How long other work may be kept waiting. */
const SLICE_MS = 8;
const STEPS_BETWEEN_CHECKS = 16;

/**
 * Runs `steps` to its end, letting the event loop turn whenever it has taken a slice of time.
 * A short job finishes before this returns. It stops for good once `wanted` is false, or once a
 * step throws, which goes to `failed` if there is one.
 */
export function runInSlices<T>(
  steps: Iterator<void, T>,
  wanted: () => boolean,
  done: (result: T) => void,
  failed?: (error: unknown) => void,
): void {
  const until = monotonicNow() + SLICE_MS;
  for (let count = 1; wanted(); count++) {
    let step: IteratorResult<void, T>;
    try {
      step = steps.next();
    } catch (error) {
      if (!failed) throw error;
      return failed(error);
    }
    if (step.done) return done(step.value);
    if (count % STEPS_BETWEEN_CHECKS === 0 && monotonicNow() > until) {
      setImmediate(() => runInSlices(steps, wanted, done, failed));
      return;
    }
  }
}
