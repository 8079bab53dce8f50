// What ring hash and Maglev share: the request's hash, and connecting only where requests lead.
import { validateOwnHashPolicies, weighsLocalities } from '../../resources/cluster/lb-policy';
import type { Locality } from '../../resources/model/clusters';
import type { HttpHashPolicy } from '../../resources/model/http';
import { NONE, type Validation } from '../../resources/validation';
import { XdsError } from '../../util/errors';
import type * as wire from '../../wire/config';
import type { Host } from '../host';
import type { PickRequest, Policy, PolicyContext, Weighed, WeighedHost } from '../policy';
import { combineHashes, type Hasher, loadXxhash, xxhash } from '../request-hash';
import type { ConnectionState } from '../transport';
import {
  type Hash,
  type HashedHost,
  type HashTable,
  hasRoomFor,
  tableId,
  type TablePlan,
  useTable,
} from './hash-tables';
import { combineWeights } from './weighting';

export interface HashingSettings {
  readonly localityWeights: boolean;
  readonly byHostname?: boolean;
  /** No host is given more than this many times its share of the calls in flight. */
  readonly loadBound?: number | undefined;
  /** They take the place of a cluster's and a route's. */
  readonly hashPolicies?: readonly HttpHashPolicy[] | undefined;
}

/** Envoy has three messages with these fields. */
interface HashingMessage {
  readonly useHostnameForHashing: boolean;
  readonly hashBalanceFactor?: { readonly value: number } | null;
  readonly hashPolicy?: readonly wire.HashPolicy[];
}

interface Placed extends HashedHost {
  readonly host: Host;
}

/** How many slots of failed or full hosts a request passes. It covers any ring of gRPC's. */
const MAX_WALK = 4097;

/** Reads a `consistent_hashing_lb_config`. */
export function parseHashing(
  message: HashingMessage | null | undefined,
  localityWeights: boolean,
  check: Validation,
): HashingSettings {
  if (!message) return { localityWeights };
  const percent = message.hashBalanceFactor?.value;
  if (percent !== undefined && percent < 100) {
    check.reject('hash_balance_factor', `is ${percent}, but must be at least 100`);
  }
  return {
    localityWeights,
    byHostname: message.useHostnameForHashing,
    loadBound: percent && percent / 100,
    hashPolicies: validateOwnHashPolicies(message.hashPolicy ?? NONE, check),
  };
}

/** Reads the settings of a policy that `lb_policy` names. */
export function parseHashingFields(cluster: wire.Cluster, check: Validation): HashingSettings {
  const message = cluster.commonLbConfig?.consistentHashingLbConfig;
  return check.within('common_lb_config.consistent_hashing_lb_config', () =>
    parseHashing(message, weighsLocalities(cluster, check), check),
  );
}

/** A gRPC call's hash, as gRFC A42 says. It has nothing for the other kinds of policy. */
function hashOf(
  request: PickRequest,
  policies: readonly HttpHashPolicy[],
  hash: Hash,
): bigint | undefined {
  let result: bigint | undefined;
  for (const policy of policies) {
    let text: string | undefined;
    if (policy.kind === 'channel') {
      text = String(request.channelId);
    } else if (policy.kind === 'header' && !policy.name.endsWith('-bin')) {
      const { name, rewrite } = policy;
      text = request.header(name);
      if (text !== undefined && rewrite)
        text = rewrite.regex.replaceAll(text, rewrite.substitution);
    }
    if (text !== undefined) result = combineHashes(result, hash(text));
    if (policy.terminal && result !== undefined) break;
  }
  return result;
}

/** Where localities are weighed, one that has no weight gets no place in the table. */
function placedHosts<H extends WeighedHost>(
  { localityWeights }: HashingSettings,
  hosts: readonly H[],
  localities: readonly Locality[],
): readonly H[] {
  const isWeighed = localityWeights && localities.some(({ weight }) => weight > 0);
  return isWeighed ? hosts.filter(host => host.locality.weight > 0) : hosts;
}

export function weighHashed<H extends WeighedHost>(
  settings: HashingSettings,
  hosts: readonly H[],
  localities: readonly Locality[],
): Weighed<H>[] {
  return combineWeights(
    placedHosts(settings, hosts, localities),
    settings.localityWeights ? localities : NONE,
  );
}

export class HashingPolicy implements Policy {
  readonly lazy = true;
  private members: readonly Placed[] = NONE;
  /** `members` are the hosts that its slots stand for. A pick after a change builds another. */
  private table: (HashTable & { id: string; members: readonly Placed[] }) | undefined;
  /** The table that `members` need, and why it was refused if it was. */
  private wanted: { id: string; plan: TablePlan; refusal?: XdsError } | undefined;
  private release: (() => void) | undefined;
  private isBuilding = false;
  private listed: Set<Host> | undefined;
  private awaitsHasher = false;
  private closed = false;

  constructor(
    private readonly planFor: (hosts: readonly HashedHost[]) => TablePlan,
    private readonly settings: HashingSettings,
    private readonly context: PolicyContext,
  ) {
    this.hasher();
  }

