// Istio's stats filter, which counts requests and TCP connections in its standard metrics.
import { grpcStatusOf, type Stream } from '../../routing/stream';
import type { Traffic } from '../../routing/traffic';
import type { Filter, FilterType, Forecast } from '../filter';
import { type Edge, Edges, type SeriesSet } from './edges';
import { type Family, labelText, observe, openStreams, registry, type Values } from './registry';
import { METRICS, type StatsConfig, validateStats } from './stats-config';

const OF_REQUESTS = METRICS.slice(0, 4);
const OF_MESSAGES = METRICS.slice(4, 6);
const OF_CONNECTIONS = METRICS.slice(6);
/** A request's outcome is a number that is not negative, or text that begins with one. */
const MESSAGES = -1;
const LAST_GRPC_STATUS = 16;
const UNKNOWN_STATUS = 2;
const UNAVAILABLE = 503;

export const istioStats: FilterType<StatsConfig> = {
  type: 'stats.PluginConfig',
  sides: ['outbound', 'inbound', 'network'],
  isTelemetry: true,
  parse: validateStats,
  // A gateway reports as the source of what it forwards.
  create: (config, { role }) => new StatsFilter(config, role === 'sidecar' || role === 'server'),
};

/** How much of a stream that is still open has been counted, and where. */
interface Progress {
  readonly series: SeriesSet;
  request: number;
  response: number;
}

const progresses = new WeakMap<Traffic, Progress>();

class StatsFilter implements Filter {
  readonly measures = true;

  constructor(
    private readonly config: StatsConfig,
    private readonly isServer: boolean,
  ) {}

  foresee(): Forecast {
    return {};
  }

  /** One that a filter ahead of this has refused is counted all the same, as it ends. */
  onRequest(stream: Stream): undefined {
    const { traffic, request } = stream;
    if (!traffic || !(traffic.isGrpc || request.isConnection)) return;
    openStreams.set(traffic, () => {
      // The labels stay as they are first reported, so they wait until the peer is known.
      const isKnown = this.isServer || (request.isConnection ? traffic.refresh : stream.response);
      if (isKnown) progresses.set(traffic, this.countProgress(stream, traffic));
    });
  }

  onEnd(stream: Stream): void {
    const { traffic, request } = stream;
    if (!traffic) return;
    if (this.isServer) countDryRuns(stream);
    if (request.isConnection) {
      openStreams.delete(traffic);
      return add(this.countProgress(stream, traffic).series.tcp_connections_closed_total, 1);
    }
    const edge = this.edgeOf(stream, traffic);
    this.countRequest(stream, traffic, edge);
    if (!traffic.isGrpc) return;
    openStreams.delete(traffic);
    this.countProgress(stream, traffic, edge);
  }

  private edgeOf(stream: Stream, traffic: Traffic): Edge {
    return Edges.of(stream.env).find(stream, traffic, this.config, this.isServer);
  }

  private countRequest(stream: Stream, traffic: Traffic, edge: Edge): void {
    const { outcome = {}, timings } = stream;
    const { error } = outcome;
    // A failure of the mesh's own, or of the application, has a flag already.
    if (error && error.name !== 'XdsError') traffic.cutShortBy('caller');
    const { flags } = traffic;
    // A sidecar answers for an application that hangs up, so dashboards count that among the errors.
    const isUnanswered = this.isServer && !outcome.httpStatus && flags.endsWith('UC');
    const httpStatus = isUnanswered ? UNAVAILABLE : (outcome.httpStatus ?? 0);
    // The mesh's own answer to a gRPC call has status 200, whatever status it stands for.
    const isOwn = isUnanswered || (httpStatus > 0 && !this.isServer && !stream.response?.upstream);
    const code = traffic.isGrpc && isOwn ? 200 : httpStatus;
    const given = traffic.isGrpc ? grpcStatusOf(isUnanswered ? { httpStatus } : outcome) : -1;
    const isValid = !traffic.isGrpc || (given >= 0 && given <= LAST_GRPC_STATUS);
    const grpcStatus = isValid ? Math.trunc(given) : UNKNOWN_STATUS;
    const statuses = code * 32 + grpcStatus + 1;
    const key = edge.keyOf(flags ? `${statuses} ${flags}` : statuses, stream);
    const series =
      edge.find(key) ??
      edge.create(key, stream, OF_REQUESTS, [
        ['request_protocol', traffic.isGrpc ? 'grpc' : 'http'],
        ['response_code', String(code)],
        ['grpc_response_status', traffic.isGrpc ? String(grpcStatus) : ''],
        ...edge.closingLabels(flags),
      ]);
    const { families } = edge;
    const durationMs = (timings.endedAt ?? timings.startedAt) - timings.startedAt;
    traffic.refresh?.();
    add(series.requests_total, 1);
    record(
      series.request_duration_milliseconds,
      families.request_duration_milliseconds,
      durationMs,
    );
    record(series.request_bytes, families.request_bytes, traffic.request.bytes);
    record(series.response_bytes, families.response_bytes, traffic.response.bytes);
  }

