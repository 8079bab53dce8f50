// A cluster whose connections begin with a PROXY header, ahead of any TLS.
import type * as wire from '../../wire/config';
import type { envoy } from '../../wire/generated/upstream-proxy-protocol';
import { typeNameOf } from '../../wire/scalars';
import type { ConnectionSettings } from '../model/connections';
import { fromEnum } from '../route/reading';
import type { Validation } from '../validation';

type Socket = wire.Cluster['transportSocket'];
type Version = ConnectionSettings['proxyProtocol'];

const WRAPPER =
  'envoy.extensions.transport_sockets.proxy_protocol.v3.ProxyProtocolUpstreamTransport';

/** Puts in place of each transport socket the one that it wraps, and gives the header's version. */
export function unwrapProxyProtocol(message: wire.Cluster, check: Validation): Version {
  const { transportSocket: own, transportSocketMatches: matches } = message;
  if (!isWrapper(own) && !matches.some(match => isWrapper(match.transportSocket))) return undefined;
  const versions = new Set<Version>();
  const unwrap = (holder: { transportSocket?: Socket }): void => {
    const any = holder.transportSocket?.typedConfig;
    if (!any || !isWrapper(holder.transportSocket)) return void versions.add(undefined);
    const codec = require('../../wire/generated/upstream-proxy-protocol') as {
      envoy: typeof envoy;
    };
    const { ProxyProtocolUpstreamTransport } =
      codec.envoy.extensions.transport_sockets.proxy_protocol.v3;
    check.within('transport_socket.typed_config', () => {
      const { config, transportSocket } = check.decode(ProxyProtocolUpstreamTransport, any.value);
      versions.add(fromEnum('config.version', config?.version ?? 0, [1, 2] as const, check));
      holder.transportSocket = transportSocket ?? check.reject('transport_socket', 'is required');
    });
  };
  check.each('transport_socket_matches', matches, unwrap);
  const isAllMatched = matches.some(({ match }) => Object.keys(match?.fields ?? {}).length === 0);
  if (own ?? !isAllMatched) unwrap(message);
  if (versions.size > 1) {
    check.refuse('transport_socket_matches', 'must give every endpoint the same PROXY protocol');
  }
  return [...versions][0];
}

function isWrapper(socket: Socket | undefined): boolean {
  return typeNameOf(socket?.typedConfig?.type_url ?? '') === WRAPPER;
}
