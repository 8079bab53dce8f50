const SLOTS = 10;

/**
 * A profile's retry budget: a share of the requests within a window, and a reserve for when there
 * are few. The window moves in tenths.
 */
export class RetryBudget {
  /** Each tenth's requests and retries, indexed by its number since the clock began. */
  private readonly requests = new Array<number>(SLOTS).fill(0);
  private readonly retries = new Array<number>(SLOTS).fill(0);
  private slot = 0;

  constructor(
    readonly ratio: number,
    readonly perSecond: number,
    readonly windowMs: number,
  ) {}

  earn(now: number): void {
    this.count(this.requests, now);
  }

  spend(now: number): boolean {
    this.advance(now);
    const allowed = (this.perSecond * this.windowMs) / 1000 + this.ratio * sum(this.requests);
    // The ratio comes as a 32-bit float, which may fall just short of what was meant.
    if (sum(this.retries) + 1 > allowed * (1 + 1e-6)) return false;
    this.count(this.retries, now);
    return true;
  }

  private count(counts: number[], now: number): void {
    this.advance(now);
    const index = this.slot % SLOTS;
    counts[index] = (counts[index] ?? 0) + 1;
  }

  private advance(now: number): void {
    const slot = Math.floor((now * SLOTS) / this.windowMs);
    for (let past = Math.max(this.slot, slot - SLOTS) + 1; past <= slot; past++) {
      this.requests[past % SLOTS] = this.retries[past % SLOTS] = 0;
    }
    this.slot = Math.max(this.slot, slot);
  }
}

function sum(counts: readonly number[]): number {
  return counts.reduce((a, b) => a + b, 0);
}
