import type { Socket } from 'node:net';
import type { CallCredentials, experimental } from '@grpc/grpc-js';
import type { Mesh } from '../../client/mesh';
import type { EndpointTls } from '../../resources/socket-match';
import type { TlsHandle, TlsMaterial } from '../../security/certificates/handle';
import { abandon, handshake } from '../../security/handshake';
import { XdsError } from '../../util/errors';
import type { ConnectorSource } from '../credentials';
import { handshakeFailed, unavailable } from './failures';

const interned = new WeakMap<Mesh, Map<string, SharedTls>>();

/**
 * One object for each distinct TLS setting of a client, so that the subchannel pool shares a
 * connection exactly when the settings are equal. It lasts while a host or a subchannel holds it.
 */
export class SharedTls implements ConnectorSource {
  /** Whether its certificates have been read, or are known to be missing. */
  settled = false;
  #holders = 0;
  readonly #handle: TlsHandle;
  readonly #peers: Map<string, SharedTls>;

  private constructor(
    readonly wanted: EndpointTls,
    handle: TlsHandle,
    peers: Map<string, SharedTls>,
  ) {
    this.#handle = handle;
    this.#peers = peers;
    void handle.ready().then(() => (this.settled = true));
  }

  /** Must be released. */
  static hold(mesh: Mesh, wanted: EndpointTls): SharedTls {
    const peers = interned.get(mesh) ?? new Map<string, SharedTls>();
    interned.set(mesh, peers);
    const shared =
      peers.get(wanted.key) ??
      new SharedTls(wanted, mesh.certificates.open(wanted.tls, 'client'), peers);
    peers.set(wanted.key, shared);
    shared.#holders++;
    return shared;
  }

  release(): void {
    if (--this.#holders > 0) return;
    this.#peers.delete(this.wanted.key);
    this.#handle.close();
  }

  /** grpc-js traces a subchannel's options as JSON. */
  toJSON(): string {
    return this.wanted.key;
  }

  createConnector(callCredentials: CallCredentials): experimental.SecureConnector {
    let held = true;
    /** grpc-js would leave it open for as long as the server says nothing. */
    let shaking: Socket | undefined;
    this.#holders++;
    return {
      waitForReady: async () => {
        await this.#handle.ready();
        // With nothing to shake hands with, the endpoint is not even dialled.
        this.material();
      },
      connect: async socket => {
        if (!held) throw new Error('the connection is no longer wanted');
        const material = this.material();
        shaking = socket;
        try {
          return { socket: await handshake(socket, material, this.wanted), secure: true };
        } catch (error) {
          throw handshakeFailed(error, this.wanted);
        } finally {
          shaking = undefined;
        }
      },
      getCallCredentials: () => callCredentials,
      destroy: () => {
        if (held) this.release();
        held = false;
        if (shaking) abandon(shaking);
      },
    };
  }

  /** Read for each connection, which is how rotation takes effect. */
  private material(): TlsMaterial {
    const material = this.#handle.current();
    if (material instanceof XdsError) throw unavailable(material);
    return material;
  }
}
