// A Cluster, and what becomes of one that has a valid setting which we lack.
import * as wire from '../../wire/config';
import { MessageReader } from '../../wire/runtime';
import { asBuffer, typeNameOf } from '../../wire/scalars';
import { filterTypeUrl } from '../listener/http-filters';
import type { Cluster, ClusterSecurity, Health, PolicyConfig } from '../model/clusters';
import { wrongType } from '../type-url';
import { FieldError, NONE, type Validation } from '../validation';
import {
  asksForAuthorization,
  type HttpOptions,
  mayHideAuthorization,
  followsCaller,
  readHttpOptions,
  thresholdsOf,
  validateSettings,
} from './cluster-http';
import { validateDiscovery } from './discovery';
import { changesLabels, healthOf, noEndpoints, spillsByHealth } from './endpoints';
import { readIstioMetadata } from './istio-metadata';
import { validatePolicy } from './lb-policy';
import { validateOutlierDetection } from './outlier-detection';
import { unwrapProxyProtocol } from './proxy-protocol';
import { digestOf } from './socket-match';

const MAX_REQUESTS = 1024;
const PANIC_PERCENT = 50;
const HTTP_POOLS = [
  'envoy.extensions.upstreams.http.generic.v3.GenericConnectionPoolProto',
  'envoy.extensions.upstreams.http.http.v3.HttpConnectionPoolProto',
];
const METADATA_EXCHANGE = 'envoy.tcp.metadataexchange.config.MetadataExchange';
const AFFINITY_HEALTH: readonly Health[] = ['UNKNOWN', 'HEALTHY'];
/** An aggregate's members each use their own policy (gRFC A75). */
const CLUSTER_PROVIDED: PolicyConfig = {
  name: 'cluster_provided',
  byLocality: false,
  settings: undefined,
};

