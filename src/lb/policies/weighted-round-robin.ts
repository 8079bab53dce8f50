import { NONE, type Validation } from '../../resources/validation';
import { envoy } from '../../wire/generated/weighted-round-robin';
import type { Host } from '../host';
import type { CallObserver } from '../lease';
import { loadReportIn } from '../load-report';
import type { Policy, PolicyContext, PolicyType } from '../policy';
import type { ConnectionState } from '../transport';
import { WeightedScheduler } from './scheduler';
import { parseSlowStart, SlowStart, type SlowStartSettings } from './slow-start';
import { ReportedWeights, type WeightSettings } from './weighted-round-robin-weights';

const { ClientSideWeightedRoundRobin } =
  envoy.extensions.load_balancing_policies.client_side_weighted_round_robin.v3;

type Message =
  envoy.extensions.load_balancing_policies.client_side_weighted_round_robin.v3.ClientSideWeightedRoundRobin;

const MIN_PERIOD_MS = 100;

interface Settings extends WeightSettings {
  /** Set if reports come on a stream of their own, and not at the end of each call. */
  readonly outOfBandMs: number | undefined;
  readonly updateMs: number;
  readonly slowStart: SlowStartSettings | undefined;
}

/** Gives each host calls in proportion to the capacity that its load reports imply (gRFC A58). */
class WeightedRoundRobin implements Policy {
  readonly callStarted: CallObserver['callStarted'] | undefined;
  private readonly reported: ReportedWeights;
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
    const { clock, random } = context;
    this.reported = new ReportedWeights(settings, clock);
    this.slowStart = settings.slowStart && new SlowStart(settings.slowStart, context);
    this.scheduler = new WeightedScheduler(
      host => (this.weights.get(host) ?? 1) * (this.slowStart?.factor(host) ?? 1),
      random,
    );
    if (settings.outOfBandMs !== undefined) return;
    this.callStarted = host => (_, trailers, outcome) => {
      const report = loadReportIn(trailers, outcome);
      if (report) this.reported.record(host, report);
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
    this.reported.forget(host);
    this.watch(host);
  }

  pick<H extends Host>(ready: readonly H[]): H | undefined {
    const now = this.context.clock.now();
    if (ready !== this.scheduled || now >= this.updateAt) {
      this.scheduled = ready;
      this.updateAt = now + this.settings.updateMs;
      this.weights = this.reported.relative(ready);
      this.scheduler.update(ready);
    }
    return this.scheduler.next() as H | undefined;
  }

  close(): void {
    this.setHosts(NONE);
  }

  private watch(host: Host): void {
    const { outOfBandMs: intervalMs } = this.settings;
    if (intervalMs === undefined || this.watches.has(host)) return;
    const stop = host.connection?.watchLoad?.({
      intervalMs,
      env: this.context,
      reported: report => this.reported.record(host, report),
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
    check.reject(
      'error_utilization_penalty',
      `is ${errorPenalty}, but must be finite and at least 0`,
    );
  }
  if (message.enableOobLoadReport?.value && message.oobReportingConfig)
    check.lacks('oob_reporting_config');
  const outOfBandMs = check.duration('oob_reporting_period', message.oobReportingPeriod) ?? 10_000;
  const updateMs = check.duration('weight_update_period', message.weightUpdatePeriod) ?? 1000;
  return {
    outOfBandMs: message.enableOobLoadReport?.value
      ? Math.max(outOfBandMs, MIN_PERIOD_MS)
      : undefined,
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
