import type { Clock, Timer } from '../../util/clock';

const SWEEP_MS = 1000;

/**
 * The alarms of one clock that are not due before its next sweep. Most are cleared by then, and so
 * never cost a timer.
 */
class Distant {
  readonly alarms: Alarm[] = [];
  private sweepAt: number | undefined;

  constructor(private readonly clock: Clock) {}

  /** Its place, or -1 if it is due too soon. */
  add(alarm: Alarm, at: number, now: number): number {
    if (at <= (this.sweepAt ?? now + SWEEP_MS)) return -1;
    if (this.sweepAt === undefined) {
      this.sweepAt = now + SWEEP_MS;
      this.clock.after(SWEEP_MS, () => this.sweep());
    }
    return this.alarms.push(alarm) - 1;
  }

  private sweep(): void {
    this.sweepAt = undefined;
    for (const alarm of this.alarms.splice(0)) alarm.startTimer();
  }
}

const DISTANT = new WeakMap<Clock, Distant>();

/** A timer that is nearly free to set and to clear. */
export abstract class Alarm {
  private at = Infinity;
  private place = -1;
  private timer: Timer | undefined = undefined;
  private readonly distant: Distant;

  constructor(protected readonly clock: Clock) {
    let distant = DISTANT.get(clock);
    if (!distant) DISTANT.set(clock, (distant = new Distant(clock)));
    this.distant = distant;
  }

  /** What has fallen due since `at` must be set again, so that the sockets are read first. */
  protected abstract ring(at: number): void;

  /** Makes it ring no later than `at`. */
  protected ringBy(at: number, now: number): void {
    if (at >= this.at) return;
    this.clear();
    this.at = at;
    this.place = this.distant.add(this, at, now);
    if (this.place < 0) this.startTimer();
  }

  protected clear(): void {
    this.at = Infinity;
    this.timer?.cancel();
    this.timer = undefined;
    if (this.place < 0) return;
    const { alarms } = this.distant;
    const last = alarms.pop();
    if (last && last !== this) {
      alarms[this.place] = last;
      last.place = this.place;
    }
    this.place = -1;
  }

  startTimer(): void {
    const { at, clock } = this;
    this.place = -1;
    this.timer = clock.after(at - clock.now(), () => {
      this.clear();
      this.ring(at);
    });
  }
}
