// The labels of Istio's standard metrics. Most of them depend only on who called which service, so
// they are worked out once for each such edge of the mesh's graph.
import type { Stream } from '../../routing/stream';
import type { Traffic } from '../../routing/traffic';
import type { Principals } from '../../security/peer-certificate';
import { isObject } from '../../util/collections';
import type { Environment, IstioCluster } from '../../util/environment';
import { DOWNSTREAM_PEER, UPSTREAM_PEER } from './peer-metadata';
import { type Family, labelText, registry, shorten, type Values } from './registry';
import { type Metric, METRICS, type StatsConfig } from './stats-config';
import {
  cached,
  fromEndpoint,
  localWorkload,
  NO_WORKLOAD,
  textOf,
  type Workload,
} from './workload';

const UNKNOWN = 'unknown';
const NO_PRINCIPALS: Principals = { local: '', peer: '' };
const NO_SERVICE = { host: '', name: '', namespace: '' };
/** istiod's clusters for what is in no Service. They stand for the service's name. */
const CATCH_ALL = /^(BlackHoleCluster|(Inbound)?PassthroughCluster(Ipv[46])?)$/;
const ROUTE_CLUSTERS = new Map([
  ['block_all', 'BlackHoleCluster'],
  ['allow_any', 'PassthroughCluster'],
]);
/** These are Envoy's defaults, which Istio keeps for milliseconds and bytes alike. */
const BOUNDS = [
  0.5, 1, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000, 300_000, 600_000,
  1_800_000, 3_600_000,
];
const BUCKETS_ANNOTATION = 'sidecar.istio.io/statsHistogramBuckets';
/** Callers choose hosts and labels, so the cache starts again once it has this many sets of series. */
const MAX_CACHED = 8192;
const MAX_EDGES_PER_HOST = 16;

type Label = readonly [name: string, value: string];
/** A metric that is dropped has none. */
export type SeriesSet = Partial<Record<Metric, Values>>;

/** All that an edge's labels depend on, besides the peer's workload and the host. */
interface Identity {
  readonly config: StatsConfig;
  readonly isServer: boolean;
  readonly cluster: string;
  readonly service: IstioCluster | undefined;
  readonly localPrincipal: string;
  readonly peerPrincipal: string;
}

export class Edge {
  /** By whatever tells one outcome from another. */
  private readonly sets = new Map<number | string, SeriesSet>();

  constructor(
    readonly identity: Identity,
    private readonly labels: readonly Label[],
    readonly families: Record<Metric, Family>,
    private readonly grew: () => void,
  ) {}

  /** The labels that end the list of a request's or a connection's. */
  closingLabels(flags: string): Label[] {
    const { isServer, localPrincipal, peerPrincipal } = this.identity;
    const policy = !isServer ? UNKNOWN : localPrincipal && peerPrincipal ? 'mutual_tls' : 'none';
    return [
      ['response_flags', flags || '-'],
      ['connection_security_policy', policy],
    ];
  }

  /** `outcome` stands for the labels that follow the edge's own. */
  keyOf(outcome: number | string, stream: Stream): number | string {
    const { expressions } = this.identity.config;
    if (expressions.length === 0) return outcome;
    return JSON.stringify([
      outcome,
      expressions.map(evaluate => shorten(String(evaluate(stream) ?? UNKNOWN))),
    ]);
  }

  find(key: number | string): SeriesSet | undefined {
    return this.sets.get(key);
  }

  create(
    key: number | string,
    stream: Stream,
    metrics: readonly Metric[],
    more: readonly Label[],
  ): SeriesSet {
    const { overrides, expressions } = this.identity.config;
    const standard = [...this.labels, ...more];
    const plain = labelText(standard);
    const set: SeriesSet = {};
    for (const metric of metrics) {
      const override = overrides[metric];
      if (override?.isDropped) continue;
      const labels = override && new Map(standard);
      for (const [name, change] of override?.labels ?? []) {
        if (change === 'removed') labels?.delete(name);
        else labels?.set(name, String(expressions[change]?.(stream) ?? UNKNOWN));
      }
      set[metric] = registry.series(this.families[metric], labels ? labelText(labels) : plain);
    }
    this.grew();
    this.sets.set(key, set);
    return set;
  }
}

const byEnvironment = new WeakMap<Environment, Edges>();
const readEndpoint = cached(fromEndpoint);

/** The edges of one client. */
export class Edges {
  private readonly families: Record<Metric, Family>;
  private readonly local: Workload;
  private byPeer = new WeakMap<Workload, Map<string, Edge[]>>();
  private size = 0;

  private constructor(private readonly env: Environment) {
    const workload = localWorkload(env);
    // For its own workload, Istio's filter reads no other spelling of these two labels.
    const { app, version } = workload.labels;
    this.local = { ...workload, app: textOf(app), version: textOf(version) };
    const buckets = readBuckets(env);
    const familyOf = (metric: Metric): Family => {
      const name = `istio_${metric}`;
      if (metric.endsWith('_total')) return { name, type: 'counter' };
      const own = buckets.find(([prefix]) => `istiocustom.${name}`.startsWith(prefix));
      return { name, type: 'histogram', bounds: own?.[1] ?? BOUNDS };
    };
    const families = METRICS.map(metric => [metric, familyOf(metric)] as const);
    this.families = Object.fromEntries(families) as Record<Metric, Family>;
  }

