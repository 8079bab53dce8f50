export interface Timer {
  cancel(): void;
}

/** The time source behind every TTL, backoff and timeout. Replace it to test without waiting. */
export interface Clock {
  /** Milliseconds since an arbitrary start. It never goes back. */
  now(): number;
  /** Runs `callback` once, `delayMs` from now. The timer does not keep the process alive. */
  after(delayMs: number, callback: () => void): Timer;
}

/** Uniform in [0, 1). */
export type Random = () => number;

/** Node runs a longer timeout at once. */
export const MAX_TIMEOUT_MS = 2 ** 31 - 1;

const { hrtime } = process;
const start = hrtime();
/** A test runner's fake stands still, and would stay ours after the test had put it away. */
const isHrtimeReal = String(start) !== String(hrtime());

/**
 * In milliseconds. `performance.now()` would do, but its first use loads a dozen of Node's modules.
 * `uptime()` costs a few times as much as `hrtime()`.
 */
export function monotonicNow(): number {
  if (!isHrtimeReal) return process.uptime() * 1000;
  const time = hrtime();
  return (time[0] - start[0]) * 1000 + time[1] / 1e6;
}

export const systemClock: Clock = {
  now: monotonicNow,
  after(delayMs, callback) {
    let timeout: NodeJS.Timeout;
    const wait = (remaining: number): void => {
      const step = Math.min(Math.ceil(remaining), MAX_TIMEOUT_MS);
      timeout = setTimeout(
        step < remaining ? () => wait(remaining - step) : callback,
        step,
      ).unref();
    };
    wait(Math.max(delayMs, 0));
    return { cancel: () => clearTimeout(timeout) };
  },
};

/** Keeps the process alive until it is cancelled. */
export function holdProcess(): Timer {
  const interval = setInterval(() => undefined, MAX_TIMEOUT_MS);
  return { cancel: () => clearInterval(interval) };
}
