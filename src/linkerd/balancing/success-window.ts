const SLICES = 10;

/** Exact counts of the answers in a trailing window, which moves on a tenth at a time. */
export class SuccessWindow {
  total = 0;
  successes = 0;
  private readonly totals = new Array<number>(SLICES).fill(0);
  private readonly good = new Array<number>(SLICES).fill(0);
  private readonly sliceMs: number;
  /** Counted from `start`. */
  private slice = 0;

  constructor(
    windowMs: number,
    private readonly start: number,
  ) {
    this.sliceMs = Math.max(windowMs / SLICES, 1);
  }

  record(success: boolean, now: number): void {
    const { totals, good } = this;
    const slice = Math.floor((now - this.start) / this.sliceMs);
    for (let aged = Math.min(slice - this.slice, SLICES); aged > 0; aged--) {
      const index = (this.slice + aged) % SLICES;
      this.total -= totals[index] as number;
      this.successes -= good[index] as number;
      totals[index] = good[index] = 0;
    }
    this.slice = slice;
    this.total++;
    (totals[slice % SLICES] as number)++;
    if (!success) return;
    this.successes++;
    (good[slice % SLICES] as number)++;
  }
}
