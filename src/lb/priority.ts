// One priority level at run time, and the groups of hosts in it.
import type { Locality } from '../resources/model/clusters';
import { NONE } from '../resources/validation';
import type { Timer } from '../util/clock';
import { trimmed, WeightedChoice } from '../util/collections';
import type { Environment } from '../util/environment';
import type { Host, HostObserver } from './host';
import { groupWeight, levelCapacity, type LevelPlan } from './levels';
import type { PickRequest, Policy } from './policy';
import type { Connection, ConnectionState } from './transport';

export interface ChangeListener {
  /** What can be picked may have changed. */
  changed(): void;
}

/** The hosts that one policy picks among: a locality's, or a whole priority's. */
export class HostGroup<C extends Connection> implements HostObserver<C> {
  /** This and `headroom` come from its `GroupPlan`. */
  fullWeight = 1;
  headroom = Infinity;
  hosts: readonly Host<C>[] = NONE;
  /** This is as the last `refresh` found it. */
  state: ConnectionState = 'idle';
  private started = false;
  private readonly counts = { idle: 0, connecting: 0, ready: 0, failed: 0 };
  /** The next pick rebuilds this, so that a burst of changes costs one pass. */
  private ready: readonly Host<C>[] | undefined;

  constructor(
    readonly key: string,
    readonly policy: Policy,
    private readonly listener: ChangeListener,
  ) {}

  /** How many of its hosts have not failed. */
  get up(): number {
    return this.hosts.length - this.counts.failed;
  }

  get weight(): number {
    return groupWeight(this, this.up, this.hosts.length);
  }

  setHosts(listed: readonly Host<C>[], localities: readonly Locality[]): void {
    const { counts, policy } = this;
    this.hosts = trimmed(policy.select?.(listed, localities) ?? listed);
    this.ready = undefined;
    counts.idle = counts.connecting = counts.ready = counts.failed = 0;
    for (const host of this.hosts) {
      host.observer = this;
      counts[host.state]++;
    }
    policy.setHosts?.(this.hosts, localities);
    // The next `refresh` connects the newcomers.
    this.started = false;
  }

  /** Starts it if need be, and brings its state up to date. */
  refresh(): void {
    const { counts, hosts, policy } = this;
    if (!this.started && !policy.lazy) {
      for (const host of hosts) if (host.state !== 'ready') host.connect();
    }
    this.started = true;
    if (policy.state && hosts.length > 0) this.state = policy.state(counts);
    else if (counts.ready > 0) this.state = 'ready';
    else this.state = counts.failed < hosts.length ? 'connecting' : 'failed';
  }

  stop(): void {
    this.started = false;
    for (const host of this.hosts) if (!host.pinned) host.disconnect();
  }

  pick(request: PickRequest): Host<C> | undefined {
    this.ready ??=
      this.counts.ready === this.hosts.length
        ? this.hosts
        : this.hosts.filter(host => host.state === 'ready');
    const canPick = (this.policy.lazy ? this.hosts : this.ready).length > 0;
    return canPick ? this.policy.pick(this.ready, request) : undefined;
  }

  hostChanged(host: Host<C>, previous: ConnectionState): void {
    this.counts[previous]--;
    this.counts[host.state]++;
    if (previous === 'ready' || host.state === 'ready') this.ready = undefined;
    this.policy.hostChanged?.(host, previous);
    this.listener.changed();
    if (this.started && !this.policy.lazy) host.connect();
  }
}

const FAILOVER_MS = 10_000;
const BEST_FIRST = ['ready', 'connecting', 'idle'] as const;

/** A priority's groups, and the timer that limits how long calls wait for it (gRFC A56). */
export class Priority<C extends Connection> {
  groups: readonly HostGroup<C>[] = NONE;
  state: ConnectionState = 'idle';
  /** Whether a retry has needed it. It then stays connected while better ones carry all else. */
  servesRetries = false;
  /** This and `weighsHealth` come from its `LevelPlan`. */
  headroom = Infinity;
  weighsHealth = false;
  /** Whether it has had its chance to connect since it was last usable. */
  private givenUp = false;
  private failover: Timer | undefined;
  private choice: WeightedChoice<HostGroup<C>> | undefined;
  /** Whether any of its hosts may have a connection. */
  private live = false;

  constructor(
    private readonly env: Environment,
    private readonly listener: ChangeListener,
  ) {}

  /** Starts it if need be, and gives its capacity, or undefined if calls should pass it over. */
  offer(): number | undefined {
    this.refresh();
    return this.givenUp ? undefined : levelCapacity(this, this.groups);
  }

  setGroups(groups: readonly HostGroup<C>[], plan?: LevelPlan): void {
    this.weighsHealth = plan?.weighsHealth ?? false;
    this.headroom = plan?.headroom ?? 0;
    this.groups = groups;
    this.live = true;
  }

  private refresh(): void {
    const { groups } = this;
    this.live = true;
    for (const group of groups) group.refresh();
    const state = BEST_FIRST.find(best => groups.some(group => group.state === best)) ?? 'failed';
    this.state = state;
    // An idle locality is waiting for a call, and would never get its share without one.
    this.choice = new WeightedChoice(groups.filter(g => g.state === state || g.state === 'idle'));

    if (state !== 'connecting') {
      this.resetFailover(state === 'failed');
    } else if (!this.givenUp) {
      this.failover ??= this.env.clock.after(FAILOVER_MS, () => {
        this.resetFailover(true);
        this.listener.changed();
      });
    }
  }

  stop(): void {
    this.resetFailover(false);
    if (!this.live) return;
    this.live = false;
    this.state = 'idle';
    for (const group of this.groups) group.stop();
  }

  pick(request: PickRequest): Host<C> | undefined {
    return this.choice?.choose(this.env.random)?.pick(request);
  }

  private resetFailover(givenUp: boolean): void {
    this.givenUp = givenUp;
    this.failover?.cancel();
    this.failover = undefined;
  }
}
