// A TCP proxy: on a served port it gives a connection to the application, and on the way out to a cluster.
import { envoy } from '../../wire/generated/served';
import { validateBackoff } from '../backoff';
import type { TcpProxy } from '../model/listener';
import type { ConnectionManager, HttpFilter, Route, WeightedCluster } from '../model/routes';
import { ANY_REQUEST } from '../route/local-actions';
import { NONE, type Validation } from '../validation';
import { NO_OVERRIDES as filterOverrides } from './http-filters';

export const TCP_PROXY = 'envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy';
const IDLE_MS = 3_600_000;
const BY_SOURCE = [{ kind: 'source_ip', terminal: false }] as const;

export function validateTcpProxy(bytes: Uint8Array, check: Validation): TcpProxy {
  const message = decode(bytes, check);
  if (message.tunnelingConfig) check.refuse('tunneling_config');
  return { ...settingsOf(message, check), cluster: message.cluster || undefined };
}

/**
 * On the way out, a TCP proxy stands as a connection manager with one route. It then warms, and is
 * explained, as any other, and a request that meets it goes to its cluster unchanged.
 */
export function validateOutboundTcpProxy(
  bytes: Uint8Array,
  networkFilters: readonly HttpFilter[],
  check: Validation,
): ConnectionManager {
  const message = decode(bytes, check);
  const { hashPolicy, backoffOptions } = message;
  const connectAttempts = message.maxConnectAttempts?.value ?? 1;
  if (connectAttempts < 1) check.reject('max_connect_attempts', 'is 0, but must be at least 1');
  if (hashPolicy.length > 1) check.reject('hash_policy', 'has more than one policy');
  const backoff = backoffOptions
    ? check.within('backoff_options', () => validateBackoff(backoffOptions, check))
    : undefined;
  const tunnelTo = message.tunnelingConfig?.hostname;
  if (tunnelTo !== undefined && !/^[\w.:[\]-]+$/.test(tunnelTo)) {
    check.refuse('tunneling_config.hostname', 'must be a host and a port');
  }
  const route: Route = {
    name: '',
    match: ANY_REQUEST,
    action: {
      kind: 'forward',
      clusters: validateClusters(message, check),
      timeoutMs: 0,
      retry: undefined,
      hashPolicies: NONE,
      rewritesHost: false,
      http: { plain: true, ...(hashPolicy[0]?.sourceIp && { hashPolicies: BY_SOURCE }) },
    },
    filterOverrides,
  };
  const name = 'tcp_proxy';
  const virtualHosts = [{ name, domains: ['*'], routes: [route], filterOverrides }];
  return {
    routes: { name, virtualHosts, ignorePort: true, ignoreCase: true, filterOverrides },
    filters: NONE,
    timeoutMs: 0,
    tcp: { connectAttempts, tunnelTo, backoff, networkFilters, ...settingsOf(message, check) },
  };
}

type Message = envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy;

function decode(bytes: Uint8Array, check: Validation): Message {
  const message = check.decode(envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy, bytes);
  if (!message.cluster && !message.weightedClusters?.clusters.length) {
    check.reject('', 'needs `cluster` or `weighted_clusters`');
  }
  return message;
}

function validateClusters(message: Message, check: Validation): readonly WeightedCluster[] {
  const { cluster, weightedClusters: weighted } = message;
  if (!weighted) return [{ name: check.name('cluster', cluster), weight: 1, filterOverrides }];
  if (cluster) check.reject('weighted_clusters', 'cannot be set together with cluster');
  return check.each('weighted_clusters.clusters', weighted.clusters, ({ name, weight }) => {
    if (weight < 1) check.reject('weight', 'is 0, but must be at least 1');
    return { name: check.name('name', name), weight, filterOverrides };
  });
}

function settingsOf(message: Message, check: Validation): TcpProxy {
  const duration = 'max_downstream_connection_duration';
  const jitter = message.maxDownstreamConnectionDurationJitterPercentage?.value ?? 0;
  return {
    idleTimeoutMs: check.duration('idle_timeout', message.idleTimeout) ?? IDLE_MS,
    maxConnectionMs: check.duration(duration, message.maxDownstreamConnectionDuration),
    maxConnectionJitter: check.percent(`${duration}_jitter_percentage`, jitter),
  };
}
