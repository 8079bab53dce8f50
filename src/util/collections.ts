import type { Random } from './clock';

/** An array that was filtered or pushed to has room for 16 more. This is a copy to keep instead. */
export function trimmed<T>(items: readonly T[]): T[] {
  return items.slice();
}

/** Gives the type of a list that a validator has already found not to be empty. */
export function atLeastOne<T>(items: readonly T[]): readonly [T, ...T[]] {
  if (items.length === 0) throw new RangeError('The list is empty');
  return items as [T, ...T[]];
}

/** Whether it is what JSON calls an object: not null, and not an array. */
export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

/** Draws items in proportion to their weights, in O(log n). */
export class WeightedChoice<T extends { readonly weight: number }> {
  private readonly items: readonly T[];
  /** It is unset for one item, as is usual. */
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