/** The fields that ask for TLS. Envoy's API reserves number 11, so the schema cannot name it. */
const TLS_FIELDS = /^(transport_socket|#11 )/;
const DISCOVERY_FIELDS = /^(eds_cluster_config|load_assignment|dns_resol)/;
/** The fields that gRPC reads, and NACKs a value of that it lacks (gRFC A27, A29, A37, A42, A52). */
const GRPC_FIELDS =
  /^(type |cluster_type|eds_cluster_config|load_assignment|lb_policy|load_balancing_policy|ring_hash_lb_config|lrs_server|transport_socket|#11 )/;

/** Gathers the settings that we lack, so that the rest of the cluster is validated all the same. */
class Refusals {
  /** Each begins with a field's path. */
  readonly problems: string[] = [];

  constructor(private readonly check: Validation) {}

  decode(bytes: Uint8Array): wire.Cluster {
    const { check } = this;
    const reader = new MessageReader(asBuffer(bytes));
    const message = check.decode(wire.cluster.Cluster, reader, { unused: /^/ });
    for (const { path, problem } of reader.unread ?? NONE) {
      const why =
        path === '#11' ? 'is `tls_context` of the v2 API; v3 needs `transport_socket`' : problem;
      if (why) this.problems.push(`${path} ${why}`);
      else check.skip(path);
    }
    return message;
  }

  /** Gives undefined if `read` meets a setting that we lack. */
  read<T>(read: () => T): T | undefined {
    const { value, problem } = this.check.containUnsupported(read);
    if (problem) this.problems.push(problem);
    return value;
  }

  find(fields: RegExp): string | undefined {
    return this.problems.find(problem => fields.test(problem));
  }
}

/**
 * A cluster with a setting that we lack is accepted, and takes no request. It is NACKed instead if
 * a gRFC says so, or if the version in use is serving, so that one push cannot take out a fleet.
 * But it is never kept once other TLS, or authorization, is asked for: it may be the less secure.
 */
export function decodeCluster(bytes: Uint8Array, check: Validation): Cluster {
  const refusals = new Refusals(check);
  const message = refusals.decode(bytes);
  const http = refusals.read(() => ({ options: readHttpOptions(message, check) }));
  const cluster = validateCluster(message, http?.options, refusals, check);
  if (cluster.unsupported === undefined && !cluster.http?.problem) return cluster;
  const previous = check.previous as Cluster | undefined;

  if (!previous || previous.unsupported) {
    const problem = check.rules.nacksUnsupported && refusals.find(GRPC_FIELDS);
    if (problem) throw new FieldError(problem);
    return cluster;
  }
  // Under gRPC's rules, a setting that only HTTP requests use must not hold back gRPC calls' updates.
  const guardsHttp = check.rules.validatesProxySettings && !previous.http?.problem;
  const problem = cluster.unsupported ?? (guardsHttp ? cluster.http?.problem : undefined);
  if (!problem) return cluster;
  if (http ? asksForAuthorization(http.options) : mayHideAuthorization(message)) return cluster;
  // HTTP options that could not be read may ask for a check of the server's name.
  const isTlsKnown = !refusals.find(TLS_FIELDS) && (http ?? !cluster.security);
  if (isTlsKnown && hasSameTls(message, cluster, previous, check)) throw new FieldError(problem);
  return cluster;
}

function hasSameTls(
  { loadAssignment }: wire.Cluster,
  { security }: Cluster,
  previous: Cluster,
  check: Validation,
): boolean {
  if (digestOf(security ?? NONE) !== digestOf(previous.security ?? NONE)) return false;
  if (!loadAssignment || !security?.matches.length) return true;
  const { name, discovery } = previous;
  const listed = 'endpoints' in discovery ? discovery.endpoints : noEndpoints(name);
  return !changesLabels(loadAssignment, listed, check);
}

/** A part that was refused gets a stand-in, which no request reaches. */
function validateCluster(
  message: wire.Cluster,
  options: HttpOptions | undefined,
  refusals: Refusals,
  check: Validation,
): Cluster {
  const { name, commonLbConfig: common } = message;
  const { rules } = check;
  // A refused field is left out of its message, which would then look invalid for the want of it.
  const readUnless = <T>(fields: RegExp, read: () => T): T | undefined =>
    refusals.find(fields) ? undefined : refusals.read(read);
  const discovery = readUnless(DISCOVERY_FIELDS, () => validateDiscovery(message, check));
  const isAggregate = discovery?.kind === 'aggregate';
  const proxyProtocol = readUnless(TLS_FIELDS, () => unwrapProxyProtocol(message, check));
  const security = readUnless(TLS_FIELDS, () => validateTls(message, options, isAggregate, check));
  const policy =
    discovery?.kind === 'original_dst'
      ? check.context.policies.fromFields('round_robin', message, check)
      : isAggregate
        ? undefined
        : refusals.read(() => validatePolicy(message, check));
  const ejection = policy?.outlierDetection ?? validateEjection(message, check);
  const settings = readUnless(/^upstream_bind_config/, () =>
    validateSettings(message, options, ejection, check),
  );
  const healthChecks = refusals.read(() => validateChecks(message, isAggregate, check));
  const loadReporting = refusals.read(() => validateLoadReporting(message, check));
  refusals.read(() => validateNetworkFilters(message, check));
  notePoolSettings(message, check);
  const connectMs = check.duration('connect_timeout', message.connectTimeout);
  const limits = thresholdsOf(message.circuitBreakers?.thresholds);
  const unsupported = refusals.find(TLS_FIELDS) ?? refusals.problems[0] ?? check.unsupported;
  // gRPC has only the rules on rates (gRFC A50).
  const ejectsOnRates = ejection?.successRate.enforcing || ejection?.failurePercentage.enforcing;
  const grpcEjection = ejectsOnRates ? ejection : undefined;
  const istio = readIstioMetadata(message);
  return {
    name,
    discovery: discovery ?? { kind: 'static', endpoints: noEndpoints(name) },
    policy: policy ?? CLUSTER_PROVIDED,
    connectTimeoutMs: connectMs || rules.connectTimeoutMs,
    ...(connectMs && { setsConnectTimeout: true }),
    ...(followsCaller(message, options, rules) && { followsCaller: true }),
    maxRequests: limits?.maxRequests?.value ?? MAX_REQUESTS,
    maxPendingRequests: limits?.maxPendingRequests?.value ?? rules.maxPendingRequests,
    panicThreshold: validatePanicThreshold(common?.healthyPanicThreshold, check),
    outlierDetection: rules.ejectsOnConsecutiveFailures
      ? settings?.http?.outlierDetection
      : grpcEjection,
    loadReporting,
    affinityHealth: common?.overrideHostStatus?.statuses.map(healthOf) ?? AFFINITY_HEALTH,
    ...(security && { security }),
    ...settings,
    ...(proxyProtocol && { connection: { ...settings?.connection, proxyProtocol } }),
    ...(healthChecks && { healthChecks }),
    ...(istio && { istio }),
    ...(common?.closeConnectionsOnHostSetChange && { reconnectsOnHostChange: true }),
    ...(message.closeConnectionsOnHostHealthFailure && { closesOnHealthFailure: true }),
    ...(unsupported !== undefined && { unsupported }),
  };
}

function validateTls(
  message: wire.Cluster,
  options: HttpOptions | undefined,
  isAggregate: boolean,
  check: Validation,
): ClusterSecurity | undefined {
  if (!message.transportSocket && message.transportSocketMatches.length === 0) return undefined;
  const { validateSecurity } = require('../tls/tls') as typeof import('../tls/tls');
  const security = validateSecurity(message, check, options);
  // Members use their own settings (gRFC A75), so this one could leave them in plaintext.
  if (security && isAggregate) {
    const field = security.tls ? 'transport_socket' : 'transport_socket_matches';
    check.refuse(field, 'asks for TLS, which an aggregate must leave to its members');
  }
  return security;
}

function validateChecks(
  message: wire.Cluster,
  isAggregate: boolean,
  check: Validation,
): Cluster['healthChecks'] {
  if (message.deferred.length === 0) return undefined;
  if (isAggregate) return void check.skip('health_checks');
  const health = require('./health-checks') as typeof import('./health-checks');
  return health.validateClusterChecks(message, check);
}

/** Istio's exchange acts only on a connection that has agreed to it by ALPN, which ours never do. */
function validateNetworkFilters({ filters }: wire.Cluster, check: Validation): void {
  check.each('filters', filters, ({ typedConfig: any }) => {
    const typeUrl = any ? filterTypeUrl(any, check) : '';
    if (typeNameOf(typeUrl) === METADATA_EXCHANGE) return;
    check.refuse('typed_config', wrongType(typeUrl, 'which is not supported'));
  });
}

/** These decide what a connection carries, whose requests share it, and when it is given up. */
function notePoolSettings(message: wire.Cluster, check: Validation): void {
  const pool = message.upstreamConfig?.typedConfig?.type_url;
  if (pool !== undefined && !HTTP_POOLS.includes(typeNameOf(pool))) {
    check.lacks('upstream_config', wrongType(pool, 'which is not supported'));
  }
  if (message.connectionPoolPerDownstreamConnection) {
    check.lacks('connection_pool_per_downstream_connection');
  }
  const field = 'per_connection_buffer_high_watermark_timeout';
  if (check.duration(field, message.perConnectionBufferHighWatermarkTimeout)) check.lacks(field);
}

function validateEjection(
  { outlierDetection: message }: wire.Cluster,
  check: Validation,
): Cluster['outlierDetection'] {
  if (!message) return undefined;
  return check.within('outlier_detection', () => validateOutlierDetection(message, check));
}

function validatePanicThreshold(
  percent: { readonly value: number } | null | undefined,
  check: Validation,
): number | undefined {
  const field = 'common_lb_config.healthy_panic_threshold';
  if (!spillsByHealth(field, percent, check)) return undefined;
  return check.percent(field, percent?.value ?? PANIC_PERCENT);
}

function validateLoadReporting(message: wire.Cluster, check: Validation): Cluster['loadReporting'] {
  if (!message.lrsServer) return undefined;
  if (!message.lrsServer.self) check.refuse('lrs_server', 'must be `self`');
  const { server } = check.context;
  if (server === undefined) return void check.skip('lrs_server');
  return {
    server,
    serviceName: message.edsClusterConfig?.serviceName ?? '',
    metrics: message.lrsReportEndpointMetrics,
  };
}
