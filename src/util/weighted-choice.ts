import { trimmed } from './arrays';
import type { Random } from './clock';

/** Draws items in proportion to their weights, in O(log n). */
export class WeightedChoice<T extends { readonly weight: number }> {
  private readonly items: readonly T[];
  /** Unset for one item, as is usual. */
  private readonly runningTotals: number[] | undefined;
  private total = 0;

  constructor(items: readonly T[]) {
    this.items = trimmed(items);
    if (items.length > 1) this.runningTotals = items.map(({ weight }) => (this.total += weight));
  }

  choose(random: Random): T | undefined {
    let low = 0;
    let high = this.items.length - 1;
    const point = high > 0 ? random() * this.total : 0;
    while (low < high) {
      const middle = (low + high) >>> 1;
      if (point < (this.runningTotals?.[middle] ?? 0)) high = middle;
      else low = middle + 1;
    }
    return this.items[low];
  }
}
