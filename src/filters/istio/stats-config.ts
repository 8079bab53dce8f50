// The configuration of Istio's stats filter, which istiod makes from the Telemetry API.
import type { Validation } from '../../resources/validation';
import { grpcStatusOf, type Stream } from '../../routing/stream';
import { quote } from '../../util/text';
import { stats } from '../../wire/generated/istio-telemetry';
import { DOWNSTREAM_PEER, UPSTREAM_PEER } from './peer-metadata';
import { textOf, type Workload } from './workload';

/** Without their prefix `istio_`. */
export const METRICS = [
  'requests_total',
  'request_duration_milliseconds',
  'request_bytes',
  'response_bytes',
  'request_messages_total',
  'response_messages_total',
  'tcp_connections_opened_total',
  'tcp_connections_closed_total',
  'tcp_sent_bytes_total',
  'tcp_received_bytes_total',
] as const;

export type Metric = (typeof METRICS)[number];
/** Gives undefined where Envoy's evaluation would fail. */
export type Expression = (stream: Stream) => string | number | undefined;

export interface Override {
  readonly isDropped: boolean;
  /** A label is removed, or takes its value from the expression with this index. */
  readonly labels: ReadonlyMap<string, number | 'removed'>;
}

export interface StatsConfig {
  readonly usesHost: boolean;
  readonly overrides: Partial<Record<Metric, Override>>;
  readonly expressions: readonly Expression[];
}

const ATTRIBUTES = new Map<string, Expression>(
  Object.entries({
    'request.host': ({ request }) => request.header(':authority'),
    'request.method': ({ request }) => request.header(':method'),
    'request.path': ({ request }) => request.header(':path'),
    'request.url_path': ({ request }) => request.path || undefined,
    'request.scheme': ({ request }) => request.header(':scheme'),
    'request.useragent': ({ request }) => request.header('user-agent'),
    'request.protocol': ({ request }) =>
      request.protocol ?? (request.isCall ? 'HTTP/2' : undefined),
    'response.code': ({ outcome }) => outcome?.httpStatus,
    'response.grpc_status': ({ outcome }) => outcome && grpcStatusOf(outcome),
    'destination.port': ({ request }) => request.peer?.localPort,
    'connection.requested_server_name': ({ request }) => request.peer?.serverName,
    'xds.cluster_name': ({ route, traffic }) => route?.cluster ?? traffic?.cluster,
    'xds.route_name': ({ route }) => route?.route.name,
  } satisfies Record<string, Expression>),
);

const PEER_FIELDS = {
  workload: 'name',
  name: 'instance',
  type: 'kind',
  namespace: 'namespace',
  cluster: 'cluster',
  service: 'service',
  revision: 'revision',
  app: 'app',
  version: 'version',
  region: 'region',
  availability_zone: 'zone',
} as const;

/** Nearly every chain has one of these, and sharing them lets chains share their series. */
const PLAIN = [false, true].map(usesHost => ({ usesHost, overrides: {}, expressions: [] }));

export function validateStats(bytes: Uint8Array, check: Validation): StatsConfig {
  const { disableHostHeaderFallback, metrics } = check.decode(stats.PluginConfig, bytes);
  const usesHost = !disableHostHeaderFallback;
  if (metrics.length === 0) return PLAIN[Number(usesHost)] as StatsConfig;
  const overrides: Partial<
    Record<Metric, { isDropped: boolean; labels: Map<string, number | 'removed'> }>
  > = {};
  const sources: string[] = [];
  const expressions: Expression[] = [];
  check.each('metrics', metrics, ({ name, drop, tagsToRemove, dimensions }) => {
    const changes = tagsToRemove.map((tag): [string, number | 'removed'] => [tag, 'removed']);
    for (const tag of Object.keys(dimensions).sort()) {
      const source = dimensions[tag] ?? '';
      const expression = compile(source);
      const field = `dimensions[${quote(tag)}]`;
      if (!expression)
        check.skip(`${field} (its expression is not supported, and gives "unknown")`);
      const label = tag.replace(/\W|^(?=\d)|^$/g, '_');
      if (label === 'le' || label.startsWith('__')) {
        check.skip(`${field} (Prometheus reserves that name)`);
        continue;
      }
      if (!sources.includes(source)) {
        sources.push(source);
        expressions.push(expression ?? (() => undefined));
      }
      changes.push([label, sources.indexOf(source)]);
    }
    // As in Envoy, an entry with no name changes the labels of every metric, and drops none.
    for (const metric of METRICS.filter(each => each === name || (!name && !drop))) {
      const override = (overrides[metric] ??= { isDropped: false, labels: new Map() });
      override.isDropped ||= drop;
      for (const [label, change] of changes) override.labels.set(label, change);
    }
  });
  return { usesHost, overrides, expressions };
}

/** Reads the part of CEL that is a literal or one attribute. Gives undefined for anything more. */
function compile(source: string): Expression | undefined {
  const text = source.trim().replace(/^string\((.*)\)$/s, '$1');
  const literal = /^(?:(['"])([^'"\\]*)\1|(\d+))$/.exec(text);
  if (literal) return () => literal[2] ?? literal[3];
  const [, path = text, , key] = /^([\w.]+)\[(['"])([^'"\\]*)\2\]$/.exec(text) ?? [];
  const header = key?.toLowerCase();
  if (header && path === 'request.headers') return ({ request }) => request.header(header);
  if (header && path === 'response.headers') return ({ response }) => response?.headers.get(header);
  const [, side, field = ''] = /^filter_state\.(up|down)stream_peer\.(\w+)$/.exec(path) ?? [];
  if (!side) return ATTRIBUTES.get(text);
  const namespace = side === 'up' ? UPSTREAM_PEER : DOWNSTREAM_PEER;
  const peerOf = ({ metadata }: Stream) => metadata.get(namespace) as Workload | undefined;
  if (key !== undefined) {
    return field === 'labels'
      ? stream => textOf(peerOf(stream)?.labels[key]) || undefined
      : undefined;
  }
  if (!Object.hasOwn(PEER_FIELDS, field)) return undefined;
  const property = PEER_FIELDS[field as keyof typeof PEER_FIELDS];
  return stream => peerOf(stream)?.[property] || undefined;
}
