import { NONE, type Validation } from '../../resources/validation';
import { envoy } from '../../wire/generated/weighted-round-robin';
import type { Host } from '../host';
import type { CallObserver } from '../lease';
import { type LoadReport, loadReportIn, metricOf } from '../load-report';
import type { Policy, PolicyContext, PolicyType } from '../policy';
import type { ConnectionState } from '../transport';
import { parseSlowStart, SlowStart, type SlowStartSettings, WeightedScheduler } from './weighting';

const { ClientSideWeightedRoundRobin } =
  envoy.extensions.load_balancing_policies.client_side_weighted_round_robin.v3;

type Message =
  envoy.extensions.load_balancing_policies.client_side_weighted_round_robin.v3.ClientSideWeightedRoundRobin;

const MIN_PERIOD_MS = 100;

interface Settings {
  readonly blackoutMs: number;
  readonly expirationMs: number;
  readonly errorPenalty: number;
  /** The highest of these is the utilization, if the report has any (gRFC A114). */
  readonly metrics: readonly string[];
  /** This is set if reports come on a stream of their own, and not at the end of each call. */
  readonly outOfBandMs: number | undefined;
  readonly updateMs: number;
  readonly slowStart: SlowStartSettings | undefined;
}

/** Gives each host calls in proportion to the capacity that its load reports imply (gRFC A58). */
class WeightedRoundRobin implements Policy {
  readonly callStarted: CallObserver['callStarted'] | undefined;
  private readonly slowStart: SlowStart | undefined;
  private readonly scheduler: WeightedScheduler<Host>;
  /** How to stop each host's stream of reports. */
  private readonly watches = new Map<Host, () => void>();
  private weights = new Map<Host, number>();
  private scheduled: readonly Host[] = NONE;
  /** A pick brings the weights up to date, so that an idle policy has no timer. */
  private updateAt = 0;

  constructor(
    private readonly settings: Settings,
    private readonly context: PolicyContext,
  ) {
    this.slowStart = settings.slowStart && new SlowStart(settings.slowStart, context);
    this.scheduler = new WeightedScheduler(
      host => (this.weights.get(host) ?? 1) * (this.slowStart?.factor(host) ?? 1),
      context.random,
    );
    if (settings.outOfBandMs !== undefined) return;
    this.callStarted = host => (_, trailers, outcome) => {
      const report = loadReportIn(trailers, outcome);
      if (report) this.record(host, report);
    };
  }

  setHosts(hosts: readonly Host[]): void {
    this.slowStart?.setHosts(hosts);
    const listed = new Set(hosts);
    for (const host of this.watches.keys()) if (!listed.has(host)) this.unwatch(host);
    for (const host of hosts) if (host.state === 'ready') this.watch(host);
  }

  hostChanged(host: Host, previous: ConnectionState): void {
    if (host.state === previous) return;
    this.slowStart?.hostChanged(host, previous);
    if (host.state !== 'ready') return this.unwatch(host);
    // It may have restarted, so its blackout starts again.
    reported.delete(host);
    this.watch(host);
  }

  pick<H extends Host>(ready: readonly H[]): H | undefined {
    const now = this.context.clock.now();
    if (ready !== this.scheduled || now >= this.updateAt) {
      this.scheduled = ready;
      this.updateAt = now + this.settings.updateMs;
      this.weights = this.relativeWeights(ready, now);
      this.scheduler.update(ready);
    }
    return this.scheduler.next() as H | undefined;
  }

  close(): void {
    this.setHosts(NONE);
  }

  /** A report that gives no usable weight is ignored. */
  private record(host: Host, report: LoadReport): void {
    const weight = weightOf(report, this.settings);
    if (!isPositive(weight)) return;
    const now = this.context.clock.now();
    reported.set(host, { weight, since: this.fresh(host, now)?.since ?? now, updatedAt: now });
  }

  /** The mean weight is 1. A host in its blackout, or with no fresh report, is left out. */
  private relativeWeights(hosts: readonly Host[], now: number): Map<Host, number> {
    const known = hosts.flatMap(host => {
      const entry = this.fresh(host, now);
      return entry && now - entry.since >= this.settings.blackoutMs ? { host, ...entry } : [];
    });
    const mean = known.reduce((sum, { weight }) => sum + weight / known.length, 0);
    return new Map(isPositive(mean) ? known.map(({ host, weight }) => [host, weight / mean]) : []);
  }

  private fresh(host: Host, now: number): Reported | undefined {
    const entry = reported.get(host);
    return entry && now - entry.updatedAt < this.settings.expirationMs ? entry : undefined;
  }

  private watch(host: Host): void {
    const { outOfBandMs: intervalMs } = this.settings;
    if (intervalMs === undefined || this.watches.has(host)) return;
    const stop = host.connection?.watchLoad?.({
      intervalMs,
      env: this.context,
      reported: report => this.record(host, report),
    });
    if (stop) this.watches.set(host, stop);
  }

  private unwatch(host: Host): void {
    this.watches.get(host)?.();
    this.watches.delete(host);
  }
}

export function weightedSettings(message: Partial<Message>, check: Validation): Settings {
  const errorPenalty = message.errorUtilizationPenalty?.value ?? 1;
  if (!(errorPenalty >= 0 && errorPenalty < Infinity)) {
    const problem = `is ${errorPenalty}, but must be finite and at least 0`;
    check.reject('error_utilization_penalty', problem);
  }
  const isOutOfBand = message.enableOobLoadReport?.value;
  if (isOutOfBand && message.oobReportingConfig) check.lacks('oob_reporting_config');
  const outOfBandMs = check.duration('oob_reporting_period', message.oobReportingPeriod) ?? 10_000;
  const updateMs = check.duration('weight_update_period', message.weightUpdatePeriod) ?? 1000;
  return {
    outOfBandMs: isOutOfBand ? Math.max(outOfBandMs, MIN_PERIOD_MS) : undefined,
    updateMs: Math.max(updateMs, MIN_PERIOD_MS),
    blackoutMs: check.duration('blackout_period', message.blackoutPeriod) ?? 10_000,
    expirationMs:
      check.duration('weight_expiration_period', message.weightExpirationPeriod) ?? 180_000,
    errorPenalty,
    metrics: message.metricNamesForComputingUtilization ?? NONE,
    slowStart: parseSlowStart(message.slowStartConfig, check),
  };
}

export const weightedRoundRobin: PolicyType<Settings> = {
  parse: (bytes, check) =>
    weightedSettings(check.decode(ClientSideWeightedRoundRobin, bytes), check),
  create: (settings, context) => new WeightedRoundRobin(settings, context),
};

interface Reported {
  readonly weight: number;
  /** When its unbroken run of reports began. */
  readonly since: number;
  readonly updatedAt: number;
}

/** Reports outlive the policy, so that a change of settings or locality brings no new blackout. */
const reported = new WeakMap<Host, Reported>();

const isPositive = (value: number): boolean => value > 0 && value < Infinity;

function weightOf(report: LoadReport, { metrics, errorPenalty }: Settings): number {
  const { rpsFractional: qps, eps } = report;
  const named = metrics.map(name => metricOf(report, name) ?? 0).filter(isPositive);
  const highest = named.reduce((a, b) => Math.max(a, b), 0);
  const utilization = [highest, report.applicationUtilization, report.cpuUtilization].find(
    isPositive,
  );
  if (!utilization || !isPositive(qps) || !(eps >= 0)) return 0;
  return qps / (utilization + (eps / qps) * errorPenalty);
}
