import type { Clock, Timer } from '../util/clock';
import { DeadlineHeap } from '../util/timer-queue';

/** A clock that moves only when told to. Pass it as `clock` to test timeouts without waiting. */
export class ManualClock implements Clock {
  private readonly timers = new DeadlineHeap();
  private time = 0;

  /** How many timers are waiting. */
  get pending(): number {
    return this.timers.size;
  }

  now(): number {
    return this.time;
  }

  after(delayMs: number, callback: () => void): Timer {
    return this.timers.add(this.time + Math.max(delayMs, 0), callback);
  }

  /** Moves time on, running each timer that falls due at its own time, new ones included. */
  advance(ms: number): void {
    if (!Number.isFinite(ms) || ms < 0) throw new RangeError(`cannot advance a clock by ${ms} ms`);
    const end = this.time + ms;
    for (let due = this.timers.first; due && due.at <= end; due = this.timers.first) {
      due.cancel();
      this.time = Math.max(this.time, due.at);
      due.callback();
    }
    this.time = Math.max(this.time, end);
  }
}
