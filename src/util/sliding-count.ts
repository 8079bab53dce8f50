const SLICES = 10;

/** An exact count of the events in a trailing window, which moves on a tenth at a time. */
export class SlidingCount {
  private readonly counts = new Array<number>(SLICES).fill(0);
  private readonly sliceMs: number;
  /** The number of the newest slice, counted from `start`. */
  private slice = 0;
  private total = 0;

  constructor(
    readonly windowMs: number,
    private readonly start = 0,
  ) {
    this.sliceMs = Math.max(windowMs / SLICES, 1);
  }

  /** Counts `events` more, which may be none, and gives the total of the window that ends now. */
  add(events: number, now: number): number {
    const { counts } = this;
    const slice = Math.max(Math.floor((now - this.start) / this.sliceMs), this.slice);
    for (let next = Math.max(this.slice, slice - SLICES) + 1; next <= slice; next++) {
      this.total -= counts[next % SLICES] as number;
      counts[next % SLICES] = 0;
    }
    this.slice = slice;
    (counts[slice % SLICES] as number) += events;
    return (this.total += events);
  }
}
