import { totalWeight } from '../resources/cluster/endpoints';
import { NONE } from '../resources/validation';
import type { Timer } from '../util/clock';
import type { Environment } from '../util/environment';
import { WeightedChoice } from '../util/weighted-choice';
import { capacity, type ChangeListener, type Group } from './group';
import type { Host } from './host';
import type { PickRequest } from './policy';
import type { Connection, ConnectionState } from './transport';

const FAILOVER_MS = 10_000;
const BEST_FIRST = ['ready', 'connecting', 'idle'] as const;

const isUp = ({ state }: Host): boolean => state !== 'failed';

/**
 * One priority: its localities, and the timer that limits how long calls wait for it (gRFC A56).
 */
export class Tier<C extends Connection> {
  groups: readonly Group<C>[] = NONE;
  state: ConnectionState = 'idle';
  /** Set once a retry has needed it. It then stays connected while better ones carry all else. */
  servesRetries = false;
  /** Whether it has had its chance to connect since it was last usable. */
  private givenUp = false;
  private headroom = Infinity;
  private weighsHealth = false;
  private failover: Timer | undefined;
  private choice: WeightedChoice<Group<C>> | undefined;
  /** Whether any of its hosts may have a connection. */
  private live = false;

  constructor(
    private readonly env: Environment,
    private readonly listener: ChangeListener,
  ) {}

  /** Whether calls should use it, or wait for it, rather than go to a lower priority. */
  get holdsCalls(): boolean {
    return !this.givenUp;
  }

  /** The share of all calls that it can take, from 0 to 1. The rest spill to lower priorities. */
  get capacity(): number {
    let up = 0;
    let hosts = 0;
    for (const group of this.groups) {
      up += this.weighsHealth ? totalWeight(group.hosts.filter(isUp)) : group.up;
      hosts += this.weighsHealth ? totalWeight(group.hosts) : group.hosts.length;
    }
    return capacity(this.headroom, up, hosts);
  }

  setGroups(groups: readonly Group<C>[], headroom: number, weighsHealth = false): void {
    this.weighsHealth = weighsHealth;
    this.headroom = headroom;
    this.groups = groups;
    this.live = true;
  }

  /** Starts it if need be, and brings its state up to date. */
  refresh(): void {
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