  select<H extends Host>(hosts: readonly H[], localities: readonly Locality[]): readonly H[] {
    return placedHosts(this.settings, hosts, localities);
  }

  setHosts(hosts: readonly Host[], localities: readonly Locality[]): void {
    const { byHostname } = this.settings;
    const members = weighHashed(this.settings, hosts, localities)
      .map(({ host, weight }) => {
        const { hashKey, hostname, address } = host.endpoint;
        const key = hashKey || (byHostname && hostname) || address;
        // Other clients order keys by their UTF-8 bytes, and JavaScript by UTF-16 code units.
        return { host, key, weight, order: Buffer.from(key).toString('latin1') };
      })
      .sort((a, b) => compare(a.order, b.order) || compare(a.host.address, b.host.address));
    const plan = this.planFor(members);
    this.wanted = { id: tableId(plan, members), plan };
    this.members = members;
    this.listed = undefined;
    this.checkTable();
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
    if (!this.hasher()) return;
    this.members.find(({ host }) => host.state === 'idle')?.host.connect();
  }

  pick<H extends Host>(ready: readonly H[], request: PickRequest): H | undefined {
    const hasher = this.hasher();
    if (!hasher) return undefined;
    if (hasher instanceof XdsError) throw hasher;
    if (this.table?.members !== this.members && !this.isBuilding) this.rebuild(hasher.hash);
    const { table, wanted } = this;
    if (wanted?.refusal) throw wanted.refusal;
    if (!table) return undefined;
    const { slots, members } = table;
    const first = table.slotOf(this.hashFor(request, hasher.hash));
    // The last table serves while the next is built, less the hosts that have gone.
    const listed =
      members === this.members
        ? undefined
        : (this.listed ??= new Set(this.members.map(m => m.host)));
    const hasRoom = this.settings.loadBound ? this.bounded(this.settings.loadBound) : undefined;
    for (let step = 0; step < Math.min(slots.length, MAX_WALK); step++) {
      const member = members[slots[(first + step) % slots.length] ?? 0];
      if (!member || member.host.state === 'failed' || listed?.has(member.host) === false) continue;
      if (!hasRoom || hasRoom(member)) return member.host as H;
    }
    // A host may be too light to have a slot, and yet be the only one that works.
    if (ready.length > 0 && !hasRoom) return ready[first % ready.length];
    const left = this.members.filter(({ host }) => host.state !== 'failed');
    return ((hasRoom && left.find(hasRoom)) ?? left[0])?.host as H | undefined;
  }

  hashOf(request: PickRequest): bigint | undefined {
    const hasher = this.hasher();
    return hasher && !(hasher instanceof XdsError) ? this.hashFor(request, hasher.hash) : undefined;
  }

  close(): void {
    this.closed = true;
    this.release?.();
  }

  /** Gives undefined while it loads, after which waiting requests are picked again. */
  private hasher(): Hasher | XdsError | undefined {
    const hasher = xxhash();
    if (hasher || this.awaitsHasher) return hasher;
    this.awaitsHasher = true;
    void loadXxhash()?.then(() => {
      this.awaitsHasher = false;
      if (!this.closed) this.context.changed();
    });
    return undefined;
  }

  /** With nothing to go by, any hash will do. */
  private hashFor(request: PickRequest, hash: Hash): bigint {
    const own = this.settings.hashPolicies ?? this.context.hashPolicies;
    // An HTTP request comes with its route's hash, which a retry may have moved on.
    if (own && request.hashedBy !== own) {
      request.hashedBy = own;
      request.hash = undefined;
    }
    return (request.hash ??=
      (own && request.hashBy
        ? request.hashBy(own)
        : hashOf(request, own ?? request.hashPolicies, hash)) ??
      hash(String(this.context.random())));
  }

  /** A table of the usual size is ready when this returns. A larger one must not stall the process. */
  private rebuild(hash: Hash): void {
    const { members, wanted } = this;
    if (!wanted || (wanted.refusal && !hasRoomFor(wanted.plan))) return;
    let isLate = false;
    this.release?.();
    this.isBuilding = true;
    delete wanted.refusal;
    this.release = useTable(wanted.id, wanted.plan, hash, table => {
      this.isBuilding = false;
      if (table instanceof XdsError) wanted.refusal = table;
      else this.table = { ...table, id: wanted.id, members };
      if (!isLate) return;
      this.checkTable();
      this.context.changed();
    });
    isLate = true;
  }

  /** A table that is out of date serves until the next is built, but leaves its room to that one. */
  private checkTable(): void {
    const { table } = this;
    if (table && table.id === this.wanted?.id) table.members = this.members;
    else if (!this.isBuilding) this.release?.();
  }

  /** Whether a host can take one more call within its bound. Those that are up always have one. */
  private bounded(factor: number): (member: Placed) => boolean {
    let calls = 1;
    let weights = 0;
    for (const { host, weight } of this.members) {
      calls += host.activeCalls;
      if (host.state !== 'failed') weights += weight;
    }
    return ({ host, weight }) => host.activeCalls < (factor * calls * weight) / weights;
  }
}

function compare(a: string, b: string): number {
  return a < b ? -1 : a > b ? 1 : 0;
}
