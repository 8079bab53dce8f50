// What a table keeps beside its entries: aliases, globs, unique keys and values that it has dropped.
import type { Clock, Timer } from '../../util/clock';
import { type Entry, type Held, lifetimeOf } from './entry';
import type { Table } from './table';

/**
 * Which entries of a table hold a resource under an alias. A server speaks of it by its real name.
 */
export class Aliases<T> {
  private readonly byRealName = new Map<string, Set<Entry<T>>>();
  private readonly realNames = new Map<Entry<T>, string>();

  constructor(private readonly entries: ReadonlyMap<string, Entry<T>>) {}

  /** `entry` now stands for the resource called `realName`. */
  bind(entry: Entry<T>, realName: string): void {
    this.unbind(entry);
    if (entry.name === realName) return;
    this.realNames.set(entry, realName);
    this.byRealName.set(realName, (this.byRealName.get(realName) ?? new Set()).add(entry));
    // The table does not say when it lets an entry go.
    if (this.realNames.size <= 2 * this.entries.size) return;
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
    return this.entries.get(entry.name) === entry;
  }
}

/**
 * The glob collections of one table. A subscription to `a/*` covers every `a/x` with the same
 * query. The glob has an entry of its own, which never has a value.
 */
export class Globs<T> {
  private readonly membersByGlob = new Map<string, Set<Entry<T>>>();

  constructor(private readonly entries: ReadonlyMap<string, Entry<T>>) {}

  /** The subscribed glob that covers `name`. */
  over(name: string): Entry<T> | undefined {
    const glob = globOf(name);
    return glob === name ? undefined : this.entries.get(glob);
  }

  membersOf(glob: string): Entry<T>[] {
    return [...(this.membersByGlob.get(glob) ?? [])];
  }

  add(entry: Entry<T>): void {
    const glob = globOf(entry.name);
    if (glob === entry.name) return;
    this.membersByGlob.set(glob, (this.membersByGlob.get(glob) ?? new Set()).add(entry));
  }

  delete(entry: Entry<T>): void {
    const glob = globOf(entry.name);
    const members = this.membersByGlob.get(glob);
    if (members?.delete(entry) && members.size === 0) this.membersByGlob.delete(glob);
  }
}

function globOf(name: string): string {
  const end = name.includes('?') ? name.indexOf('?') : name.length;
  const slash = name.lastIndexOf('/', end);
  return slash < 0 ? name : `${name.slice(0, slash)}/*${name.slice(end)}`;
}

/** Keeps the keys of a table's resources distinct, as those of scoped routes must be. */
export class UniqueKeys<T> {
  /** The entry that last took each key. It may have lost the key since. */
  private readonly index = new Map<string, Entry<T>>();

  constructor(private readonly table: Table<T>) {}

  /**
   * Finds the `offered` values whose key another resource has, and returns the name of that resource
   * for each. It judges a response as a whole, so keys may be swapped, or taken from a resource that
   * `isLeaving`. The holder of a key keeps it, and otherwise the first to ask gets it.
   */
  findConflicts(
    offered: ReadonlyMap<Entry<T>, Held<T>>,
    isLeaving: (entry: Entry<T>) => boolean,
  ): Map<Entry<T>, string> {
    const { index, table } = this;
    const keyOf = (held: Held<T>): string => table.type.keyOf?.(held.value) ?? '';
    const holderOf = (key: string): Entry<T> | undefined => {
      const entry = index.get(key);
      const isLive = entry?.held && table.entries.get(entry.name) === entry;
      return isLive && entry.held && keyOf(entry.held) === key ? entry : undefined;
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
}

const KEEP_MS = 60_000;
const MAX_RESOURCES = 256;
const MAX_BYTES = 16 * 1024 * 1024;

/**
 * Resources that were unsubscribed a moment ago. A server that missed the unsubscription believes
 * that we still hold them, and will not send them again if they are watched again.
 */
export class RecentlyDropped<T> {
  /** The oldest comes first. Loading `lru-cache` for this would stall the first change of a route. */
  private readonly kept = new Map<string, { held: Held<T>; until: number }>();
  private bytes = 0;
  private timer: Timer | undefined;

  constructor(private readonly clock: Clock) {}

  remember(name: string, held: Held<T>): void {
    this.forget(name);
    if (held.bytes.length > MAX_BYTES) return;
    const until = Math.min(this.clock.now() + KEEP_MS, lifetimeOf(held)?.expiresAt ?? Infinity);
    this.kept.set(name, { held, until });
    this.bytes += held.bytes.length;
    for (const oldest of this.kept.keys()) {
      if (this.kept.size <= MAX_RESOURCES && this.bytes <= MAX_BYTES) break;
      this.forget(oldest);
    }
    this.timer?.cancel();
    this.timer = this.clock.after(KEEP_MS, () => this.clear());
  }

  get(name: string): Held<T> | undefined {
    const kept = this.kept.get(name);
    return kept && kept.until > this.clock.now() ? kept.held : undefined;
  }

  forget(name: string): void {
    const kept = this.kept.get(name);
    if (!kept) return;
    this.kept.delete(name);
    this.bytes -= kept.held.bytes.length;
  }

  clear(): void {
    this.timer?.cancel();
    this.kept.clear();
    this.bytes = 0;
  }
}
