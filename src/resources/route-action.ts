import { lazy } from '../util/lazy';
import { quote } from '../util/text';
import type * as wire from '../wire/config';
import { FOR_GRPC } from '../wire/runtime';
import { NO_OVERRIDES, validateOverrides } from './http-filters';
import type { HttpRetry } from './model/http';
import type { ForwardAction, RetryPolicy, RouteAction, WeightedCluster } from './model/routes';
import { NONE, type Validation } from './validation';

const ENVOY_TIMEOUT_MS = 15_000;
/** It is repeated for each cluster. */
const MAX_KEY_PREFIX = 1024;
export const MAX_TOTAL_WEIGHT = 2 ** 32 - 1;

/** The validators of what only HTTP requests use, which most gRPC users never load. */
export const httpRoutes = lazy(() => require('./http/routes') as typeof import('./http/routes'));
export const retries = lazy(() => require('./retry-policy') as typeof import('./retry-policy'));
const hashes = lazy(() => require('./hash-policy') as typeof import('./hash-policy'));

/** What a route takes from its virtual host and its route configuration. */
export interface RouteScope {
  readonly retry: RetryPolicy | undefined;
  readonly httpRetry: HttpRetry | undefined;
  /** Of a direct response. Unset is Envoy's default. */
  readonly maxBodyBytes: number | undefined;
  /** The names of the cluster specifier plugins, all of which are optional and unsupported. */
  readonly plugins: ReadonlySet<string>;
}

/** Undefined for a route that is passed over. */
export function validateAction(
  message: wire.Route,
  scope: RouteScope,
  check: Validation,
): RouteAction | undefined {
  const { route } = message;
  if (route) return check.within('route', () => validateForward(route, scope, check));
  // These fail only the calls that match them (gRFC A36).
  if (message.redirect) return { kind: 'unsupported', field: 'redirect' };
  if (message.directResponse) return { kind: 'unsupported', field: 'direct_response' };
  if (message.filterAction) return { kind: 'unsupported', field: 'filter_action' };
  if (message.nonForwardingAction) return { kind: 'unsupported', field: 'non_forwarding_action' };
  return { kind: 'unsupported', field: 'an empty action' };
}

function validateForward(
  message: wire.RouteAction,
  scope: RouteScope,
  check: Validation,
): ForwardAction | undefined {
  const clusters = validateClusters(message, scope, check);
  if (!clusters) return undefined;
  return {
    kind: 'forward',
    clusters,
    timeoutMs: validateTimeout(message, check),
    retry: message.retryPolicy
      ? retries().validateRetryPolicy(message.retryPolicy, check)
      : scope.retry,
    hashPolicies:
      message.hashPolicy.length > 0
        ? hashes().validateHashPolicies(message.hashPolicy, check)
        : NONE,
    rewritesHost: validateHostRewrite(message, check),
  };
}

/**
 * The authority selects a backend's virtual host, so only a trusted server may set it (gRFC A81).
 */
function validateHostRewrite({ autoHostRewrite }: wire.RouteAction, check: Validation): boolean {
  if (!autoHostRewrite?.value) return false;
  const { profile, features } = check.context;
  if (profile === 'envoy' || features.trusted) return true;
  check.skip(`auto_host_rewrite${FOR_GRPC}`);
  return false;
}

function validateClusters(
  message: wire.RouteAction,
  { plugins }: RouteScope,
  check: Validation,
): readonly WeightedCluster[] | undefined {
  const { cluster, clusterHeader, weightedClusters } = message;
  const { clusterSpecifierPlugin: plugin, inlineClusterSpecifierPlugin: inline } = message;
  if (weightedClusters) {
    return check.within('weighted_clusters', () => validateWeights(weightedClusters, check));
  }
  if (cluster) {
    return [{ name: check.name('cluster', cluster), weight: 1, filterOverrides: NO_OVERRIDES }];
  }
  if (plugin && !plugins.has(plugin)) {
    check.reject('cluster_specifier_plugin', `is ${quote(plugin)}, which is not declared`);
  }
  if (clusterHeader && !plugin && !inline) {
    check.skip(`cluster_header${FOR_GRPC}`);
    return NONE;
  }
  const field = plugin
    ? 'cluster_specifier_plugin'
    : inline
      ? 'inline_cluster_specifier_plugin'
      : '';
  if (check.context.profile === 'envoy' && !plugin && !inline?.isOptional) {
    check.reject(field || 'cluster', field ? 'is not supported' : 'is required');
  }
  // gRPC passes over such a route, as its cluster may be chosen in a way yet to come (gRFC A28).
  check.skip(field);
  return undefined;
}

function validateWeights(
  message: wire.WeightedCluster,
  check: Validation,
): readonly WeightedCluster[] {
  const prefix = message.runtimeKeyPrefix;
  if (prefix.length > MAX_KEY_PREFIX) {
    check.reject('runtime_key_prefix', `is over the limit of ${MAX_KEY_PREFIX} characters`);
  }
  const clusters = check.each('clusters', message.clusters, cluster => ({
    name: check.name('name', cluster.name),
    weight: cluster.weight?.value ?? 0,
    ...(prefix && { weightKey: `${prefix}.${cluster.name}` }),
    ...(cluster.deferred.length > 0 && { http: httpRoutes().validateWeighted(cluster, check) }),
    filterOverrides: validateOverrides(cluster.typedPerFilterConfig, check),
  }));
  const total = clusters.reduce((sum, { weight }) => sum + weight, 0);
  if (total === 0) check.reject('clusters', 'needs a cluster with a weight above zero');
  if (total > MAX_TOTAL_WEIGHT) {
    check.reject('clusters', `has weights that add up to more than ${MAX_TOTAL_WEIGHT}`);
  }
  // The runtime may give weight to a cluster that has none, so it must be warm too.
  if (prefix && check.context.profile === 'envoy') return clusters;
  return clusters.filter(({ weight }) => weight > 0);
}

function validateTimeout(message: wire.RouteAction, check: Validation): number | undefined {
  const { maxStreamDuration: limits, timeout } = message;
  // The header's cap takes precedence over the stream's (gRFC A31).
  const streamMs =
    check.duration('max_stream_duration.grpc_timeout_header_max', limits?.grpcTimeoutHeaderMax) ??
    check.duration('max_stream_duration.max_stream_duration', limits?.maxStreamDuration);
  if (check.context.profile === 'grpc') {
    if (timeout) check.skip(`timeout${FOR_GRPC}`);
    return streamMs;
  }
  const routeMs = check.duration('timeout', timeout) ?? ENVOY_TIMEOUT_MS;
  return routeMs === 0 ? streamMs : Math.min(routeMs, streamMs || Infinity);
}