  /** Counts the messages of a gRPC call, or the bytes of a connection, that have not been yet. */
  private countProgress(stream: Stream, traffic: Traffic, edge?: Edge): Progress {
    const progress =
      progresses.get(traffic) ?? this.begin(stream, traffic, edge ?? this.edgeOf(stream, traffic));
    const { series } = progress;
    traffic.refresh?.();
    const request = traffic.isGrpc ? traffic.request.messages : traffic.request.bytes;
    const response = traffic.isGrpc ? traffic.response.messages : traffic.response.bytes;
    add(
      series.request_messages_total ?? series.tcp_received_bytes_total,
      request - progress.request,
    );
    add(
      series.response_messages_total ?? series.tcp_sent_bytes_total,
      response - progress.response,
    );
    progress.request = request;
    progress.response = response;
    return progress;
  }

  private begin(stream: Stream, { isGrpc, flags }: Traffic, edge: Edge): Progress {
    const key = edge.keyOf(isGrpc ? MESSAGES : `tcp ${flags}`, stream);
    const series =
      edge.find(key) ??
      (isGrpc
        ? edge.create(key, stream, OF_MESSAGES, [])
        : edge.create(key, stream, OF_CONNECTIONS, [
            ['request_protocol', 'tcp'],
            ...edge.closingLabels(flags),
          ]));
    add(series.tcp_connections_opened_total, 1);
    return { series, request: 0, response: 0 };
  }
}

function add(values: Values | undefined, amount: number): void {
  if (values) (values[0] as number) += amount;
}

function record(values: Values | undefined, { bounds }: Family, value: number): void {
  if (values && bounds) observe(values, bounds, value);
}

/** RBAC leaves the results of an AuthorizationPolicy's dry run under these keys. */
const DRY_RUNS = ['allow', 'deny'].map(action => ({
  action,
  key: `istio_dry_run_${action}_shadow_engine_result`,
}));

function countDryRuns({ request, metadata }: Stream): void {
  const { isConnection, peer } = request;
  const namespace = isConnection ? 'envoy.filters.network.rbac' : 'envoy.filters.http.rbac';
  const results = metadata.get(namespace) as Record<string, string | undefined> | undefined;
  if (!results) return;
  for (const { action, key } of DRY_RUNS) {
    const result = results[key];
    if (!result) continue;
    add(dryRunSeries(isConnection ? 0 : (peer?.localPort ?? 0), action, result), 1);
  }
}

const dryRuns = new Map<number, Values | undefined>();

/** `port` is zero for a TCP connection, whose counter has none in Envoy. */
function dryRunSeries(port: number, action: string, result: string): Values | undefined {
  const key = port * 4 + (action === 'deny' ? 2 : 0) + (result === 'denied' ? 1 : 0);
  if (!dryRuns.has(key)) {
    // These names are what the tag rules of Istio's bootstrap make of Envoy's counters.
    const labels = labelText([
      port
        ? ['http_conn_manager_prefix', `inbound_0.0.0.0_${port}`]
        : ['tcp_prefix', `rbac.istio_dry_run_${action}_`],
      ['authz_dry_run_action', action],
      ['authz_dry_run_result', result],
    ]);
    const name = port ? 'envoy_http_rbac' : 'envoy_tcp';
    dryRuns.set(key, registry.series({ name, type: 'counter' }, labels));
  }
  return dryRuns.get(key);
}
