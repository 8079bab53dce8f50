// The control plane's end of the load reporting service.
import { Metadata, type Server, status } from '@grpc/grpc-js';
import { root } from '../wire/json';
import { type ClusterStats, type LocalityStats, toDuration } from '../wire/load';
import { asBuffer, type Int64, toMilliseconds } from '../wire/scalars';
import { nodeJson } from './protocol';
import type { Call } from './publisher';

const METHOD = '/envoy.service.load_stats.v3.LoadReportingService/StreamLoadStats';
const MAX_REPORTS = 1000;

export interface LoadDemand {
  /** 1,000 by default. */
  readonly intervalMs?: number;
  /** All of them by default. */
  readonly clusters?: readonly string[];
}

export interface LoadCounts {
  readonly issued: number;
  readonly succeeded: number;
  readonly failed: number;
}

/** What one report said of one cluster. */
export interface ClusterLoadReport {
  readonly cluster: string;
  readonly serviceName: string;
  /** The client's node, in camelCase proto-JSON. */
  readonly node: Readonly<Record<string, unknown>>;
  readonly intervalMs: number;
  /** This includes the circuit breaker's drops, which have no category. */
  readonly dropped: number;
  readonly drops: Readonly<Record<string, number>>;
  readonly localities: readonly (LoadCounts & {
    readonly region: string;
    readonly zone: string;
    readonly subZone: string;
    readonly inProgress: number;
    /** By names such as `cpu_utilization` and `named_metrics.queue`. */
    readonly metrics: Readonly<Record<string, { calls: number; total: number }>>;
  })[];
}

/** A decoded message has every field, though one that holds a message may be null. */
type Decoded<T> = T extends Int64
  ? T
  : T extends object
    ? { [K in keyof T]-?: Decoded<NonNullable<T[K]>> }
    : T;

interface WireRequest {
  node: object | null;
  clusterStats: Decoded<ClusterStats>[];
}

const Request = root.lookupType('envoy.service.load_stats.v3.LoadStatsRequest');
const Response = root.lookupType('envoy.service.load_stats.v3.LoadStatsResponse');
const ZERO = { issued: 0, succeeded: 0, failed: 0, dropped: 0 };

/** Asks clients for load reports, and keeps what they send. */
export class LoadSink {
  private readonly latest: ClusterLoadReport[] = [];
  private readonly sums = new Map<string, typeof ZERO>();
  /** A call is listed once its client has introduced itself. */
  private readonly calls = new Set<Call>();
  private demand: LoadDemand = {};

  /** The latest 1,000, oldest first. */
  get reports(): ClusterLoadReport[] {
    return [...this.latest];
  }

  get streamCount(): number {
    return this.calls.size;
  }

  /** The sum of every report so far on a cluster. */
  totals(cluster: string): LoadCounts & { readonly dropped: number } {
    return { ...(this.sums.get(cluster) ?? ZERO) };
  }

  /** Tells clients, now and as they connect, what to report and how often. */
  ask(demand: LoadDemand): void {
    this.demand = demand;
    for (const call of this.calls) this.answer(call);
  }

  /** Ends every load-report stream with a status. */
  endStreams(code: status = status.UNAVAILABLE, details = 'the stream was ended by a test'): void {
    for (const call of this.calls) this.end(call, code, details);
  }

  /** @internal */
  serveOn(server: Server): void {
    server.register(METHOD, (call: Call) => this.accept(call), asBuffer, asBuffer, 'bidi');
  }

  private accept(call: Call): void {
    let node: Record<string, unknown> | undefined;
    call.on('cancelled', () => this.calls.delete(call));
    call.on('data', (bytes: Buffer) => {
      let request: WireRequest;
      try {
        request = Request.decode(bytes) as unknown as WireRequest;
      } catch {
        return this.end(call, status.INVALID_ARGUMENT, 'the request is not a LoadStatsRequest');
      }
      if (!node) {
        node = request.node ? nodeJson(request.node) : {};
        this.calls.add(call);
        this.answer(call);
      }
      for (const stats of request.clusterStats) this.keep(toReport(stats, node));
    });
  }

  private answer(call: Call): void {
    const { intervalMs = 1000, clusters } = this.demand;
    const loadReportingInterval = toDuration(intervalMs);
    const response = { clusters, sendAllClusters: !clusters, loadReportingInterval };
    call.write(Response.encode(response).finish());
  }

  private end(call: Call, code: status, details: string): void {
    this.calls.delete(call);
    call.emit('error', { code, details, metadata: new Metadata() });
  }

  private keep(report: ClusterLoadReport): void {
    if (this.latest.push(report) > MAX_REPORTS) this.latest.shift();
    const sum = this.sums.get(report.cluster) ?? { ...ZERO };
    this.sums.set(report.cluster, sum);
    sum.dropped += report.dropped;
    for (const { issued, succeeded, failed } of report.localities) {
      sum.issued += issued;
      sum.succeeded += succeeded;
      sum.failed += failed;
    }
  }
}

function toReport(stats: Decoded<ClusterStats>, node: Record<string, unknown>): ClusterLoadReport {
  const { droppedRequests: drops } = stats;
  return {
    cluster: stats.clusterName,
    serviceName: stats.clusterServiceName,
    node,
    intervalMs: stats.loadReportInterval ? toMilliseconds(stats.loadReportInterval) : 0,
    dropped: Number(stats.totalDroppedRequests),
    drops: Object.fromEntries(drops.map(drop => [drop.category, Number(drop.droppedCount)])),
    localities: stats.upstreamLocalityStats.map(load => ({
      region: load.locality?.region ?? '',
      zone: load.locality?.zone ?? '',
      subZone: load.locality?.subZone ?? '',
      issued: Number(load.totalIssuedRequests),
      succeeded: Number(load.totalSuccessfulRequests),
      failed: Number(load.totalErrorRequests),
      inProgress: Number(load.totalRequestsInProgress),
      metrics: metricsOf(load),
    })),
  };
}

function metricsOf(load: Decoded<LocalityStats>): Record<string, { calls: number; total: number }> {
  const sums = [
    ['cpu_utilization', load.cpuUtilization] as const,
    ['mem_utilization', load.memUtilization] as const,
    ['application_utilization', load.applicationUtilization] as const,
    ...load.loadMetricStats.map(sum => [sum.metricName, sum] as const),
  ].filter(([, sum]) => sum);
  return Object.fromEntries(
    sums.map(([name, { numRequestsFinishedWithMetric: calls, totalMetricValue: total }]) => [
      name,
      { calls: Number(calls), total },
    ]),
  );
}
