import type { DiscoveryStream } from './discovery-stream';
import type { Response } from './protocol';
import type { Entry, ResourceKey } from './resource';
import { ResourceTable } from './resource-table';
import type { Subscription } from './subscription';
import {
  CLUSTER,
  ENDPOINTS,
  LB_ENDPOINT,
  LB_ENDPOINT_COLLECTION,
  LISTENER,
  ROUTES,
  SCOPE,
  VIRTUAL_HOST,
} from './type-urls';

// Make before break: a resource is sent before what refers to it, and removed after.
// Types that are not listed, such as secrets, are what these refer to.
const UPSTREAM = [CLUSTER, ENDPOINTS, LB_ENDPOINT, LB_ENDPOINT_COLLECTION];
const ROUTING = [LISTENER, SCOPE, ROUTES, VIRTUAL_HOST];
const ADDING_ORDER = [...UPSTREAM, ...ROUTING];
const addingRank = (typeUrl: string): number => ADDING_ORDER.indexOf(typeUrl);
const REMOVING_ORDER = [...ROUTING, ...UPSTREAM];
const removingRank = (typeUrl: string): number =>
  REMOVING_ORDER.includes(typeUrl) ? REMOVING_ORDER.indexOf(typeUrl) : REMOVING_ORDER.length;

export interface Sent {
  readonly stream: DiscoveryStream;
  readonly typeUrl: string;
  readonly nonce: number;
}

/** Holds the resources, and tells each stream of the changes that concern it. */
export class Publisher {
  readonly streams = new Set<DiscoveryStream>();
  private readonly tables = new Map<string, ResourceTable>();

  table(typeUrl: string): ResourceTable {
    let table = this.tables.get(typeUrl);
    if (!table) this.tables.set(typeUrl, (table = new ResourceTable(typeUrl)));
    return table;
  }

  set(entries: readonly Entry[]): Sent[] {
    for (const entry of entries) this.table(entry.typeUrl).set(entry);
    return this.announce(entries, addingRank);
  }

  delete(keys: readonly ResourceKey[]): Sent[] {
    const present = keys.filter(({ typeUrl, name }) => this.table(typeUrl).entries.has(name));
    for (const { typeUrl, name } of present) this.table(typeUrl).delete(name);
    return this.announce(present, removingRank);
  }

  replace(entries: readonly Entry[]): Sent[] {
    const wanted = byType(entries);
    const changed = [...wanted.values()]
      .flatMap(named => [...named.values()])
      .filter(
        entry => this.table(entry.typeUrl).entries.get(entry.name)?.version !== entry.version,
      );
    const unwanted = [...this.tables.values()]
      .flatMap(table => [...table.entries.values()])
      .filter(({ typeUrl, name }) => !wanted.get(typeUrl)?.has(name));
    return [...this.set(changed), ...this.delete(unwanted)];
  }

  heartbeat(): Sent[] {
    return [...this.tables.keys()].flatMap(typeUrl =>
      this.broadcast(typeUrl, subscription => subscription.heartbeat()),
    );
  }

  private announce(keys: readonly ResourceKey[], rank: (typeUrl: string) => number): Sent[] {
    return [...byType(keys)]
      .sort(([a], [b]) => rank(a) - rank(b))
      .flatMap(([typeUrl, named]) => {
        this.table(typeUrl).revision++;
        const names = [...named.keys()];
        return this.broadcast(typeUrl, subscription => subscription.onChange(names));
      });
  }

  private broadcast(typeUrl: string, owed: (to: Subscription) => Response | undefined): Sent[] {
    return [...this.streams].flatMap(stream => {
      const subscription = stream.subscriptions.get(typeUrl);
      const response = subscription && owed(subscription);
      return response ? { stream, typeUrl, nonce: stream.send(subscription, response) } : [];
    });
  }
}

/** Groups by type URL and name. Of two items with the same key, the later one stays. */
function byType<T extends ResourceKey>(items: readonly T[]): Map<string, Map<string, T>> {
  const groups = new Map<string, Map<string, T>>();
  for (const item of items) {
    groups.set(
      item.typeUrl,
      (groups.get(item.typeUrl) ?? new Map<string, T>()).set(item.name, item),
    );
  }
  return groups;
}
