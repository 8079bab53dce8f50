import type { Mesh } from '../../client/mesh';
import { addressesOf } from '../../resources/cluster/endpoints';
import type { Cluster, Endpoint, Locality } from '../../resources/model/clusters';
import { type Dialer, plainDialer } from '../../security/dial/dialer';
import { peerDialer } from '../../security/dial/peer';
import { secure } from '../../security/dial/tls';

export type { Dialer };

/** Called when an endpoint is first sent a request. */
export type DialerFactory = (endpoint: Endpoint, cluster: Cluster, locality: Locality) => Dialer;

/** Plaintext or TLS, as the endpoint or its cluster says. */
export function dialersOf(mesh: Mesh): DialerFactory {
  return (endpoint, cluster, locality) => {
    if (endpoint.peer) {
      return peerDialer(endpoint.peer, mesh.env.clock);
    }
    const plain = plainDialer(addressesOf(endpoint), mesh.env.clock, cluster.connection);
    if (!cluster.security) return plain;
    return secure(plain, mesh, { endpoint, locality, security: cluster.security });
  };
}
