import type { Entry } from './entry';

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
