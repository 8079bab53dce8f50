import * as wire from '../wire/config';
import { typeNameOf } from '../wire/scalars';
import { validateConfigSource } from './config-source';
import { validatePolicy } from './lb-policy';
import type { Cluster, Discovery } from './model/clusters';
import { wrongType } from './type-url';
import type { Validation } from './validation';

const { DiscoveryType } = wire.cluster.Cluster;
const PLAINTEXT = 'envoy.extensions.transport_sockets.raw_buffer.v3.RawBuffer';
const CONNECT_TIMEOUT_MS = { grpc: 20_000, envoy: 5_000 };

export function validateCluster(message: wire.Cluster, check: Validation): Cluster {
  validateTransportSocket(message, check);
  return {
    name: message.name,
    discovery: validateDiscovery(message, check),
    policy: validatePolicy(message, check),
    connectTimeoutMs:
      check.duration('connect_timeout', message.connectTimeout) ||
      CONNECT_TIMEOUT_MS[check.context.profile],
  };
}

function validateDiscovery(message: wire.Cluster, check: Validation): Discovery {
  const { name, type, edsClusterConfig: eds } = message;
  if (type !== DiscoveryType.EDS) {
    check.reject('type', `is ${DiscoveryType[type] ?? type}, but only EDS is supported`);
  }
  validateConfigSource('eds_cluster_config.eds_config', eds?.edsConfig, check);
  return {
    kind: 'eds',
    name: check.name('eds_cluster_config.service_name', eds?.serviceName || name),
  };
}

/** A cluster that asks for anything but plaintext must never be served in plaintext. */
function validateTransportSocket({ transportSocket }: wire.Cluster, check: Validation): void {
  const typeUrl = transportSocket?.typedConfig?.type_url ?? '';
  if (!transportSocket || typeNameOf(typeUrl) === PLAINTEXT) return;
  check.reject('transport_socket', wrongType(typeUrl, 'but TLS to endpoints is not supported'));
}
