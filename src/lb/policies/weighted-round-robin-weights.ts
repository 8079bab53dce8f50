// A host's weight, from the load that it reports (gRFC A58).
import type { Clock } from '../../util/clock';
import type { Host } from '../host';
import { type LoadReport, metricOf } from '../load-report';

export interface WeightSettings {
  readonly blackoutMs: number;
  readonly expirationMs: number;
  readonly errorPenalty: number;
  /** The highest of these is the utilization, if the report has any (gRFC A114). */
  readonly metrics: readonly string[];
}

interface Reported {
  readonly weight: number;
  /** When its unbroken run of reports began. */
  readonly since: number;
  readonly updatedAt: number;
}

/** By host and not by policy, so that a change of settings or locality brings no new blackout. */
const reported = new WeakMap<Host, Reported>();

const isPositive = (value: number): boolean => value > 0 && value < Infinity;

export class ReportedWeights {
  constructor(
    private readonly settings: WeightSettings,
    private readonly clock: Clock,
  ) {}

  /** A report that gives no usable weight is ignored. */
  record(host: Host, report: LoadReport): void {
    const weight = weightOf(report, this.settings);
    if (!isPositive(weight)) return;
    const now = this.clock.now();
    reported.set(host, { weight, since: this.current(host, now)?.since ?? now, updatedAt: now });
  }

  forget(host: Host): void {
    reported.delete(host);
  }

  /** Scaled so that the mean is 1. A host in its blackout, or with no fresh report, is left out. */
  relative(hosts: readonly Host[]): Map<Host, number> {
    const now = this.clock.now();
    const known = hosts.flatMap(host => {
      const entry = this.current(host, now);
      return entry && now - entry.since >= this.settings.blackoutMs ? { host, ...entry } : [];
    });
    const mean = known.reduce((sum, { weight }) => sum + weight / known.length, 0);
    return new Map(isPositive(mean) ? known.map(({ host, weight }) => [host, weight / mean]) : []);
  }

  private current(host: Host, now: number): Reported | undefined {
    const entry = reported.get(host);
    return entry && now - entry.updatedAt < this.settings.expirationMs ? entry : undefined;
  }
}

function weightOf(report: LoadReport, { metrics, errorPenalty }: WeightSettings): number {
  const { rpsFractional: qps, eps } = report;
  const named = metrics.map(name => metricOf(report, name) ?? 0).filter(isPositive);
  const highest = named.reduce((a, b) => Math.max(a, b), 0);
  const utilization = [highest, report.applicationUtilization, report.cpuUtilization].find(
    isPositive,
  );
  if (!utilization || !isPositive(qps) || !(eps >= 0)) return 0;
  return qps / (utilization + (eps / qps) * errorPenalty);
}
