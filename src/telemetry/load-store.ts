import type { Host } from '../lb/host';
import type { CallEnded } from '../lb/lease';
import { loadReportIn } from '../lb/load-report';
import type { LoadRecorder } from '../lb/services';
import { localityKey } from '../resources/cluster/endpoints';
import type { LoadReporting, Locality } from '../resources/model/clusters';
import type { Environment } from '../util/environment';
import { type ClusterStats, toDuration } from '../wire/load';
import { LocalityLoad, type MetricFilter, toMetricFilter } from './locality-load';

/**
 * New localities, drop categories and metrics between two reports. Only an outage gathers so many.
 */
const MAX_UNREPORTED = 100_000;

interface ClusterLoad {
  readonly name: string;
  readonly serviceName: string;
  readonly localities: Map<string, LocalityLoad>;
  /** By category. The circuit breaker's have none. */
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

/** Undefined if nothing happened. A locality stays for as long as it has calls in progress. */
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
