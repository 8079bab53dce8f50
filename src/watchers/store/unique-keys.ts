import type { Entry, Held } from './entry';
import type { Table } from './table';

/** For each table, the entry that last took each key. It may have lost it since. */
const indexes = new WeakMap<object, Map<string, Entry<unknown>>>();

/**
 * Finds the `offered` values whose key another resource has, and returns the name of that resource
 * for each. It judges a response as a whole, so keys may be swapped, or taken from a resource that
 * `isLeaving`. The holder of a key keeps it, and otherwise the first to ask gets it.
 */
export function findConflicts<T>(
  table: Table<T>,
  offered: ReadonlyMap<Entry<T>, Held<T>>,
  isLeaving: (entry: Entry<T>) => boolean,
): Map<Entry<T>, string> {
  const index = (indexes.get(table) ?? new Map()) as Map<string, Entry<T>>;
  indexes.set(table, index);
  const keyOf = (held: Held<T>): string => table.type.keyOf?.(held.value) ?? '';
  const holderOf = (key: string): Entry<T> | undefined => {
    const entry = index.get(key);
    const holds = entry?.held && table.entries.get(entry.name) === entry;
    return holds && entry.held && keyOf(entry.held) === key ? entry : undefined;
  };
  if (index.size > 2 * table.entries.size) {
    for (const key of index.keys()) if (!holderOf(key)) index.delete(key);
  }

  const winners = new Map<string, Entry<T>>();
  const losers = new Map<Entry<T>, string>();
  for (const [entry, held] of offered) {
    const key = keyOf(held);
    const holder = holderOf(key);
    const next = holder && offered.get(holder);
    const stays = holder && (next ? keyOf(next) === key : !isLeaving(holder));
    const owner = stays ? holder : (winners.get(key) ?? entry);
    if (owner === entry) winners.set(key, entry);
    else losers.set(entry, owner.name);
  }
  // A loser keeps its old value, and so its old key. The loop also visits those that it adds.
  for (const loser of losers.keys()) {
    if (!loser.held) continue;
    const key = keyOf(loser.held);
    const taker = winners.get(key);
    if (taker && winners.delete(key)) losers.set(taker, loser.name);
  }
  for (const [key, entry] of winners) index.set(key, entry);
  return losers;
}
