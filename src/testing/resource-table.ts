import type { Entry } from './resource';

/** What the control plane serves of one type. */
export class ResourceTable {
  readonly entries = new Map<string, Entry>();
  /** The entries with a TTL, so that a heartbeat need not visit the rest. */
  readonly expiring = new Map<string, Entry>();
  /** Counts the changes. It is the type's State-of-the-World version. */
  revision = 0;

  constructor(readonly typeUrl: string) {}

  set(entry: Entry): void {
    this.entries.set(entry.name, entry);
    if (entry.ttlMs === undefined) this.expiring.delete(entry.name);
    else this.expiring.set(entry.name, entry);
  }

  delete(name: string): void {
    this.entries.delete(name);
    this.expiring.delete(name);
  }
}
