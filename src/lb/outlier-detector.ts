import type {
  EjectionRule,
  OutlierDetection,
  RateRules,
  StreakRule,
} from '../resources/model/clusters';
import type { Timer } from '../util/clock';
import type { Environment } from '../util/environment';
import type { Host } from './host';
import type { HostSet } from './host-set';
import {
  type CallEnded,
  type CallObserver,
  GRPC_SERVER_ERRORS,
  isLocalFailure,
  type Outcome,
} from './lease';
import { findPanics } from './levels';
import type { EjectionReason } from './services';
import type { Connection } from './transport';

interface Counts {
  successes: number;
  failures: number;
}

interface Tally extends Counts {
  /** How many failures of each kind it has had in a row. */
  streaks: Partial<Record<Kind, number>>;
  /** Failed connections, resets and timeouts go here, where they are counted apart. */
  readonly local: Counts;
  /** This scales the ejection time. It grows with each ejection, and shrinks in a clean interval. */
  multiplier: number;
  ejected: boolean;
  /** The time has the ejection's jitter added. */
  ejectedAt: number;
  readonly count: CallEnded;
}

type Origin = '' | '_local_origin';
type Enforced = Pick<EjectionRule, 'enforcing'>;

type Kind = '5xx' | 'gateway_failure' | 'local_origin_failure';

const GRPC_CANCELLED = 1;
const IN_PANIC = 'its priority is below healthy_panic_threshold, with fail_traffic_on_panic';

/**
 * Ejects, for a growing time, hosts that fail more than their peers or than a limit (gRFC A50).
 * With Envoy's rules, which are `config.http`, it also ejects a host at once for failures in a row.
 */
export class OutlierDetector implements CallObserver {
  private readonly tallies = new WeakMap<Host, Tally>();
  private intervalStart: number;
  private timer: Timer | undefined;
  private closed = false;

  constructor(
    public config: OutlierDetection,
    private readonly watched: HostSet<Connection>,
    private readonly env: Environment,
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
    // Only panic makes one host's ejection depend on the others.
    if (this.config.http) this.apply();
  }

  callStarted(host: Host): CallEnded {
    return this.tallyOf(host).count;
  }

  connected(host: Host): void {
    this.record(host, this.tallyOf(host), 200);
  }

  /** Ends a host's ejection early. */
  pardon(host: Host): void {
    const tally = this.tallies.get(host);
    if (!tally?.ejected) return;
    tally.ejected = false;
    clear(tally);
    this.apply();
  }

  close(): void {
    this.closed = true;
    this.timer?.cancel();
    for (const host of this.watched.hosts.values()) if (host.ejected) host.setEjected(false);
  }

  /** Whether there is room to eject one more of `total` hosts. */
  private hasRoom(ejected: number, total: number): boolean {
    const { http, maxEjectionPercent } = this.config;
    // gRPC asks whether the limit has been reached, and Envoy whether it would be passed.
    if (!http) return (100 * ejected) / total < maxEjectionPercent;
    if (ejected === 0 && http.alwaysEjectOne) return true;
    return (100 * (ejected + 1)) / total <= maxEjectionPercent;
  }

  /** Brings hosts into line with their tallies. A priority in panic uses all its hosts, or none. */
  private apply(): void {
    const inPanic = new Set(this.config.http ? this.hostsInPanic() : []);
    const fails = this.watched.cluster.policy.zoneAware?.failsOnPanic ?? false;
    for (const host of [...this.watched.hosts.values()]) {
      const panics = inPanic.has(host);
      const ejected = panics ? fails : this.tallyOf(host).ejected;
      if (host.ejected !== ejected)
        host.setEjected(ejected, panics && fails ? IN_PANIC : undefined);
    }
  }

  private hostsInPanic(): Host[] {
    const { cluster, endpoints, priorities } = this.watched;
    const levels = priorities.map(({ groups }) => groups.flatMap(group => group.hosts));
    const shares = levels.map(
      hosts => hosts.filter(host => !this.tallyOf(host).ejected).length / (hosts.length || 1),
    );
    const panics = findPanics(shares, shares, endpoints, cluster);
    return levels.filter((_, index) => panics[index]).flat();
  }

