// Istio's exchange of workload metadata, by which each end of a request can name the other in its metrics.
import type { Validation } from '../../resources/validation';
import type { EditableHeaders } from '../../routing/header-edits';
import type { Stream } from '../../routing/stream';
import { isObject } from '../../util/collections';
import type { Environment } from '../../util/environment';
import { snakeCase } from '../../util/text';
import { io, xds } from '../../wire/generated/istio-telemetry';
import { fromStruct } from '../../wire/struct';
import type { Filter, FilterType } from '../filter';
import { cached, fromBaggage, fromHeader, localWorkload, toBaggage, toHeader } from './workload';

/** The namespaces of `Stream.metadata` that hold the `Workload` of the caller and of the endpoint. */
export const DOWNSTREAM_PEER = 'xds_mesh.downstream_peer';
export const UPSTREAM_PEER = 'xds_mesh.upstream_peer';
/** It holds which of the two headers the caller sent, since only those are sent back. */
const RECEIVED = 'xds_mesh.peer_headers';
const ID = 'x-envoy-peer-metadata-id';
const METADATA = 'x-envoy-peer-metadata';
/** istiod's clusters for hosts that it does not know. */
const TO_ANY_HOST = ['PassthroughCluster', 'AllowAnyDynamicDNSCluster'];
const [HAS_ID, HAS_METADATA] = [1, 2];

type Method = 'headers' | 'baggage';

interface Config {
  /** The first method that finds the peer decides. */
  readonly downstreamDiscovery: readonly Method[];
  readonly upstreamDiscovery: readonly Method[];
  readonly downstreamPropagation: readonly Method[];
  readonly upstreamPropagation: readonly Method[];
  readonly additionalLabels: readonly string[];
}

const readCaller = cached(fromHeader);
const readEndpoint = cached(fromHeader);
const readBaggage = cached(fromBaggage);
/** Every chain has one of very few configurations, and every route of a chain the same filter. */
const filters = new WeakMap<Config, Filter>();

export const peerMetadata: FilterType<Config> = {
  type: 'io.istio.http.peer_metadata.Config',
  sides: ['outbound', 'inbound'],
  isTelemetry: true,
  parse: (bytes, check) =>
    validate(check.decode(io.istio.http.peer_metadata.Config, bytes), name => name, check),
  // istiod always sends this form, and the JSON bridge is too heavy to load for it.
  parseStruct(bytes, check) {
    const { value } = check.decode(xds.type.v3.TypedStruct, bytes);
    return check.within('value', () => validate(value ? fromStruct(value) : {}, snakeCase, check));
  },
  create(config) {
    const filter = filters.get(config) ?? new PeerMetadataFilter(config);
    filters.set(config, filter);
    return filter;
  },
};

/** Reads the decoded message or its JSON, in which a field may also be spelt as `spell` has it. */
function validate(message: object, spell: (name: string) => string, check: Validation): Config {
  const field = (of: unknown, name: string): unknown =>
    isObject(of) ? (of[name] ?? of[spell(name)]) : undefined;
  const list = (name: string): unknown[] => {
    const items = field(message, name) ?? [];
    return Array.isArray(items) ? items : check.reject(snakeCase(name), 'must be a list');
  };
  const methods = (name: string): Method[] =>
    list(name).flatMap(method =>
      field(method, 'istioHeaders') ? 'headers' : field(method, 'baggage') ? 'baggage' : [],
    );
  return {
    downstreamDiscovery: methods('downstreamDiscovery'),
    // Envoy reads baggage only from a caller.
    upstreamDiscovery: methods('upstreamDiscovery').filter(method => method === 'headers'),
    downstreamPropagation: methods('downstreamPropagation'),
    upstreamPropagation: methods('upstreamPropagation'),
    additionalLabels: list('additionalLabels').map(String),
  };
}

class PeerMetadataFilter implements Filter {
  private own: { env: Environment; id: string; metadata: string; baggage: string } | undefined;

  constructor(private readonly config: Config) {}

