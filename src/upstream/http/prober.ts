import { Backoff } from '../../util/backoff';
import type { Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';

interface Probed {
  reach(wanted: AbortSignal): Promise<void>;
  failed(error: unknown): void;
  recovered(): void;
}

/** Short, because an endpoint that is back gets no request until a probe has found that out. */
const PROBING = { initialMs: 100, maxMs: 2000, multiplier: 1.6 };
/** An endpoint that fails again sooner than this has not really been back. */
const STEADY_MS = 10_000;

/** Connects to an endpoint that is down, at growing intervals, until it answers. */
export class Prober {
  private readonly backoff: Backoff;
  private abort: AbortController | undefined;
  private timer: Timer | undefined;
  private recoveredAt = -Infinity;

  constructor(
    private readonly probed: Probed,
    private readonly env: Environment,
  ) {
    this.backoff = new Backoff(PROBING, env.random);
  }

  get isRunning(): boolean {
    return this.abort !== undefined;
  }

  start(when: 'now' | 'soon'): void {
    if (this.abort) return;
    if (this.env.clock.now() - this.recoveredAt > STEADY_MS) this.backoff.reset();
    this.abort = new AbortController();
    if (when === 'now') void this.probe(this.abort.signal);
    else this.schedule(this.abort.signal);
  }

  stop(): void {
    this.timer?.cancel();
    this.abort?.abort();
    this.abort = undefined;
  }

  private schedule(wanted: AbortSignal): void {
    this.timer = this.env.clock.after(this.backoff.next(), () => void this.probe(wanted));
  }

  private async probe(wanted: AbortSignal): Promise<void> {
    try {
      await this.probed.reach(wanted);
    } catch (error) {
      if (wanted.aborted) return;
      this.schedule(wanted);
      return this.probed.failed(error);
    }
    if (wanted.aborted) return;
    this.stop();
    this.recoveredAt = this.env.clock.now();
    this.probed.recovered();
  }
}
