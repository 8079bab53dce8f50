import type { Host } from '../../lb/host';
import type { LeaseWatcher } from '../../lb/lease';
import type { Policy } from '../../lb/policy';
import type { Environment } from '../../util/environment';
import { Breaker } from './breaker';
import { EndpointLoad, Flight } from './endpoint-load';
import type { BalancerSettings } from './settings';

/**
 * Takes the cheaper of two endpoints chosen at random. Like Linkerd's proxy, it ignores weights.
 */
export class PeakEwma implements Policy {
  private loads = new Map<Host, EndpointLoad>();

  constructor(
    private readonly settings: BalancerSettings,
    private readonly env: Environment,
  ) {}

  setHosts(hosts: readonly Host[]): void {
    const old = this.loads;
    this.loads = new Map();
    for (const host of hosts) {
      this.loads.set(host, old.get(host) ?? this.createLoad(host));
      old.delete(host);
    }
    for (const { breaker } of old.values()) breaker?.close();
  }

  pick<H extends Host>(ready: readonly H[]): H | undefined {
    const { length } = ready;
    if (length < 2) return ready[0];
    const { random, clock } = this.env;
    const index = Math.floor(random() * length);
    const first = ready[index] as H;
    const second = ready[(index + 1 + Math.floor(random() * (length - 1))) % length] as H;
    const now = clock.now();
    return this.costOf(first, now) <= this.costOf(second, now) ? first : second;
  }

  leased(host: Host): LeaseWatcher | undefined {
    const load = this.loads.get(host);
    return load && new Flight(load);
  }

  close(): void {
    this.setHosts([]);
  }

  private costOf(host: Host, now: number): number {
    return this.loads.get(host)?.cost(now) ?? Infinity;
  }

  private createLoad(host: Host): EndpointLoad {
    const { settings, env } = this;
    const breaker = settings.failureAccrual && new Breaker(host, settings.failureAccrual, env);
    return new EndpointLoad(settings, env.clock, breaker);
  }
}
