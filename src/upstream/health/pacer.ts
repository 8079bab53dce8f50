import type { Clock } from '../../util/clock';

const SLOTS = 64;
/** A probe gives up its slot after this long, so that silent endpoints cannot hold up the rest. */
const HOLD_MS = 100;

/** Is given a function to call when it has finished. */
export type Task = (done: () => void) => void;

/** Limits how many of a cluster's probes begin at once. They begin in the order they were due. */
export class ProbePacer {
  private free = SLOTS;
  private readonly waiting = new Set<Task>();

  constructor(private readonly clock: Clock) {}

  add(task: Task): void {
    if (this.free > 0) this.begin(task);
    else this.waiting.add(task);
  }

  remove(task: Task): void {
    this.waiting.delete(task);
  }

  private begin(task: Task): void {
    this.free--;
    let isHeld = true;
    const done = (): void => {
      if (!isHeld) return;
      isHeld = false;
      timer.cancel();
      // In a later turn, or probes that fail without any I/O would all run in this one.
      setImmediate(() => this.next());
    };
    const timer = this.clock.after(HOLD_MS, done);
    task(done);
  }

  private next(): void {
    this.free++;
    const [task] = this.waiting;
    if (!task) return;
    this.waiting.delete(task);
    this.begin(task);
  }
}