  /** Counts an outcome by Envoy's rules. */
  private record(host: Host, tally: Tally, outcome: Outcome | undefined): void {
    const rules = this.config.http;
    const isLocal = isLocalFailure(outcome);
    const code = isLocal ? 503 : outcome;
    if (!rules || this.closed || typeof code !== 'number' || code === GRPC_CANCELLED) return;
    const step = (kind: Kind, rule: StreakRule, failed: boolean): void => {
      // A host comes back from ejection with a clean slate.
      const length = failed && !tally.ejected ? (tally.streaks[kind] ?? 0) + 1 : 0;
      const isReached = rule.length > 0 && length >= rule.length;
      tally.streaks[kind] = isReached ? 0 : length;
      if (isReached && rule.enforcing > 0) this.ejectNow(host, rule, `consecutive_${kind}`);
    };
    if (rules.localOrigin) {
      tally.local[isLocal ? 'failures' : 'successes']++;
      step('local_origin_failure', rules.localOrigin.failures, isLocal);
      if (isLocal) return;
    }
    const status = GRPC_SERVER_ERRORS.get(code) ?? code;
    const failed = status >= 500 && status < 600;
    if (failed) tally.failures++;
    else tally.successes++;
    step('gateway_failure', rules.gatewayFailures, status >= 502 && status <= 504);
    step('5xx', rules.serverErrors, failed);
  }

  private ejectNow(host: Host, rule: StreakRule, reason: EjectionReason): void {
    const hosts = [...this.watched.hosts.values()];
    // It may have been removed while the request was in flight.
    if (!hosts.includes(host)) return;
    this.ejector(hosts, this.env.clock.now())(host, rule, reason);
    const tally = this.tallyOf(host);
    if (!tally.ejected) return;
    tally.streaks = {};
    this.apply();
  }

  /** Gives a function that ejects one of `hosts` by a chance, if there is room. `apply` must follow. */
  private ejector(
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
    const hosts = [...this.watched.hosts.values()];
    const eject = this.ejector(hosts, now);
    const judge = (rules: RateRules, countsOf: (tally: Tally) => Counts, origin: Origin): void => {
      const counts = new Map(hosts.map(host => [host, countsOf(this.tallyOf(host))]));
      const { successRate, failurePercentage } = rules;
      for (const host of belowMean(counts, successRate))
        eject(host, successRate, `success_rate${origin}`);
      for (const [host, { successes, failures }] of busyEnough(counts, failurePercentage)) {
        const isOver = 100 * failures >= failurePercentage.threshold * (successes + failures);
        if (isOver && failures > 0) eject(host, failurePercentage, `failure_percentage${origin}`);
      }
    };
    judge(this.config, tally => tally, '');
    if (http?.localOrigin) judge(http.localOrigin, tally => tally.local, '_local_origin');

    const longestMs = Math.max(baseEjectionMs, maxEjectionMs);
    for (const host of hosts) {
      const tally = this.tallyOf(host);
      clear(tally);
      const ms = Math.min(baseEjectionMs * tally.multiplier, longestMs);
      if (!tally.ejected) tally.multiplier = Math.max(tally.multiplier - 1, 0);
      else if (now > tally.ejectedAt && now >= tally.ejectedAt + ms) tally.ejected = false;
    }
    this.apply();
  }

  private tallyOf(host: Host): Tally {
    const known = this.tallies.get(host);
    if (known) return known;
    const count: CallEnded = (ok, _, outcome) => {
      if (this.config.http) this.record(host, tally, outcome);
      else if (ok) tally.successes++;
      else tally.failures++;
    };
    const tally: Tally = {
      successes: 0,
      failures: 0,
      local: { successes: 0, failures: 0 },
      streaks: {},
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

/** Gives the hosts with enough calls to judge, or none if there are too few of those. */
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