  static of(env: Environment): Edges {
    let edges = byEnvironment.get(env);
    if (!edges) byEnvironment.set(env, (edges = new Edges(env)));
    return edges;
  }

  find(stream: Stream, traffic: Traffic, config: StatsConfig, isServer: boolean): Edge {
    const { request, route } = stream;
    const cluster = route
      ? (ROUTE_CLUSTERS.get(route.route.name) ?? route.cluster)
      : traffic.cluster;
    const service = this.env.findCluster?.(cluster)?.istio;
    const host = shorten((!service?.host && config.usesHost && request.header(':authority')) || '');
    const { local: localPrincipal, peer: peerPrincipal } =
      (isServer ? traffic.caller : traffic.upstream?.connection.principals) ?? NO_PRINCIPALS;
    const peer = peerOf(stream, traffic, isServer);
    const key = host || cluster;
    const known = this.byPeer.get(peer)?.get(key);
    for (let i = 0; known && i < known.length; i++) {
      const edge = known[i] as Edge;
      const { identity: other } = edge;
      const isSame =
        other.peerPrincipal === peerPrincipal &&
        other.localPrincipal === localPrincipal &&
        other.service === service &&
        other.cluster === cluster &&
        other.config === config &&
        other.isServer === isServer;
      if (isSame) return edge;
    }
    const identity = { config, isServer, cluster, service, localPrincipal, peerPrincipal };
    const edge = new Edge(identity, this.labelsOf(identity, peer, host), this.families, this.grew);
    const byHost = this.byPeer.get(peer) ?? new Map<string, Edge[]>();
    byHost.set(key, [edge, ...(known?.slice(0, MAX_EDGES_PER_HOST - 1) ?? [])]);
    this.byPeer.set(peer, byHost);
    return edge;
  }

  private readonly grew = (): void => {
    if (++this.size > MAX_CACHED) [this.byPeer, this.size] = [new WeakMap(), 0];
  };

  private labelsOf(identity: Identity, peer: Workload, host: string): Label[] {
    const { isServer, cluster, localPrincipal, peerPrincipal } = identity;
    const { local } = this;
    const own = { ...local, principal: localPrincipal || UNKNOWN };
    // A certificate proves the namespace, where a header only claims one.
    const namespace = /\/ns\/([^/]+)/.exec(peerPrincipal)?.[1] ?? peer.namespace;
    const other = {
      name: peer.name || UNKNOWN,
      namespace: namespace || UNKNOWN,
      principal: peerPrincipal || UNKNOWN,
      app: peer.app || UNKNOWN,
      version: peer.version || UNKNOWN,
      service: peer.service || UNKNOWN,
      revision: peer.revision || 'latest',
      cluster: peer.cluster || UNKNOWN,
    };
    const [source, destination] = isServer ? [other, own] : [own, other];
    const service = identity.service ?? NO_SERVICE;
    const unnamed = isServer ? local.service : UNKNOWN;
    const serviceName = CATCH_ALL.test(cluster) ? cluster : service.name || host || unnamed;
    return [
      ['reporter', isServer ? 'destination' : 'source'],
      ['source_workload', source.name],
      ['source_canonical_service', source.service],
      ['source_canonical_revision', source.revision],
      ['source_workload_namespace', source.namespace],
      ['source_principal', source.principal],
      ['source_app', source.app],
      ['source_version', source.version],
      ['source_cluster', source.cluster],
      ['destination_workload', destination.name],
      ['destination_workload_namespace', destination.namespace],
      ['destination_principal', destination.principal],
      ['destination_app', destination.app],
      ['destination_version', destination.version],
      ['destination_service', service.host || host || unnamed],
      ['destination_canonical_service', destination.service],
      ['destination_canonical_revision', destination.revision],
      ['destination_service_name', serviceName],
      ['destination_service_namespace', (!isServer && service.namespace) || destination.namespace],
      ['destination_cluster', destination.cluster],
    ];
  }
}

function peerOf({ metadata }: Stream, { upstream }: Traffic, isServer: boolean): Workload {
  const told = metadata.get(isServer ? DOWNSTREAM_PEER : UPSTREAM_PEER) as Workload | undefined;
  if (told) return told;
  const listed = upstream?.host.endpoint.workload;
  return (listed && readEndpoint(listed)) || NO_WORKLOAD;
}

/** Gives the pod's own bounds, each with the start of the names that it is for. */
function readBuckets({ localMetadata, log }: Environment): [prefix: string, bounds: number[]][] {
  const annotations = localMetadata?.ANNOTATIONS;
  const text = isObject(annotations) ? textOf(annotations[BUCKETS_ANNOTATION]) : '';
  if (!text) return [];
  try {
    const entries = Object.entries(JSON.parse(text) as Record<string, number[]>);
    if (!entries.every(([, bounds]) => bounds.every(Number.isFinite))) throw new TypeError();
    return entries
      .sort(([a], [b]) => (a < b ? -1 : 1))
      .map(([prefix, bounds]) => [prefix, [...new Set(bounds)].sort((a, b) => a - b)]);
  } catch {
    const wanted = 'JSON like {"istiocustom":[1,5,10]}';
    log.warn(`The annotation ${BUCKETS_ANNOTATION} is not ${wanted}, so the usual buckets apply`);
    return [];
  }
}
