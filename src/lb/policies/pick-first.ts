import type { Locality } from '../../resources/model/clusters';
import { NONE } from '../../resources/validation';
import type { Timer } from '../../util/clock';
import { envoy } from '../../wire/generated/policies';
import type { Host } from '../host';
import type { Policy, PolicyContext, PolicyType } from '../policy';
import type { ConnectionState } from '../transport';
import { combineWeights } from './weighting';

const { PickFirst } = envoy.extensions.load_balancing_policies.pick_first.v3;

/** How long a host has to itself before the next is tried as well (gRFC A61). */
const HEAD_START_MS = 250;

/** Sends everything to the first host that connects, while it stays connected (gRFC A62). */
class FirstToConnect implements Policy {
  readonly lazy = true;
  private order: readonly Host[] = NONE;
  private chosen: Host | undefined;
  /** This is set when the chosen host's connection ends, until a request needs another. */
  private resting = false;
  /** The host that is having its head start. */
  private leader: Host | undefined;
  private timer: Timer | undefined;

  constructor(
    private readonly shuffle: boolean,
    private readonly context: PolicyContext,
  ) {}

  setHosts(hosts: readonly Host[], localities: readonly Locality[]): void {
    this.order = this.shuffle ? this.shuffled(hosts, localities) : hosts;
    if (this.chosen && !hosts.includes(this.chosen)) this.chosen = undefined;
  }

  hostChanged(host: Host): void {
    if (host !== this.chosen || host.state === 'ready') return;
    this.chosen = undefined;
    this.resting = host.state === 'idle';
  }

  state(counts: Readonly<Record<ConnectionState, number>>): ConnectionState {
    if (counts.ready > 0) {
      if (!this.chosen) this.choose();
      return 'ready';
    }
    if (this.resting) return 'idle';
    if (counts.idle > 0 && this.leader?.state !== 'connecting') this.tryNext();
    return counts.failed < this.order.length ? 'connecting' : 'failed';
  }

  wake(): void {
    if (!this.resting) return;
    this.resting = false;
    this.context.changed();
  }

  pick<H extends Host>(): H | undefined {
    this.wake();
    return this.chosen as H | undefined;
  }

  close(): void {
    this.timer?.cancel();
  }

  private choose(): void {
    this.timer?.cancel();
    this.leader = undefined;
    this.resting = false;
    this.chosen = this.order.find(host => host.state === 'ready');
    for (const host of this.order) if (host !== this.chosen && !host.pinned) host.disconnect();
  }

  private tryNext(): void {
    this.timer?.cancel();
    // The timer connects nothing itself, because by then the priority may be out of use.
    this.timer = this.context.clock.after(HEAD_START_MS, () => {
      this.leader = undefined;
      this.context.changed();
    });
    this.leader = this.order.find(host => host.state === 'idle');
    this.leader?.connect();
  }

  /** Each host's chance of coming first is in proportion to its weight (gRFC A113). */
  private shuffled(hosts: readonly Host[], localities: readonly Locality[]): Host[] {
    return combineWeights(hosts, localities)
      .map(({ host, weight }) => ({ host, rank: -Math.log(1 - this.context.random()) / weight }))
      .sort((a, b) => a.rank - b.rank)
      .map(({ host }) => host);
  }
}

export const pickFirst: PolicyType<{ readonly shuffle: boolean }> = {
  parse: (bytes, check) => ({ shuffle: check.decode(PickFirst, bytes).shuffleAddressList }),
  /** Once a host has connected the others are let go, and do not count as failed. */
  expect({ shuffle }, hosts, localities) {
    const ready = hosts.filter(({ state }) => state === 'ready');
    const up = hosts.filter(({ state }) => state !== 'failed');
    if (shuffle) return combineWeights(ready.length > 0 ? ready : up, localities);
    return (ready.length > 0 ? ready : up.slice(0, 1)).map(host => ({ host, weight: 1 }));
  },
  create: ({ shuffle }, context) => new FirstToConnect(shuffle, context),
};
