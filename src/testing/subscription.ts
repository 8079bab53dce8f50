// What one stream wants of one type, and what it is owed. The rules are those of Envoy's
// "xDS REST and gRPC protocol" page.
import type { ClientRequest, Response } from './protocol';
import type { Entry, ResourceTable } from './resource';
import { VIRTUAL_HOST } from './type-urls';

/** The glob collection that a name is in: `a/b/c?x=1` is in `a/b/*?x=1` (xRFC TP1). */
function globOf(name: string): string {
  const query = name.includes('?') ? name.indexOf('?') : name.length;
  return `${name.slice(0, name.lastIndexOf('/', query) + 1)}*${name.slice(query)}`;
}

const isGlob = (name: string): boolean => name.includes('/*') && globOf(name) === name;

export abstract class Subscription {
  names = new Set<string>();
  wildcard = false;
  /** The nonce and version of the latest response; empty before the first. */
  nonce = '';
  version = '';

  constructor(readonly table: ResourceTable) {}

  /** Applies a request, and returns the response that it calls for, if any. */
  abstract onRequest(request: ClientRequest): Response | undefined;

  /** The response that tells of the named resources, which have just been set or removed. */
  abstract onChange(names: readonly string[]): Response | undefined;

  covers(name: string): boolean {
    return this.wildcard || this.names.has(name);
  }

  heartbeat(): Response | undefined {
    const entries = this.select(this.table.expiring);
    return entries.length > 0 ? { entries, heartbeat: true } : undefined;
  }

  protected select(entries: ReadonlyMap<string, Entry>): Entry[] {
    if (this.wildcard) return [...entries.values()];
    return [...this.names].flatMap(name => entries.get(name) ?? []);
  }
}

export class SotwSubscription extends Subscription {
  private hasNamed = false;

  onRequest({ names, nonce }: ClientRequest): Response | undefined {
    // The client will repeat itself when it answers the response that this request crossed.
    if (this.nonce && nonce !== this.nonce) return undefined;
    // An empty list is a wildcard only until the stream has named something.
    this.hasNamed ||= names.length > 0;
    const wanted = new Set(names);
    const wildcard = wanted.delete('*') || !this.hasNamed;
    const grew =
      (wildcard && !this.wildcard) || names.some(name => name !== '*' && !this.names.has(name));
    this.names = wanted;
    this.wildcard = wildcard;
    return grew ? { entries: this.select(this.table.entries) } : undefined;
  }

  onChange(names: readonly string[]): Response | undefined {
    if (!names.some(name => this.covers(name))) return undefined;
    return { entries: this.select(this.table.entries) };
  }
}

export class DeltaSubscription extends Subscription {
  private started = false;
  /** With no names, a VHDS client gets the hosts that have no aliases, and asks for the rest. */
  private baseHostsOnly = false;
  /** The aliases of what was sent, which the table has lost by the time a removal is announced. */
  private readonly aliased = new Map<string, readonly string[]>();

  constructor(
    table: ResourceTable,
    private readonly reportMissing = false,
  ) {
    super(table);
  }

  override covers(name: string): boolean {
    if (this.names.has(name) || (name.includes('/') && this.names.has(globOf(name)))) return true;
    const aliases = this.table.entries.get(name)?.aliases ?? this.aliased.get(name);
    if (aliases?.some(alias => this.names.has(alias))) return true;
    return this.wildcard && (!this.baseHostsOnly || aliases?.length === 0);
  }

  protected override select(entries: ReadonlyMap<string, Entry>): Entry[] {
    return [...entries.values()].filter(({ name }) => this.covers(name));
  }

  onRequest({ subscribe, unsubscribe, initialVersions }: ClientRequest): Response | undefined {
    const { entries } = this.table;
    const first = !this.started;
    this.started = true;
    const held = new Map(first ? Object.entries(initialVersions) : []);
    const owed = new Set<string>();
    const removed = new Set<string>();
    const unknown: string[] = [];
    const onDemand = this.table.typeUrl === VIRTUAL_HOST;

    if (unsubscribe.includes('*')) this.wildcard = false;
    for (const name of unsubscribe) {
      // The client cannot tell whether the wildcard covers the name too, so it must be told.
      if (this.names.delete(name) && this.wildcard) (entries.has(name) ? owed : removed).add(name);
    }
    const opensWildcard =
      subscribe.includes('*') || (first && subscribe.length + unsubscribe.length === 0);
    if (opensWildcard) {
      this.wildcard = true;
      this.baseHostsOnly = onDemand && !subscribe.includes('*');
      for (const { name } of this.select(entries)) owed.add(name);
    }
    for (const name of subscribe) {
      if (name === '*') continue;
      this.names.add(name);
      const found = isGlob(name)
        ? [...entries.values()].filter(entry => globOf(entry.name) === name)
        : [this.table.find(name) ?? []].flat();
      for (const entry of found) owed.add(entry.name);
      if (found.length > 0) continue;
      if (onDemand) unknown.push(name);
      // An empty collection is always reported, since silence would leave its cluster warming.
      else if (this.reportMissing || isGlob(name)) removed.add(name);
    }
    for (const [name, version] of held) {
      const entry = entries.get(name);
      if (entry?.version === version) owed.delete(name);
      else if (!entry && (this.wildcard || this.covers(name))) removed.add(name);
    }
    // A wildcard is answered even with nothing, or the client would wait for its first response.
    if (owed.size + removed.size + unknown.length === 0 && !opensWildcard) return undefined;
    return { ...this.describe([...owed, ...removed]), unknown };
  }

  onChange(names: readonly string[]): Response | undefined {
    const covered = names.filter(name => this.covers(name));
    return covered.length > 0 ? this.describe(covered) : undefined;
  }

  private describe(names: readonly string[]): Response {
    const { entries } = this.table;
    for (const name of names) {
      const aliases = entries.get(name)?.aliases;
      if (aliases && (aliases.length > 0 || this.baseHostsOnly)) this.aliased.set(name, aliases);
      else this.aliased.delete(name);
    }
    return {
      entries: names.flatMap(name => entries.get(name) ?? []),
      removed: names.filter(name => !entries.has(name)),
    };
  }
}
