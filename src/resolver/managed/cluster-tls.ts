import type { experimental } from '@grpc/grpc-js';
import type { Socket } from 'node:net';
import type { Mesh } from '../../client/mesh';
import type { EndpointTls } from '../../resources/cluster/socket-match';
import type { TlsHandle, TlsMaterial } from '../../security/certificates/handle';
import { alpnForGrpc, handshake } from '../../security/handshake';
import { XdsError } from '../../util/errors';
import type { MeshTls } from './connector';
import { handshakeFailed, unavailable } from './failures';

/** A cluster's TLS for one endpoint. Its certificates last while a host or subchannel holds it. */
export class ClusterTls implements MeshTls {
  readonly key: string;
  /** Whether its certificates have been read, or are known to be missing. */
  private isSettled = false;
  private holders = 0;
  readonly #handle: TlsHandle;

  constructor(
    mesh: Mesh,
    readonly attempted: EndpointTls,
  ) {
    this.key = attempted.key;
    this.#handle = mesh.certificates.open(attempted.tls, 'client');
    void this.#handle.ready().then(() => (this.isSettled = true));
  }

  get obstacle(): XdsError | undefined {
    if (this.isSettled) return undefined;
    return new XdsError('CERTIFICATE_UNAVAILABLE', 'its TLS certificates have not arrived yet');
  }

  hold(): () => void {
    this.holders++;
    return () => {
      if (--this.holders === 0) this.#handle.close();
    };
  }

  async ready(): Promise<void> {
    await this.#handle.ready();
    this.material();
  }

  async secure(socket: Socket): Promise<experimental.SecureConnectResult> {
    const material = this.material();
    const alpn = alpnForGrpc(this.attempted.tls);
    try {
      return { socket: await handshake(socket, material, this.attempted, alpn), secure: true };
    } catch (error) {
      throw handshakeFailed(error, this.attempted);
    }
  }

  /** Read for each connection, which is how rotation takes effect. */
  private material(): TlsMaterial {
    const material = this.#handle.current();
    if (material instanceof XdsError) throw unavailable(material);
    return material;
  }
}
