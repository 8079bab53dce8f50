import type { Host, HostObserver } from './host';
import type { Policy } from './policy';
import type { Connection, ConnectionState } from './transport';

export interface ChangeListener {
  /** What can be picked may have changed. */
  changed(): void;
}

/** The hosts that one policy picks among: a locality's, or a whole priority's. */
export class Group<C extends Connection> implements HostObserver<C> {
  weight = 1;
  hosts: readonly Host<C>[] = [];
  private started = false;
  private readyCount = 0;
  private failedCount = 0;
  /** Rebuilt by the next pick, so that a burst of changes costs one pass. */
  private ready: readonly Host<C>[] | undefined;

  constructor(
    readonly key: string,
    private readonly policy: Policy,
    private readonly listener: ChangeListener,
  ) {}

  get state(): ConnectionState {
    if (this.readyCount > 0) return 'ready';
    return this.failedCount < this.hosts.length ? 'connecting' : 'failed';
  }

  setHosts(hosts: readonly Host<C>[]): void {
    this.hosts = hosts;
    this.ready = undefined;
    this.readyCount = this.failedCount = 0;
    for (const host of hosts) {
      host.observer = this;
      this.count(host.state, 1);
    }
    // The next `start` connects the newcomers.
    this.started = false;
  }

  start(): void {
    if (this.started) return;
    this.started = true;
    for (const host of this.hosts) host.connect();
  }

  stop(): void {
    this.started = false;
    for (const host of this.hosts) host.disconnect();
  }

  pick(): Host<C> | undefined {
    this.ready ??= this.hosts.filter(host => host.state === 'ready');
    return this.policy.pick(this.ready);
  }

  hostChanged(host: Host<C>, previous: ConnectionState): void {
    this.count(previous, -1);
    this.count(host.state, 1);
    if (previous === 'ready' || host.state === 'ready') this.ready = undefined;
    this.listener.changed();
    if (this.started) host.connect();
  }

  private count(state: ConnectionState, step: number): void {
    if (state === 'ready') this.readyCount += step;
    else if (state === 'failed') this.failedCount += step;
  }
}
