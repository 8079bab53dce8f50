import type { Host } from '../lb/host';
import type { CallEnded } from '../lb/lease';
import { type LoadReport, loadReportIn, type Utilization, UTILIZATIONS } from '../lb/load-report';
import type { LoadRecorder } from '../lb/services';
import { localityKey } from '../resources/cluster/endpoints';
import type { LoadReporting, Locality } from '../resources/model/clusters';
import type { Environment } from '../util/environment';
import { type ClusterStats, type LocalityStats, toDuration } from '../wire/load';

/** Only an outage gathers so many localities, drop categories and metrics between two reports. */
const MAX_UNREPORTED = 100_000;

const NAMED = 'named_metrics.';
/** Under `named_metrics.*` a backend chooses the names, and could choose new ones for each call. */
const MAX_NAMED_METRICS = 100;
const MAX_NAME_LENGTH = 256;

interface ClusterLoad {
  readonly name: string;
  readonly serviceName: string;
  readonly localities: Map<string, LocalityLoad>;
  /** They are counted by category, and the circuit breaker's have none. */
  readonly drops: Map<string | undefined, number>;
  users: number;
  since: number;
}

/** The counts that one server has yet to be told. They outlive the clusters that they came from. */
export class LoadStore {
  private readonly clusters = new Map<string, ClusterLoad>();
  private readonly localityKeys = new WeakMap<Locality, string>();
  private unreported = 0;

  constructor(
    private readonly env: Environment,
    /** Called when there is a new cluster to report on. */
    private readonly wake: () => void,
  ) {}

  get empty(): boolean {
    return this.clusters.size === 0;
  }

  join(name: string, { serviceName, metrics }: LoadReporting): LoadRecorder & { close(): void } {
    const key = JSON.stringify([name, serviceName]);
    const filter = toMetricFilter(metrics);
    // A call that was picked before `close` may start after it, when the entry has been let go.
    const find = (): ClusterLoad => {
      if (this.unreported > MAX_UNREPORTED) this.discard();
      return this.clusters.get(key) ?? this.add(key, name, serviceName);
    };
    const joined = find();
    joined.users++;
    return {
      callStarted: host => this.started(find(), host, filter),
      dropped: category => {
        const { drops } = find();
        if (!drops.has(category)) this.unreported++;
        drops.set(category, (drops.get(category) ?? 0) + 1);
      },
      close: () => {
        joined.users--;
        this.forgetIfDone(key, joined);
      },
    };
  }

  /**
   * Hands over the counts of the clusters that are wanted. The others keep theirs in case they are
   * wanted later, for as long as they are in use.
   */
  take(isWanted: (cluster: string) => boolean): ClusterStats[] {
    const now = this.env.clock.now();
    const taken: ClusterStats[] = [];
    for (const [key, cluster] of this.clusters) {
      const wanted = isWanted(cluster.name);
      if (!wanted && cluster.users > 0) continue;
      const stats = takeStats(cluster, now);
      if (stats && wanted) taken.push(stats);
      this.forgetIfDone(key, cluster);
    }
    this.unreported = 0;
    return taken;
  }

  private add(key: string, name: string, serviceName: string): ClusterLoad {
    const since = this.env.clock.now();
    const cluster = { name, serviceName, localities: new Map(), drops: new Map(), users: 0, since };
    this.clusters.set(key, cluster);
    this.wake();
    return cluster;
  }

  private started(
    { localities }: ClusterLoad,
    { locality }: Host,
    filter: MetricFilter | undefined,
  ): CallEnded {
    let key = this.localityKeys.get(locality);
    if (key === undefined) this.localityKeys.set(locality, (key = localityKey(locality)));
    const load = localities.get(key) ?? new LocalityLoad(locality);
    if (!localities.has(key)) {
      localities.set(key, load);
      this.unreported++;
    }
    load.started();
    return (ok, trailers, outcome) => {
      load.ended(ok);
      const report = filter && loadReportIn(trailers, outcome);
      if (report) this.unreported += load.addMetrics(report, filter);
    };
  }

  private forgetIfDone(key: string, { users, localities, drops }: ClusterLoad): void {
    if (users + localities.size + drops.size === 0) this.clusters.delete(key);
  }

  private discard(): void {
    this.take(() => true);
    const limit = `over ${MAX_UNREPORTED} localities, drop categories and metrics`;
    this.env.log.warn(`Unsent load reports were discarded: they had grown to ${limit}`);
  }
}

/** Returns undefined if nothing happened. A locality stays while it has calls in progress. */
function takeStats(cluster: ClusterLoad, now: number): ClusterStats | undefined {
  const { localities, drops, since } = cluster;
  cluster.since = now;
  if (localities.size + drops.size === 0) return undefined;
  const stats = {
    clusterName: cluster.name,
    clusterServiceName: cluster.serviceName,
    loadReportInterval: toDuration(now - since),
    upstreamLocalityStats: [...localities.values()].map(load => load.take()),
    totalDroppedRequests: [...drops.values()].reduce((sum, count) => sum + count, 0),
    droppedRequests: [...drops].flatMap(([category, droppedCount]) =>
      category ? { category, droppedCount } : [],
    ),
  };
  drops.clear();
  for (const [key, load] of localities) if (load.inProgress === 0) localities.delete(key);
  return stats;
}

interface Sum {
  numRequestsFinishedWithMetric: number;
  totalMetricValue: number;
}

/** Which of the backends' metrics are passed on. Unknown names are ignored (gRFC A85). */
interface MetricFilter {
  readonly utilizations: readonly Utilization[];
  readonly names: ReadonlySet<string>;
}

function toMetricFilter(metrics: readonly string[]): MetricFilter | undefined {
  const utilizations = [...new Set(metrics)].flatMap(name => UTILIZATIONS.get(name) ?? []);
  const names = metrics.filter(name => name.startsWith(NAMED)).map(n => n.slice(NAMED.length));
  return utilizations.length + names.length > 0
    ? { utilizations, names: new Set(names) }
    : undefined;
}

/** The calls to one locality since the last report, and those still in progress. */
class LocalityLoad {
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
