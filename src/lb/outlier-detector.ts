import type { EjectionRule, OutlierDetection } from '../resources/model/clusters';
import type { Timer } from '../util/clock';
import type { Environment } from '../util/environment';
import type { Host } from './host';
import type { CallEnded, CallObserver } from './lease';
import type { EjectionReason } from './services';

interface Tally {
  successes: number;
  failures: number;
  /** Grows with each ejection and shrinks with each clean interval. It scales the ejection time. */
  multiplier: number;
  ejected: boolean;
  ejectedAt: number;
  readonly count: CallEnded;
}

type Enforced = Pick<EjectionRule, 'enforcing'>;

/** Ejects, for a growing time, hosts that fail more than their peers or than a limit (gRFC A50). */
export class OutlierDetector implements CallObserver {
  private readonly tallies = new WeakMap<Host, Tally>();
  private intervalStart: number;
  private timer: Timer | undefined;

  constructor(
    protected config: OutlierDetection,
    protected readonly hosts: () => Iterable<Host>,
    protected readonly env: Environment,
    private readonly onEjected: (reason: EjectionReason) => void,
  ) {
    this.intervalStart = env.clock.now();
    this.configure(config);
  }

  /** The interval that is under way keeps its start. */
  configure(config: OutlierDetection): void {
    const { clock } = this.env;
    this.config = config;
    this.timer?.cancel();
    this.timer = clock.after(this.intervalStart + config.intervalMs - clock.now(), () => {
      this.intervalStart = clock.now();
      this.sweep();
      this.configure(this.config);
    });
  }

  /** The cluster's endpoints or settings may have changed. */
  hostsChanged(): void {
    // Each host's ejection stands by itself.
  }

  callStarted(host: Host): CallEnded {
    return this.tallyOf(host).count;
  }

  /** Ends a host's ejection early. */
  pardon(host: Host): void {
    const tally = this.tallies.get(host);
    if (!tally?.ejected) return;
    tally.ejected = false;
    tally.successes = tally.failures = 0;
    this.apply([...this.hosts()]);
  }

  close(): void {
    this.timer?.cancel();
    for (const host of this.hosts()) if (host.ejected) host.setEjected(false);
  }

  /** Whether there is room to eject one more of `total` hosts. */
  protected hasRoom(ejected: number, total: number): boolean {
    return (100 * ejected) / total < this.config.maxEjectionPercent;
  }

  /** Brings hosts into line with their tallies. */
  protected apply(hosts: readonly Host[]): void {
    for (const host of hosts) {
      if (host.ejected !== this.tallyOf(host).ejected) host.setEjected(!host.ejected);
    }
  }

  /** A function that ejects one of `hosts` by a chance, if there is room. `apply` must follow. */
  protected ejector(
    hosts: readonly Host[],
    now: number,
  ): (host: Host, rule: Enforced, reason: EjectionReason) => void {
    let ejected = hosts.filter(host => this.tallyOf(host).ejected).length;
    return (host, { enforcing }, reason) => {
      const tally = this.tallyOf(host);
      if (tally.ejected || !this.hasRoom(ejected, hosts.length)) return;
      if (this.env.random() >= enforcing) return;
      tally.ejected = true;
      tally.ejectedAt = now;
      tally.multiplier++;
      ejected++;
      this.onEjected(reason);
    };
  }

  private sweep(): void {
    const { baseEjectionMs, maxEjectionMs, successRate, failurePercentage } = this.config;
    const now = this.intervalStart;
    const hosts = [...this.hosts()];
    const eject = this.ejector(hosts, now);

    const rates = this.successRates(hosts, successRate);
    const mean = average([...rates.values()]);
    const deviation = Math.sqrt(average([...rates.values()].map(rate => (rate - mean) ** 2)));
    // Rounding must not put equal hosts below their own mean.
    const floor = mean - deviation * successRate.stdevFactor - 1e-9;
    for (const [host, rate] of rates) if (rate < floor) eject(host, successRate, 'success_rate');

    for (const host of this.successRates(hosts, failurePercentage).keys()) {
      const { successes, failures } = this.tallyOf(host);
      if (100 * failures > failurePercentage.threshold * (successes + failures)) {
        eject(host, failurePercentage, 'failure_percentage');
      }
    }

    for (const host of hosts) {
      const tally = this.tallyOf(host);
      tally.successes = tally.failures = 0;
      const ms = Math.min(
        baseEjectionMs * tally.multiplier,
        Math.max(baseEjectionMs, maxEjectionMs),
      );
      if (!tally.ejected) tally.multiplier = Math.max(tally.multiplier - 1, 0);
      else if (now > tally.ejectedAt && now >= tally.ejectedAt + ms) tally.ejected = false;
    }
    this.apply(hosts);
  }

  /** Of the hosts with enough calls to judge. Empty if there are too few of those. */
  private successRates(hosts: readonly Host[], rule: EjectionRule): Map<Host, number> {
    const rates = new Map<Host, number>();
    for (const host of rule.enforcing > 0 ? hosts : []) {
      const { successes, failures } = this.tallyOf(host);
      const calls = successes + failures;
      if (calls > 0 && calls >= rule.requestVolume) rates.set(host, successes / calls);
    }
    if (rates.size < rule.minimumHosts) rates.clear();
    return rates;
  }

  protected tallyOf(host: Host): Tally {
    const known = this.tallies.get(host);
    if (known) return known;
    const count = (ok: boolean): void => void (ok ? tally.successes++ : tally.failures++);
    const tally: Tally = {
      successes: 0,
      failures: 0,
      multiplier: 0,
      ejected: false,
      ejectedAt: 0,
      count,
    };
    this.tallies.set(host, tally);
    return tally;
  }
}

function average(values: readonly number[]): number {
  return values.reduce((sum, value) => sum + value, 0) / values.length;
}
