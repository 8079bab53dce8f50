import { type LoadReport, type Utilization, UTILIZATIONS } from '../lb/load-report';
import type { Locality } from '../resources/model/clusters';
import type { LocalityStats } from '../wire/load';

const NAMED = 'named_metrics.';
/** Under `named_metrics.*` a backend chooses the names, and could choose new ones for each call. */
const MAX_NAMED_METRICS = 100;
const MAX_NAME_LENGTH = 256;

interface Sum {
  numRequestsFinishedWithMetric: number;
  totalMetricValue: number;
}

/**
 * Which of the backends' metrics are passed on. Names that we do not know are ignored (gRFC A85).
 */
export interface MetricFilter {
  readonly utilizations: readonly Utilization[];
  readonly names: ReadonlySet<string>;
}

export function toMetricFilter(metrics: readonly string[]): MetricFilter | undefined {
  const utilizations = [...new Set(metrics)].flatMap(name => UTILIZATIONS.get(name) ?? []);
  const names = metrics.filter(name => name.startsWith(NAMED)).map(n => n.slice(NAMED.length));
  return utilizations.length + names.length > 0
    ? { utilizations, names: new Set(names) }
    : undefined;
}

/** The calls to one locality since the last report, and those still in progress. */
export class LocalityLoad {
  inProgress = 0;
  private issued = 0;
  private succeeded = 0;
  private failed = 0;
  private readonly locality: LocalityStats['locality'];
  private readonly utilizations = new Map<Utilization, Sum>();
  private readonly named = new Map<string, Sum>();

  constructor({ region, zone, subZone }: Locality) {
    this.locality = { region, zone, subZone };
  }

  started(): void {
    this.issued++;
    this.inProgress++;
  }

  ended(ok: boolean): void {
    this.inProgress--;
    if (ok) this.succeeded++;
    else this.failed++;
  }

  /** Returns how many of the named metrics are new here. */
  addMetrics(report: LoadReport, { utilizations, names }: MetricFilter): number {
    const { named } = this;
    const known = named.size;
    for (const field of utilizations) {
      if (report[field] >= 0) add(this.utilizations, field, report[field]);
    }
    const takesAll = names.has('*');
    for (const [name, value] of Object.entries(report.namedMetrics)) {
      const fits =
        named.has(name) || (named.size < MAX_NAMED_METRICS && name.length <= MAX_NAME_LENGTH);
      if (names.has(name) || (takesAll && fits)) add(named, name, value);
    }
    return named.size - known;
  }

  /** Hands over the counts, and starts again from zero. */
  take(): LocalityStats {
    const stats = {
      locality: this.locality,
      totalIssuedRequests: this.issued,
      totalSuccessfulRequests: this.succeeded,
      totalErrorRequests: this.failed,
      totalRequestsInProgress: this.inProgress,
      ...Object.fromEntries(this.utilizations),
      loadMetricStats: [...this.named].map(([name, sum]) => ({ metricName: NAMED + name, ...sum })),
    };
    this.issued = this.succeeded = this.failed = 0;
    this.utilizations.clear();
    this.named.clear();
    return stats;
  }
}

function add<K>(sums: Map<K, Sum>, key: K, value: number): void {
  const sum = sums.get(key) ?? { numRequestsFinishedWithMetric: 0, totalMetricValue: 0 };
  // One NaN would spoil the total of every call in the report.
  if (!Number.isFinite(sum.totalMetricValue + value)) return;
  sum.numRequestsFinishedWithMetric++;
  sum.totalMetricValue += value;
  sums.set(key, sum);
}
