import { fold } from './text';

/** Longer than any name in the schema, and it bounds the cost of a comparison. */
const MAX_LENGTH = 200;

export interface Nearest {
  readonly name: string;
  /** Whether it is so close that it is a slip of the hand, and not some other name. */
  readonly isSlip: boolean;
}

const withoutDigits = (name: string): string => name.replace(/\d/g, '');

/** Counts insertions, deletions, replacements and swaps of neighbours. It gives up at `limit`. */
function distance(first: string, second: string, limit: number): number {
  let shared = 0;
  while (shared < first.length && first[shared] === second[shared]) shared++;
  const [a, b] = [first.slice(shared), second.slice(shared)];
  let older: number[] = [];
  let previous = Array.from({ length: b.length + 1 }, (_, j) => j);
  for (let i = 1; i <= a.length; i++) {
    const row = [i];
    for (let j = 1; j <= b.length; j++) {
      const swapped = a[i - 1] === b[j - 2] && a[i - 2] === b[j - 1];
      row[j] = Math.min(
        (previous[j] ?? Infinity) + 1,
        (row[j - 1] ?? Infinity) + 1,
        (previous[j - 1] ?? Infinity) + (a[i - 1] === b[j - 1] ? 0 : 1),
        swapped ? (older[j - 2] ?? Infinity) + 1 : Infinity,
      );
    }
    if (Math.min(...row) >= limit) return limit;
    [older, previous] = [previous, row];
  }
  return previous[b.length] ?? Infinity;
}

/** The name that `written` most resembles, if it resembles any. Case and separators are free. */
export function nearest(written: string, names: Iterable<string>): Nearest | undefined {
  if (written.length > MAX_LENGTH) return undefined;
  const word = fold(written);
  let best: string | undefined;
  let least = Math.min(Math.max(Math.floor(word.length / 3), 1), 5) + 1;
  for (const name of names) {
    const other = fold(name);
    if (Math.abs(other.length - word.length) >= least) continue;
    const edits = distance(word, other, least);
    if (edits < least) [best, least] = [name, edits];
  }
  if (best === undefined) return undefined;
  // `http3_options` is no slip for `http2_options`, nor `v2` for `v3`.
  const isSibling = least > 0 && withoutDigits(word) === withoutDigits(fold(best));
  return { name: best, isSlip: !isSibling && least <= (word.length < 8 ? 1 : 2) };
}

/** The end of a message about a name that is not known. */
export function didYouMean(name: string | undefined): string {
  return name ? `; did you mean ${name}?` : '';
}
