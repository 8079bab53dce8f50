import type { Locality } from '../resources/model/clusters';
import { NONE } from '../resources/validation';
import { trimmed } from '../util/arrays';
import type { Host, HostObserver } from './host';
import type { PickRequest, Policy } from './policy';
import type { Connection, ConnectionState } from './transport';

export interface ChangeListener {
  /** What can be picked may have changed. */
  changed(): void;
}

/** The hosts that one policy picks among: a locality's, or a whole priority's. */
export class Group<C extends Connection> implements HostObserver<C> {
  fullWeight = 1;
  /** It keeps its full weight while this times its share of hosts that are up is 1 or more. */
  headroom = Infinity;
  hosts: readonly Host<C>[] = NONE;
  /** As of the last `refresh`. */
  state: ConnectionState = 'idle';
  private started = false;
  private readonly counts = { idle: 0, connecting: 0, ready: 0, failed: 0 };
  /** Rebuilt by the next pick, so that a burst of changes costs one pass. */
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
    return this.fullWeight * capacity(this.headroom, this.up, this.hosts.length);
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

/** From 0 to 1. With endless headroom it is 1, whatever is up. */
export function capacity(headroom: number, up: number, hosts: number): number {
  return headroom === Infinity ? 1 : Math.min((headroom * up) / (hosts || 1), 1);
}
