import type { Clock } from '../../util/clock';
import { XdsError } from '../../util/errors';

/** Each resource has a shorter limit of its own, unless the bootstrap or the server removes it. */
const PATIENCE_MS = 60_000;

/** Something that has no answer yet, and the requests that are waiting for it to change. */
export abstract class Pending {
  /** How many requests are waiting for it or using it. */
  requests = 0;
  onIdle: (() => void) | undefined;
  waiting: Set<() => void> | undefined;

  abstract explain(error: XdsError): XdsError;

  hold(): void {
    this.requests++;
  }

  release(): void {
    if (--this.requests === 0) this.onIdle?.();
  }

  protected wake(): void {
    const { waiting } = this;
    if (!waiting) return;
    for (const retry of [...waiting]) if (waiting.has(retry)) retry();
    if (waiting.size === 0) this.waiting = undefined;
  }
}

/** Calls `look` after each change until it has an answer. Returns a function that cancels. */
export function wait<T>(
  clock: Clock,
  first: Pending,
  look: () => T | XdsError | Pending,
  done: (result: T | XdsError) => void,
): () => void {
  let pending: Pending | undefined;
  const moveTo = (next: Pending | undefined): void => {
    const previous = pending;
    if (next === previous) return;
    pending = next;
    next?.hold();
    if (next) (next.waiting ??= new Set()).add(retry);
    else timer.cancel();
    previous?.waiting?.delete(retry);
    previous?.release();
  };
  const finish = (result: T | XdsError): void => {
    moveTo(undefined);
    done(result);
  };
  const retry = (): void => {
    const result = look();
    if (result instanceof Pending) moveTo(result);
    else finish(result);
  };
  const timer = clock.after(PATIENCE_MS, () => {
    const problem = `The routes did not arrive within ${PATIENCE_MS / 1000} s. Check the control plane`;
    finish(first.explain(new XdsError('RESOURCE_TIMEOUT', problem)));
  });
  moveTo(first);
  return () => moveTo(undefined);
}
