import type { Random } from '../../util/clock';

interface Entry<T> {
  readonly item: T;
  due: number;
  /** The wait between its turns: one over its weight when it last had one. */
  period: number;
}

/** Keeps an item whose weight has all but vanished in the rotation. */
const MIN_WEIGHT = 1e-6;
/** Time starts again from zero here, before short periods are lost to rounding. */
const MAX_TIME = 1e6;

/**
 * Gives turns in proportion to weight, evenly interleaved, in O(log n): earliest deadline first.
 * An item's weight is read at each of its turns, and by `update`.
 */
export class WeightedScheduler<T> {
  private heap: Entry<T>[] = [];
  private now = 0;

  constructor(
    private readonly weightOf: (item: T) => number,
    private readonly random: Random,
  ) {}

  /** Items that stay keep their progress, so that frequent updates favour nobody. */
  update(items: readonly T[]): void {
    const left = new Map(
      this.heap.map(({ item, due, period }) => [item, (due - this.now) / period]),
    );
    this.now = 0;
    this.heap = items.map(item => {
      const period = this.periodOf(item);
      return { item, period, due: (left.get(item) ?? this.random()) * period };
    });
    // A sorted array is a heap.
    this.heap.sort((a, b) => a.due - b.due);
  }

  next(): T | undefined {
    if (this.now > MAX_TIME) this.update(this.heap.map(({ item }) => item));
    const { heap } = this;
    const first = heap[0];
    if (!first) return undefined;
    this.now = first.due;
    first.period = this.periodOf(first.item);
    first.due += first.period;
    let at = 0;
    for (;;) {
      let child = 2 * at + 1;
      if ((heap[child + 1]?.due ?? Infinity) < (heap[child]?.due ?? Infinity)) child++;
      const earlier = heap[child];
      if (!earlier || earlier.due > first.due) break;
      heap[at] = earlier;
      at = child;
    }
    heap[at] = first;
    return first.item;
  }

  private periodOf(item: T): number {
    return 1 / Math.max(this.weightOf(item), MIN_WEIGHT);
  }
}
