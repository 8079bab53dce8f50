import type { Clock, Timer } from './clock';
import { isShortage, SHORTAGE_RETRY_MS } from './descriptors';

/** A clock that runs any number of timers on a single timer of the clock beneath it. */
export class TimerQueue implements Clock {
  private readonly heap = new DeadlineHeap(() => this.disarm());
  private timer: Timer | undefined;
  private armedFor = Infinity;

  constructor(private readonly clock: Clock) {}

  now(): number {
    return this.clock.now();
  }

  after(delayMs: number, callback: () => void): Timer {
    const deadline = this.heap.add(this.clock.now() + Math.max(delayMs, 0), callback);
    this.arm();
    return deadline;
  }

  private arm(): void {
    const at = this.heap.first?.at ?? Infinity;
    if (at >= this.armedFor) return;
    this.disarm();
    this.armedFor = at;
    this.timer = this.clock.after(at - this.clock.now(), () => this.fire(at));
  }

  private disarm(): void {
    this.timer?.cancel();
    this.timer = undefined;
    this.armedFor = Infinity;
  }

  private run(callback: () => void): void {
    try {
      callback();
    } catch (error) {
      if (!isShortage(error)) throw error;
      this.after(SHORTAGE_RETRY_MS, callback);
    }
  }

  private fire(armedFor: number): void {
    // A system timer may fire a fraction of a millisecond early. What has fallen due since the
    // sockets were last read waits for the next.
    const now = Math.max(this.clock.caughtUpAt ?? this.clock.now(), armedFor);
    try {
      for (let due = this.heap.first; due && due.at <= now; due = this.heap.first) {
        due.cancel();
        this.run(due.callback);
      }
    } finally {
      this.disarm();
      this.arm();
    }
  }
}

class Deadline implements Timer {
  /** Its place in the heap, or -1 once it has left. */
  index = -1;

  constructor(
    private readonly heap: DeadlineHeap,
    readonly at: number,
    readonly order: number,
    readonly callback: () => void,
  ) {}

  cancel(): void {
    this.heap.remove(this);
  }

  precedes(other: Deadline): boolean {
    return this.at === other.at ? this.order < other.order : this.at < other.at;
  }
}

/** Callbacks by due time, then by insertion. Adding and cancelling are O(log n). */
export class DeadlineHeap {
  private readonly items: Deadline[] = [];
  private added = 0;

  /** `onEmpty` runs whenever the last deadline leaves. */
  constructor(private readonly onEmpty?: () => void) {}

  get size(): number {
    return this.items.length;
  }

  get first(): Deadline | undefined {
    return this.items[0];
  }

  add(at: number, callback: () => void): Deadline {
    const deadline = new Deadline(this, at, this.added++, callback);
    this.settle(deadline, this.items.push(deadline) - 1);
    return deadline;
  }

  remove(deadline: Deadline): void {
    const { index } = deadline;
    if (index < 0) return;
    deadline.index = -1;
    const last = this.items.pop();
    if (last && last !== deadline) this.settle(last, index);
    if (this.items.length === 0) this.onEmpty?.();
  }

  /** Moves `item` up or down from the hole at `start` to where it belongs. */
  private settle(item: Deadline, start: number): void {
    const { items } = this;
    let hole = start;
    const fillWith = (other: Deadline): void => {
      items[hole] = other;
      [hole, other.index] = [other.index, hole];
    };
    for (let up = items[(hole - 1) >> 1]; up && item.precedes(up); up = items[(hole - 1) >> 1]) {
      fillWith(up);
    }
    for (;;) {
      const left = items[2 * hole + 1];
      const right = items[2 * hole + 2];
      const child = left && right?.precedes(left) ? right : left;
      if (!child?.precedes(item)) break;
      fillWith(child);
    }
    items[hole] = item;
    item.index = hole;
  }
}
