// A TCP proxy: on a served port it gives a connection to the application, and on the way out to a cluster.
import { envoy } from '../../wire/generated/served';
import type { TcpProxy } from '../model/listener';
import type { ConnectionManager, Route, WeightedCluster } from '../model/routes';
import { NONE, type Validation } from '../validation';

export const TCP_PROXY = 'envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy';
const IDLE_MS = 3_600_000;

export function validateTcpProxy(bytes: Uint8Array, check: Validation): TcpProxy {
  return settingsOf(decode(bytes, check), check);
}

/**
 * On the way out, a TCP proxy stands as a connection manager with one route. It then warms, and is
 * explained, as any other, and a request that meets it goes to its cluster unchanged.
 */
export function validateOutboundTcpProxy(bytes: Uint8Array, check: Validation): ConnectionManager {
  const message = decode(bytes, check);
  const weighted = message.weightedClusters?.clusters ?? [{ name: message.cluster, weight: 1 }];
  const clusters = weighted.map(({ name, weight }): WeightedCluster => ({
    name,
    weight,
    filterOverrides: {},
  }));
  const route: Route = {
    name: '',
    match: {
      path: { kind: 'prefix', value: '', ignoreCase: false },
      headers: NONE,
      query: NONE,
      grpcOnly: false,
      fraction: 1,
    },
    action: {
      kind: 'forward',
      clusters,
      timeoutMs: 0,
      retry: undefined,
      hashPolicies: NONE,
      rewritesHost: false,
      http: { plain: true },
    },
    filterOverrides: {},
  };
  const name = 'tcp_proxy';
  const virtualHosts = [{ name, domains: ['*'], routes: [route], filterOverrides: {} }];
  return {
    routes: { name, virtualHosts, ignorePort: true, ignoreCase: true, filterOverrides: {} },
    filters: NONE,
    timeoutMs: 0,
    tcp: settingsOf(message, check),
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

function settingsOf(message: Message, check: Validation): TcpProxy {
  const duration = 'max_downstream_connection_duration';
  const jitter = message.maxDownstreamConnectionDurationJitterPercentage?.value ?? 0;
  return {
    idleTimeoutMs: check.duration('idle_timeout', message.idleTimeout) ?? IDLE_MS,
    maxConnectionMs: check.duration(duration, message.maxDownstreamConnectionDuration),
    maxConnectionJitter: check.percent(`${duration}_jitter_percentage`, jitter),
  };
}
