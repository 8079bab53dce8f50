import { experimental } from '@grpc/grpc-js';
import type { Mesh } from '../client/mesh';
import type { ConnectionListener } from '../lb/transport';
import { tlsFor } from '../resources/cluster/socket-match';
import type { Cluster, Endpoint, Locality } from '../resources/model/clusters';
import type { GrpcChannel, GrpcConnection } from './connection';
import { RacingConnection } from './racing';
import { createSubchannel, SubchannelConnection } from './subchannel';

export interface Destination {
  readonly endpoint: Endpoint;
  readonly cluster: Cluster;
  readonly locality: Locality;
}

/** A connection with the TLS and the settings that the endpoint or its cluster asks for. */
export function openEndpoint(
  { endpoint, cluster, locality }: Destination,
  mesh: Mesh,
  channel: GrpcChannel,
  listener: ConnectionListener,
): GrpcConnection {
  const { security, connection } = cluster;
  const tls = security && tlsFor(security, endpoint, locality);
  if (!tls && !connection && !endpoint.peer && !endpoint.http2Keepalive) {
    return openConnection(endpoint, channel, listener);
  }
  const { openManaged } = require('./managed') as typeof import('./managed');
  return openManaged({ endpoint, settings: connection, tls }, mesh, channel, listener);
}

/** A connection as grpc-js makes it. */
export function openConnection(
  endpoint: Endpoint,
  channel: GrpcChannel,
  listener: ConnectionListener,
): GrpcConnection {
  if (endpoint.additionalAddresses.length === 0) {
    return new SubchannelConnection(endpoint.address, channel, listener);
  }
  const helper = experimental.createChildChannelControlHelper(channel.helper, {
    createSubchannel: (address, options) => createSubchannel(channel.helper, address, options),
  });
  return new RacingConnection(endpoint, { ...channel, helper }, listener);
}
