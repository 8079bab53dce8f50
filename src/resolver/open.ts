import type { ConnectionListener } from '../lb/transport';
import type { Endpoint } from '../resources/model/clusters';
import type { GrpcChannel, GrpcConnection } from './connection';
import { SubchannelConnection } from './subchannel';

export function openConnection(
  endpoint: Endpoint,
  channel: GrpcChannel,
  listener: ConnectionListener,
): GrpcConnection {
  if (endpoint.peer) {
    const { PeerConnection } = require('./tls/peer') as typeof import('./tls/peer');
    return new PeerConnection(endpoint.peer, channel, listener);
  }
  if (endpoint.additionalAddresses.length === 0) {
    return new SubchannelConnection(endpoint.address, channel, listener);
  }
  const { RacingConnection } = require('./racing') as typeof import('./racing');
  return new RacingConnection(endpoint, channel, listener);
}
