/** An array that was filtered or pushed to has room for 16 more. This is a copy to keep instead. */
export function trimmed<T>(items: readonly T[]): T[] {
  return items.slice();
}
