import type { LocalityChoice } from '../resources/cluster/lb-policy';
import type { Locality } from '../resources/model/clusters';
import type { HttpHashPolicy } from '../resources/model/http';
import type { HashPolicy } from '../resources/model/routes';
import type { Validation } from '../resources/validation';
import type { Environment } from '../util/environment';
import type * as wire from '../wire/config';
import type { Host } from './host';
import type { CallObserver, LeaseWatcher } from './lease';
import type { ConnectionState } from './transport';

/** What a policy may know of a request. */
export interface PickRequest {
  readonly path: string;
  /** `name` is in lower case. */
  header(name: string): string | undefined;
  /** These are its route's. */
  readonly hashPolicies: readonly HashPolicy[];
  /** This is random, and the same for every request on one channel. */
  readonly channelId: number;
  /** Where a policy keeps the hash, which must not change between picks. */
  hash: bigint | undefined;
  /** The policies that `hash` comes from, if they are not its route's. */
  hashedBy?: readonly HttpHashPolicy[];
  /** Its hash by other policies than its route's. It is the same on every call. */
  hashBy?(policies: readonly HttpHashPolicy[]): bigint | undefined;
}

/** Chooses among the hosts of one locality, or of one priority. Only `pick` is required. */
export interface Policy extends Partial<CallObserver> {
  /**
   * If set, hosts are not all connected from the start: the policy connects those it wants, and is
   * asked to pick even when none is ready.
   */
  readonly lazy?: boolean;
  /** Narrows the listed hosts to those that are used at all. */
  select?<H extends Host>(hosts: readonly H[], localities: readonly Locality[]): readonly H[];
  /** The hosts, their weights or their order may have changed. `localities` are the priority's. */
  setHosts?(hosts: readonly Host[], localities: readonly Locality[]): void;
  hostChanged?(host: Host, previous: ConnectionState): void;
  /**
   * For a lazy policy, its state as a whole. It is asked only while its priority is in use, and
   * may connect a host. `idle` means that it could serve, and has not been asked to.
   */
  state?(counts: Readonly<Record<ConnectionState, number>>): ConnectionState;
  /** Asks an idle policy to connect, with no request to lead the way. */
  wake?(): void;
  /**
   * `ready` is the same array until it changes. A host that is not ready is connected, and the
   * request waits. With no host the request waits too, or fails if the policy's state is `failed`.
   */
  pick<H extends Host>(ready: readonly H[], request: PickRequest): H | undefined;
  /** A policy that goes by a request's hash gives it here, so that it chooses the priority too. */
  hashOf?(request: PickRequest): bigint | undefined;
  /** A host has been leased, in the same turn as it was picked. */
  leased?(host: Host): LeaseWatcher | undefined;
  close?(): void;
}

export interface PolicyContext extends Environment {
  /** The cluster's own, which take the place of a route's. */
  readonly hashPolicies: readonly HttpHashPolicy[] | undefined;
  /** Has the policy's state read again, and waiting requests picked again. */
  changed(): void;
}

export type WeighedHost = Pick<Host, 'weight' | 'locality' | 'state'>;

export interface Weighed<H> {
  readonly host: H;
  readonly weight: number;
}

/** Settings are plain data: they are compared as JSON, and shown in `dump()`. */
export interface PolicyType<Settings = unknown> {
  /** Reads its own message, from a `load_balancing_policy` list. */
  parse(bytes: Uint8Array, check: Validation): Settings;
  /** Reads a cluster whose `lb_policy` is this policy's name in capitals. */
  parseFields?(cluster: wire.Cluster, check: Validation): Settings;
  /** Whether the settings ask for a locality to be chosen first, as `wrr_locality` does. */
  localities?(settings: Settings): LocalityChoice;
  /**
   * The hosts that it would keep, failed or not, each with its relative share of calls over time.
   * By default it keeps them all, and they share evenly.
   */
  expect?<H extends WeighedHost>(
    settings: Settings,
    hosts: readonly H[],
    localities: readonly Locality[],
  ): Weighed<H>[];
  create(settings: Settings, context: PolicyContext): Policy;
}
