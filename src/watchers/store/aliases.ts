import type { Entry } from './entry';
import type { Table } from './table';

const indexes = new WeakMap<object, unknown>();

/**
 * Which entries of a table hold a resource under an alias. A server speaks of it by its real name.
 */
export class Aliases<T> {
  private readonly byRealName = new Map<string, Set<Entry<T>>>();
  private readonly realNames = new Map<Entry<T>, string>();

  private constructor(private readonly table: Table<T>) {}

  /** Unset for a table that has never held a resource under an alias. */
  static of<T>(table: Table<T>): Aliases<T> | undefined {
    return indexes.get(table) as Aliases<T> | undefined;
  }

  static open<T>(table: Table<T>): Aliases<T> {
    const index = Aliases.of(table) ?? new Aliases(table);
    indexes.set(table, index);
    return index;
  }

  /** `entry` now stands for the resource called `realName`. */
  bind(entry: Entry<T>, realName: string): void {
    this.unbind(entry);
    if (entry.name === realName) return;
    this.realNames.set(entry, realName);
    this.byRealName.set(realName, (this.byRealName.get(realName) ?? new Set()).add(entry));
    // The table does not say when it lets an entry go.
    if (this.realNames.size <= 2 * this.table.entries.size) return;
    for (const known of this.realNames.keys()) if (!this.isLive(known)) this.unbind(known);
  }

  unbind(entry: Entry<T>): void {
    const realName = this.realNames.get(entry);
    if (realName === undefined) return;
    this.realNames.delete(entry);
    const entries = this.byRealName.get(realName);
    entries?.delete(entry);
    if (entries?.size === 0) this.byRealName.delete(realName);
  }

  holders(realName: string): Entry<T>[] {
    return [...(this.byRealName.get(realName) ?? [])].filter(entry => this.isLive(entry));
  }

  private isLive(entry: Entry<T>): boolean {
    return this.table.entries.get(entry.name) === entry;
  }
}
