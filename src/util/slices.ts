import { monotonicNow } from './clock';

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
