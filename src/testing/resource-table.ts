import type { Entry } from './resource';

/** What the control plane serves of one type. */
export class ResourceTable {
  readonly entries = new Map<string, Entry>();
  /** The entries with a TTL, so that a heartbeat need not visit the rest. */
  readonly expiring = new Map<string, Entry>();
  /** The name that each alias stands for. */
  private readonly aliases = new Map<string, string>();
  /** Counts the changes. It is the type's State-of-the-World version. */
  revision = 0;

  constructor(readonly typeUrl: string) {}

  /** The entry with this name or alias. */
  find(name: string): Entry | undefined {
    return this.entries.get(name) ?? this.entries.get(this.aliases.get(name) ?? name);
  }

  set(entry: Entry): void {
    this.dropAliases(entry.name);
    for (const alias of entry.aliases) this.aliases.set(alias, entry.name);
    this.entries.set(entry.name, entry);
    if (entry.ttlMs === undefined) this.expiring.delete(entry.name);
    else this.expiring.set(entry.name, entry);
  }

  delete(name: string): void {
    this.dropAliases(name);
    this.entries.delete(name);
    this.expiring.delete(name);
  }

  private dropAliases(name: string): void {
    for (const alias of this.entries.get(name)?.aliases ?? []) {
      if (this.aliases.get(alias) === name) this.aliases.delete(alias);
    }
  }
}
