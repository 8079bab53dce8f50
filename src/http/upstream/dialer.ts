// How a socket to an endpoint is made. All above this speak HTTP on whatever it gives them.
import type { Socket } from 'node:net';
import type { Mesh } from '../../client/mesh';
import { addressesOf } from '../../resources/endpoints';
import type { Cluster, Endpoint, Locality } from '../../resources/model/clusters';
import type { XdsError } from '../../util/errors';
import { connectToAny } from './tcp';

export interface Dial {
  /** The ALPN names of the HTTP versions that may be spoken, most preferred first. */
  readonly versions: readonly string[];
  /** Aborted if it takes too long, or is no longer wanted. The dial must then reject. */
  readonly signal: AbortSignal;
}

export interface Dialer {
  readonly scheme: 'http' | 'https';
  /** Connections are replaced when this changes, as when certificates rotate. */
  readonly credentials?: object | undefined;
  /**
   * Rejects with an XdsError if the fault is one of identity. The socket must have a listener for
   * `error`. It does not keep the process alive.
   */
  dial(dial: Dial): Promise<Socket>;
  /** Why the server turned us away, if that is what a new socket's `error` means. */
  refusal?(error: Error): XdsError | undefined;
  close(): void;
}

/** Called when an endpoint is first sent a request. */
export type DialerFactory = (endpoint: Endpoint, cluster: Cluster, locality: Locality) => Dialer;

/** Plaintext or TLS, as the cluster says. */
export function dialersOf(mesh: Mesh): DialerFactory {
  return (endpoint, cluster, locality) => {
    const addresses = addressesOf(endpoint);
    const plain: Dialer = {
      scheme: 'http',
      dial: ({ signal }) => connectToAny(addresses, signal, mesh.env.clock),
      close: () => undefined,
    };
    if (!cluster.security) return plain;
    const { secure } = require('./tls') as typeof import('./tls');
    return secure(plain, mesh, { endpoint, locality, cluster, security: cluster.security });
  };
}