  onRequest(stream: Stream): undefined {
    const { downstreamDiscovery, upstreamPropagation } = this.config;
    const { headers } = stream.request;
    const received = discover(downstreamDiscovery, headers, stream, DOWNSTREAM_PEER);
    if (received) stream.metadata.set(RECEIVED, received);
    if (upstreamPropagation.length === 0 || !staysInMesh(stream)) return;
    this.propagate(upstreamPropagation, headers, stream, HAS_ID | HAS_METADATA);
  }

  /** The request keeps its headers, unless its new cluster must not have them. */
  onReroute(stream: Stream): undefined {
    if (this.config.upstreamPropagation.length === 0 || staysInMesh(stream)) return;
    const { headers } = stream.request;
    for (const name of [ID, METADATA]) headers.remove(name);
    if (headers.get('baggage') === this.ownValues(stream.env).baggage) headers.remove('baggage');
  }

  onResponse(stream: Stream, { headers }: { headers: EditableHeaders }): void {
    const { upstreamDiscovery, downstreamPropagation } = this.config;
    discover(upstreamDiscovery, headers, stream, UPSTREAM_PEER);
    if (downstreamPropagation.length === 0) return;
    const received = stream.metadata.get(RECEIVED) as number | undefined;
    this.propagate(downstreamPropagation, headers, stream, received ?? 0);
  }

  private propagate(
    methods: readonly Method[],
    headers: EditableHeaders,
    stream: Stream,
    wanted: number,
  ): void {
    for (const method of methods) {
      const own = this.ownValues(stream.env);
      if (method === 'baggage') replace(headers, 'baggage', own.baggage);
      else {
        if (wanted & HAS_ID) replace(headers, ID, own.id);
        if (wanted & HAS_METADATA) replace(headers, METADATA, own.metadata);
      }
    }
  }

  private ownValues(env: Environment): NonNullable<PeerMetadataFilter['own']> {
    if (this.own?.env === env) return this.own;
    const workload = localWorkload(env);
    return (this.own = {
      env,
      id: (env.localNode ?? '').replace(/[^ -~]/g, '?'),
      metadata: toHeader(workload, this.config.additionalLabels),
      baggage: toBaggage(workload),
    });
  }
}

/** Leaves the peer in `namespace`, and gives which of Istio's two headers it has taken out. */
function discover(
  methods: readonly Method[],
  headers: EditableHeaders,
  stream: Stream,
  namespace: string,
): number {
  let received = 0;
  let workload;
  for (const method of methods) {
    const value = headers.get(method === 'baggage' ? 'baggage' : METADATA);
    if (method === 'baggage') {
      if (value) workload ??= readBaggage(value);
      continue;
    }
    if (headers.get(ID) !== undefined) {
      received |= HAS_ID;
      headers.remove(ID);
    }
    if (value === undefined) continue;
    received |= HAS_METADATA;
    headers.remove(METADATA);
    // Base64 has no comma, so one divides the lines of a repeated header.
    const comma = value.indexOf(',');
    const read = namespace === DOWNSTREAM_PEER ? readCaller : readEndpoint;
    if (value) workload ??= read(comma < 0 ? value : value.slice(0, comma));
  }
  if (workload) stream.metadata.set(namespace, workload);
  return received;
}

/**
 * Whether a request's cluster may be told the pod's name, address and labels. Istio's proxy tells
 * third parties too, unless it is set not to. A cluster that has not come yet may be one of theirs.
 */
function staysInMesh({ route, env }: Stream): boolean {
  if (!route?.cluster) return true;
  const cluster = env.findCluster?.(route.cluster);
  if (!cluster || TO_ANY_HOST.includes(cluster.name)) return false;
  return !cluster.istio?.isExternal && !cluster.istio?.disablesExchange;
}

/** To remove a header takes a gRPC call off its fast path, so one that is absent is only added. */
function replace(headers: EditableHeaders, name: string, value: string): void {
  if (headers.get(name) === undefined) headers.add(name, value);
  else headers.set(name, value);
}
