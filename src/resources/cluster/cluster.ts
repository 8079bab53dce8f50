import * as wire from '../../wire/config';
import { typeNameOf } from '../../wire/scalars';
import type {
  Cluster,
  ClusterSecurity,
  Health,
  LoadReporting,
  PolicyConfig,
} from '../model/clusters';
import { wrongType } from '../type-url';
import type { Validation } from '../validation';
import { validateDiscovery } from './discovery';
import { envoyOnly, healthOf } from './endpoints';
import { validatePolicy } from './lb-policy';
import { validateOutlierDetection } from './outlier-detection';

const MAX_REQUESTS = 1024;
const PANIC_PERCENT = 50;
const HTTP_POOLS = [
  'envoy.extensions.upstreams.http.generic.v3.GenericConnectionPoolProto',
  'envoy.extensions.upstreams.http.http.v3.HttpConnectionPoolProto',
];
const AFFINITY_HEALTH: readonly Health[] = ['UNKNOWN', 'HEALTHY'];
/** An aggregate's members each use their own policy (gRFC A75). */
const CLUSTER_PROVIDED: PolicyConfig = {
  name: 'cluster_provided',
  byLocality: false,
  settings: undefined,
};

export function decodeCluster(bytes: Uint8Array, check: Validation): Cluster {
  return validateCluster(check.decode(wire.cluster.Cluster, bytes), check);
}

export function validateCluster(message: wire.Cluster, check: Validation): Cluster {
  // Envoy's API reserves this number, so the schema cannot name it.
  if (check.skipped.includes('#11')) {
    check.reject('#11', 'is `tls_context` of the v2 API; v3 needs `transport_socket`');
  }
  const security = validateSecurity(message, check);
  const discovery = validateDiscovery(message, check);
  // Members use their own settings (gRFC A75), so this one could leave them in plaintext.
  if (security && discovery.kind === 'aggregate') {
    const field = security.tls ? 'transport_socket' : 'transport_socket_matches';
    check.reject(field, 'asks for TLS, which an aggregate must leave to its members');
  }
  const limits = message.circuitBreakers?.thresholds.find(
    ({ priority }) => priority === wire.core.RoutingPriority.DEFAULT,
  );
  const policy = discovery.kind === 'aggregate' ? CLUSTER_PROVIDED : validatePolicy(message, check);
  const ejection = policy.outlierDetection ?? validateEjection(message, check);
  const settings =
    (ejection ?? hasSettings(message))
      ? (require('./cluster-http') as typeof import('./cluster-http')).validateClusterSettings(
          message,
          { limits, ejection },
          check,
        )
      : undefined;
  const healthChecks = validateChecks(message, discovery, check);
  notePoolSettings(message, check);
  const connectMs = check.duration('connect_timeout', message.connectTimeout);
  const { unsupported } = check;
  const { rules } = check;
  return {
    name: message.name,
    discovery,
    policy,
    connectTimeoutMs: connectMs || rules.connectTimeoutMs,
    ...(connectMs && { setsConnectTimeout: true }),
    maxRequests: limits?.maxRequests?.value ?? MAX_REQUESTS,
    maxPendingRequests: limits?.maxPendingRequests?.value ?? rules.maxPendingRequests,
    panicThreshold: validatePanicThreshold(message, check),
    outlierDetection: rules.ejectsOnConsecutiveFailures
      ? settings?.http?.outlierDetection
      : ifEnforced(ejection),
    loadReporting: validateLoadReporting(message, check),
    affinityHealth:
      message.commonLbConfig?.overrideHostStatus?.statuses.map(healthOf) ?? AFFINITY_HEALTH,
    ...(security && { security }),
    ...settings,
    ...(healthChecks && { healthChecks }),
    ...(message.commonLbConfig?.closeConnectionsOnHostSetChange && {
      reconnectsOnHostChange: true,
    }),
    ...(unsupported !== undefined && { unsupported }),
  };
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

/** gRPC has only the rules on rates (gRFC A50). */
function ifEnforced(ejection: Cluster['outlierDetection']): Cluster['outlierDetection'] {
  return ejection?.successRate.enforcing || ejection?.failurePercentage.enforcing
    ? ejection
    : undefined;
}

function validateChecks(
  message: wire.Cluster,
  { kind }: Cluster['discovery'],
  check: Validation,
): Cluster['healthChecks'] {
  if (message.deferred.length === 0) return undefined;
  if (kind === 'aggregate') return void check.skip('health_checks');
  const health = require('./health') as typeof import('./health');
  return health.validateClusterChecks(message, check);
}

function hasSettings(message: wire.Cluster): boolean {
  return Boolean(
    message.circuitBreakers ??
    message.httpProtocolOptions ??
    message.http2ProtocolOptions ??
    message.upstreamHttpProtocolOptions ??
    message.upstreamConnectionOptions ??
    message.upstreamBindConfig ??
    message.commonHttpProtocolOptions ??
    message.maxRequestsPerConnection ??
    (message.protocolSelection || Object.keys(message.typedExtensionProtocolOptions).length),
  );
}

function validatePanicThreshold(
  { commonLbConfig }: wire.Cluster,
  check: Validation,
): number | undefined {
  const field = 'common_lb_config.healthy_panic_threshold';
  const percent = envoyOnly(field, commonLbConfig?.healthyPanicThreshold, PANIC_PERCENT, check);
  return percent === undefined ? undefined : check.percent(field, percent);
}

function validateLoadReporting(
  message: wire.Cluster,
  check: Validation,
): LoadReporting | undefined {
  if (!message.lrsServer) return undefined;
  if (!message.lrsServer.self) check.reject('lrs_server', 'must be `self`');
  const { server } = check.context;
  if (server === undefined) return void check.skip('lrs_server');
  return {
    server,
    serviceName: message.edsClusterConfig?.serviceName ?? '',
    metrics: message.lrsReportEndpointMetrics,
  };
}

function validateSecurity(message: wire.Cluster, check: Validation): ClusterSecurity | undefined {
  if (!message.transportSocket && message.transportSocketMatches.length === 0) return undefined;
  const sockets = require('../tls/transport-socket') as typeof import('../tls/transport-socket');
  return sockets.validateSecurity(message, check);
}
