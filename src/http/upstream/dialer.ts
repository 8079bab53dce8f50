import type { Mesh } from '../../client/mesh';
import { addressesOf } from '../../resources/endpoints';
import type { Cluster, Endpoint, Locality } from '../../resources/model/clusters';
import { type Dialer, plainDialer } from '../../security/dial/dialer';

export type { Dialer };

/** Called when an endpoint is first sent a request. */
export type DialerFactory = (endpoint: Endpoint, cluster: Cluster, locality: Locality) => Dialer;

/** Plaintext or TLS, as the endpoint or its cluster says. */
export function dialersOf(mesh: Mesh): DialerFactory {
  return (endpoint, cluster, locality) => {
    if (endpoint.peer) {
      const { peerDialer } =
        require('../../security/dial/peer') as typeof import('../../security/dial/peer');
      return peerDialer(endpoint.peer, mesh.env.clock);
    }
    const plain = plainDialer(addressesOf(endpoint), mesh.env.clock, cluster.connection);
    if (!cluster.security) return plain;
    const { secure } =
      require('../../security/dial/tls') as typeof import('../../security/dial/tls');
    return secure(plain, mesh, { endpoint, locality, security: cluster.security });
  };
}
