import type { EjectionRule, OutlierDetection, RateRules } from '../resources/model/clusters';
import type { Timer } from '../util/clock';
import type { Environment } from '../util/environment';
import type { Host } from './host';
import type { CallEnded, CallObserver } from './lease';
import type { EjectionReason } from './services';

interface Counts {
  successes: number;
  failures: number;
}

interface Tally extends Counts {
  /** Of failed connections, resets and timeouts, where those are counted apart. */
  readonly local: Counts;
  /** Grows with each ejection and shrinks with each clean interval. It scales the ejection time. */
  multiplier: number;
  ejected: boolean;
  /** With its jitter added. */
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
    public config: OutlierDetection,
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
    clear(tally);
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
      const { jitterMs } = this.config;
      tally.ejectedAt = now + (jitterMs && jitterMs * this.env.random());
      tally.multiplier++;
      ejected++;
      this.onEjected(reason);
    };
  }

  private sweep(): void {
    const { baseEjectionMs, maxEjectionMs, http } = this.config;
    const now = this.intervalStart;
    const hosts = [...this.hosts()];
    const eject = this.ejector(hosts, now);
    const judge = (
      rules: RateRules,
      counts: Map<Host, Counts>,
      origin: '' | '_local_origin',
    ): void => {
      const { successRate, failurePercentage } = rules;
      for (const host of belowMean(counts, successRate))
        eject(host, successRate, `success_rate${origin}`);
      for (const [host, { successes, failures }] of busyEnough(counts, failurePercentage)) {
        const isOver = 100 * failures >= failurePercentage.threshold * (successes + failures);
        if (isOver && failures > 0) eject(host, failurePercentage, `failure_percentage${origin}`);
      }
    };
    judge(this.config, new Map(hosts.map(host => [host, this.tallyOf(host)])), '');
    if (http?.localOrigin) {
      const counts = new Map(hosts.map(host => [host, this.tallyOf(host).local]));
      judge(http.localOrigin, counts, '_local_origin');
    }

    for (const host of hosts) {
      const tally = this.tallyOf(host);
      clear(tally);
      const ms = Math.min(
        baseEjectionMs * tally.multiplier,
        Math.max(baseEjectionMs, maxEjectionMs),
      );
      if (!tally.ejected) tally.multiplier = Math.max(tally.multiplier - 1, 0);
      else if (now > tally.ejectedAt && now >= tally.ejectedAt + ms) tally.ejected = false;
    }
    this.apply(hosts);
  }

  protected tallyOf(host: Host): Tally {
    const known = this.tallies.get(host);
    if (known) return known;
    const count = (ok: boolean): void => void (ok ? tally.successes++ : tally.failures++);
    const tally: Tally = {
      successes: 0,
      failures: 0,
      local: { successes: 0, failures: 0 },
      multiplier: 0,
      ejected: false,
      ejectedAt: 0,
      count,
    };
    this.tallies.set(host, tally);
    return tally;
  }
}

function clear(tally: Tally): void {
  tally.successes = tally.failures = tally.local.successes = tally.local.failures = 0;
}

/** The hosts with enough calls to judge. Empty if there are too few of those. */
function busyEnough(counts: Map<Host, Counts>, rule: EjectionRule): [Host, Counts][] {
  const least = Math.max(rule.requestVolume, 1);
  const busy = [...counts].filter(([, { successes, failures }]) => successes + failures >= least);
  return rule.enforcing > 0 && busy.length >= rule.minimumHosts ? busy : [];
}

function belowMean(counts: Map<Host, Counts>, rule: RateRules['successRate']): Host[] {
  const rates = busyEnough(counts, rule).map(([host, { successes, failures }]) => ({
    host,
    rate: successes / (successes + failures),
  }));
  const mean = average(rates.map(({ rate }) => rate));
  const deviation = Math.sqrt(average(rates.map(({ rate }) => (rate - mean) ** 2)));
  // Rounding must not put equal hosts below their own mean.
  const floor = mean - deviation * rule.stdevFactor - 1e-9;
  return rates.filter(({ rate }) => rate < floor).map(({ host }) => host);
}

function average(values: readonly number[]): number {
  return values.reduce((sum, value) => sum + value, 0) / values.length;
}
