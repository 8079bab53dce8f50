import { quote } from '../../util/text';
import type * as wire from '../../wire/config';
import { FOR_GRPC } from '../../wire/runtime';
import { NO_OVERRIDES, validateOverrides } from '../listener/http-filters';
import type { GrpcTimeoutRule, HttpRetry } from '../model/http';
import type { ForwardAction, RetryPolicy, RouteAction, WeightedCluster } from '../model/routes';
import { NONE, type Validation } from '../validation';
import { validateHashPolicies } from './hash-policy';
import { validateWeighted } from './levels';
import { unsupportedAction, validateLocalAction } from './local-actions';
import { tolerantly } from './reading';
import { validateRetryPolicy } from './retry';

const STREAM = 'max_stream_duration';
/** It is repeated for each cluster. */
const MAX_KEY_PREFIX = 1024;
export const MAX_TOTAL_WEIGHT = 2 ** 32 - 1;

/** What a route takes from its virtual host and its route configuration. */
export interface RouteScope {
  readonly retry: RetryPolicy | undefined;
  readonly httpRetry: HttpRetry | undefined;
  /** Why the virtual host's retry or hedge policy cannot be honoured. */
  readonly lacking?: { readonly retry: string | undefined; readonly hedges: boolean | undefined };
  /** The limit on a direct response's body. If it is unset, Envoy's default applies. */
  readonly maxBodyBytes: number | undefined;
  /** Whether each cluster specifier plugin, by its name, is optional. */
  readonly plugins: ReadonlyMap<string, boolean>;
}

/** Gives undefined for a route that is passed over. */
export function validateAction(
  message: wire.Route,
  scope: RouteScope,
  check: Validation,
): RouteAction | undefined {
  const { route } = message;
  if (route) return check.within('route', () => validateForward(route, scope, check));
  if (message.nonForwardingAction) return { kind: 'nonForwarding' };
  // Any other action fails only the requests that match it (gRFC A36).
  const { value, problem = 'action is missing' } = tolerantly(check, () =>
    message.filterAction
      ? check.refuse('filter_action')
      : validateLocalAction(message, scope.maxBodyBytes, check),
  );
  return value ?? unsupportedAction(problem);
}

function validateForward(
  message: wire.RouteAction,
  scope: RouteScope,
  check: Validation,
): RouteAction | undefined {
  const clusters = validateClusters(message, scope, check);
  if (!clusters) return undefined;
  if (typeof clusters === 'string') return unsupportedAction(clusters);
  return {
    kind: 'forward',
    clusters,
    retry: message.retryPolicy ? validateRetryPolicy(message.retryPolicy, check) : scope.retry,
    hashPolicies:
      message.hashPolicy.length > 0 ? validateHashPolicies(message.hashPolicy, check) : NONE,
    rewritesHost: validateHostRewrite(message, check),
    ...validateTimeouts(message, check),
  };
}

/**
 * The authority selects a backend's virtual host, so only a trusted server may set it (gRFC A81).
 */
export function trustsRewrites({ context }: Validation): boolean {
  return context.rules.trustsEveryServer || context.features.trusted;
}

function validateHostRewrite({ autoHostRewrite }: wire.RouteAction, check: Validation): boolean {
  if (!autoHostRewrite?.value) return false;
  if (trustsRewrites(check)) return true;
  check.skip(`auto_host_rewrite${FOR_GRPC}`);
  return false;
}

/** A string says why no cluster can be chosen. Undefined passes over the route. */
function validateClusters(
  message: wire.RouteAction,
  { plugins }: RouteScope,
  check: Validation,
): readonly WeightedCluster[] | string | undefined {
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
  const isOptional = plugin ? plugins.get(plugin) : inline?.isOptional;
  if (check.rules.validatesProxySettings && !isOptional) {
    if (field) check.refuse(field);
    check.reject('cluster', 'is required');
  }
  // gRFC A28 passes over them all, but a later route would send calls where they were not meant.
  check.skip(field);
  if (isOptional) return undefined;
  return field ? `${field} is not supported` : 'route has no cluster';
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
    ...(cluster.deferred.length > 0 && { http: validateWeighted(cluster, check) }),
    filterOverrides: validateOverrides(cluster.typedPerFilterConfig, check),
  }));
  const total = clusters.reduce((sum, { weight }) => sum + weight, 0);
  if (total === 0) check.reject('clusters', 'needs a cluster with a weight above zero');
  if (total > MAX_TOTAL_WEIGHT) {
    check.reject('clusters', `has weights that add up to more than ${MAX_TOTAL_WEIGHT}`);
  }
  // The runtime may give weight to a cluster that has none, so it must be warm too.
  if (prefix && check.rules.usesRuntimeWeights) return clusters;
  return clusters.filter(({ weight }) => weight > 0);
}

function validateTimeouts(
  message: wire.RouteAction,
  check: Validation,
): Pick<ForwardAction, 'timeoutMs' | 'responseTimeoutMs' | 'grpcTimeout'> {
  const { maxStreamDuration: limits, timeout } = message;
  const grpcTimeout = validateGrpcTimeout(message, check);
  const streamMs = check.duration(`${STREAM}.max_stream_duration`, limits?.maxStreamDuration);
  const { routeTimeoutMs } = check.rules;
  const isGrpc = routeTimeoutMs === undefined;
  if (isGrpc && limits?.grpcTimeoutHeaderMax && grpcTimeout) {
    // The header's cap takes precedence over the stream's, with or without a deadline (gRFC A31).
    return { timeoutMs: grpcTimeout.maxMs, ...(grpcTimeout.offsetMs > 0 && { grpcTimeout }) };
  }
  // In Envoy, each of these takes the place of `timeout`.
  if (limits ?? grpcTimeout) return { timeoutMs: streamMs, ...(grpcTimeout && { grpcTimeout }) };
  if (isGrpc) {
    if (timeout) check.skip(`timeout${FOR_GRPC}`);
    return { timeoutMs: undefined };
  }
  const responseTimeoutMs = check.duration('timeout', timeout) ?? routeTimeoutMs;
  return { timeoutMs: undefined, responseTimeoutMs };
}

/** As in Envoy, `max_stream_duration` overrides the older fields, and an offset needs a maximum. */
export function validateGrpcTimeout(
  { maxStreamDuration: limits, maxGrpcTimeout, grpcTimeoutOffset }: wire.RouteAction,
  check: Validation,
): GrpcTimeoutRule | undefined {
  const maxMs = limits
    ? check.duration(`${STREAM}.grpc_timeout_header_max`, limits.grpcTimeoutHeaderMax)
    : check.duration('max_grpc_timeout', maxGrpcTimeout);
  if (maxMs === undefined) return undefined;
  const offsetMs = limits
    ? check.duration(`${STREAM}.grpc_timeout_header_offset`, limits.grpcTimeoutHeaderOffset)
    : check.duration('grpc_timeout_offset', grpcTimeoutOffset);
  return { replaces: limits ? STREAM : 'timeout', maxMs, offsetMs: offsetMs ?? 0 };
}
