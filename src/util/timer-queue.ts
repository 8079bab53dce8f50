import type { Clock, Timer } from './clock';
import { DeadlineHeap } from './deadline-heap';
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
