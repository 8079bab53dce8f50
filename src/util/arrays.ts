/** An array that was filtered or pushed to has room for 16 more. This is a copy to keep instead. */
export function trimmed<T>(items: readonly T[]): T[] {
  return items.slice();
}

/** For a list that a validator has already found not to be empty. */
export function atLeastOne<T>(items: readonly T[]): readonly [T, ...T[]] {
  if (items.length === 0) throw new RangeError('The list is empty');
  return items as [T, ...T[]];
}
