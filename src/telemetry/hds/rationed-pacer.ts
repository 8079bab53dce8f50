import { ProbePacer, type Task } from '../../upstream/health/pacer';
import type { Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';

const PROBES_PER_SECOND = 1000;
const BURST = 100;
const TICK_MS = 10;

/** Also limits how many probes begin in a second, whatever intervals their checks ask for. */
export class RationedPacer extends ProbePacer {
  private readonly due = new Set<Task>();
  private allowance = BURST;
  private countedAt: number;
  private tick: Timer | undefined;

  constructor(private readonly env: Environment) {
    super(env.clock);
    this.countedAt = env.clock.now();
  }

  override add(task: Task): void {
    this.due.add(task);
    if (!this.tick) this.release();
  }

  override remove(task: Task): void {
    super.remove(task);
    if (!this.due.delete(task) || this.due.size > 0) return;
    this.tick?.cancel();
    this.tick = undefined;
  }

  private release(): void {
    const { clock } = this.env;
    const now = clock.now();
    const earned = ((now - this.countedAt) * PROBES_PER_SECOND) / 1000;
    this.allowance = Math.min(this.allowance + earned, BURST);
    this.countedAt = now;
    for (const task of this.due) {
      if (this.allowance < 1) break;
      this.allowance--;
      this.due.delete(task);
      super.add(task);
    }
    this.tick = this.due.size > 0 ? clock.after(TICK_MS, () => this.release()) : undefined;
  }
}

/** Completes a sentence about a server that asks for more probes than will be made. */
export function excessOf(probesPerSecond: number): string | undefined {
  if (probesPerSecond <= PROBES_PER_SECOND) return undefined;
  return `asks for over ${PROBES_PER_SECOND} probes a second, so they are made less often`;
}
