// What ring hash and Maglev share: the request's hash, and connecting only where requests lead.
import type { Locality } from '../../resources/model/clusters';
import { NONE } from '../../resources/validation';
import type { Random } from '../../util/clock';
import { XdsError } from '../../util/errors';
import type { Host } from '../host';
import type { PickRequest, Policy, PolicyContext } from '../policy';
import type { ConnectionState } from '../transport';
import { combinedWeights } from './combined-weights';
import { combineHashes, type Hasher, loadXxhash, xxhash } from './xxhash';

export type Hash = Hasher['hash'];

export interface HashedHost {
  readonly key: string;
  readonly weight: number;
}

export interface HashTable {
  /** For each slot, its host's index. */
  readonly slots: Uint32Array;
  slotOf(hash: bigint): number;
}

/** `hosts` is in order of key, and not empty. */
export type TableBuilder = (hosts: readonly HashedHost[], hash: Hash) => HashTable;

/** How many slots of failed hosts a request passes. It covers the whole of the largest ring. */
const MAX_WALK = 4097;

/** The route's hash policies, combined as gRFC A42 says. If none applies, any hash will do. */
function hashOf(request: PickRequest, hash: Hash, random: Random): bigint {
  let result: bigint | undefined;
  for (const policy of request.hashPolicies) {
    let text: string | undefined;
    if (policy.kind === 'channel') {
      text = String(request.channelId);
    } else if (!policy.name.endsWith('-bin')) {
      const { name, rewrite } = policy;
      text = request.header(name);
      if (text !== undefined && rewrite)
        text = rewrite.regex.replaceAll(text, rewrite.substitution);
    }
    if (text !== undefined) result = combineHashes(result, hash(text));
    if (policy.terminal && result !== undefined) break;
  }
  return result ?? hash(String(random()));
}

export class HashingPolicy implements Policy {
  readonly lazy = true;
  private members: readonly (HashedHost & { readonly host: Host })[] = NONE;
  /** Built by the first pick after the keys or weights change. */
  private table: HashTable | undefined;
  private closed = false;

  constructor(
    private readonly build: TableBuilder,
    private readonly localityWeights: boolean,
    private readonly context: PolicyContext,
  ) {
    void loadXxhash()?.then(() => {
      if (!this.closed) context.changed();
    });
  }

  setHosts(hosts: readonly Host[], localities: readonly Locality[]): void {
    const weightOf = combinedWeights(this.localityWeights ? localities : NONE);
    const old = this.members;
    this.members = hosts
      .map(host => {
        const key = host.endpoint.hashKey || host.address;
        // Other clients order keys by their UTF-8 bytes, and JavaScript by UTF-16 code units.
        return { host, key, weight: weightOf(host), order: Buffer.from(key).toString('latin1') };
      })
      .sort((a, b) => compare(a.order, b.order) || compare(a.host.address, b.host.address));
    const isSame =
      old.length === hosts.length &&
      this.members.every(({ key, weight }, i) => key === old[i]?.key && weight === old[i].weight);
    if (!isSame) this.table = undefined;
  }

  /** Two failures fail the whole, so that failover need not wait for every host (gRFC A42). */
  state({ ready, connecting, failed }: Readonly<Record<ConnectionState, number>>): ConnectionState {
    if (ready > 0) return 'ready';
    if (failed === 0) return connecting > 0 ? 'connecting' : 'idle';
    // A priority that has failed gets no requests, so it must recover without them (gRFC A61).
    if (connecting === 0) this.wake();
    return failed === 1 && this.members.length > 1 ? 'connecting' : 'failed';
  }

  wake(): void {
    // A request may be waiting for the hash, and will lead the way. Otherwise we are asked again.
    if (!xxhash()) return;
    this.members.find(({ host }) => host.state === 'idle')?.host.connect();
  }

  pick<H extends Host>(ready: readonly H[], request: PickRequest): H | undefined {
    const hasher = xxhash();
    if (!hasher) return undefined;
    if (hasher instanceof XdsError) throw hasher;
    const { members } = this;
    const table = (this.table ??= this.build(members, hasher.hash));
    const { slots } = table;
    const first = table.slotOf(
      (request.hash ??= hashOf(request, hasher.hash, this.context.random)),
    );
    for (let step = 0; step < Math.min(slots.length, MAX_WALK); step++) {
      const host = members[slots[(first + step) % slots.length] ?? 0]?.host;
      if (host?.state !== 'failed') return host as H | undefined;
    }
    // A host may be too light to have a slot, and yet be the only one that works.
    if (ready.length > 0) return ready[first % ready.length];
    return members.find(({ host }) => host.state !== 'failed')?.host as H | undefined;
  }

  close(): void {
    this.closed = true;
  }
}

export function compare<T extends string | bigint>(a: T, b: T): number {
  return a < b ? -1 : a > b ? 1 : 0;
}
