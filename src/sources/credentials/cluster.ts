import type { Socket } from 'node:net';
import {
  type CallCredentials,
  ChannelCredentials,
  type ChannelOptions,
  credentials,
  type experimental,
} from '@grpc/grpc-js';
import type { TlsHandle } from '../../security/certificates/handle';
import { type ExpectedServer, handshake } from '../../security/handshake';
import { messageOf, XdsError } from '../../util/errors';

/** TLS as a cluster asks for it. */
export class ClusterCredentials extends ChannelCredentials {
  readonly #certificates: TlsHandle;

  constructor(
    certificates: TlsHandle,
    private readonly expected: ExpectedServer,
  ) {
    super();
    this.#certificates = certificates;
  }

  _isSecure(): boolean {
    return true;
  }

  _equals(other: ChannelCredentials): boolean {
    return this === other;
  }

  _createSecureConnector(
    _target: experimental.GrpcUri,
    _options: ChannelOptions,
    callCredentials?: CallCredentials,
  ): experimental.SecureConnector {
    return {
      waitForReady: () => this.#certificates.ready(),
      connect: async (socket: Socket) => {
        try {
          const material = this.#certificates.current();
          if (material instanceof XdsError) throw material;
          return { socket: await handshake(socket, material, this.expected), secure: true };
        } catch (cause) {
          socket.destroy();
          throw new Error(`TLS failed: ${messageOf(cause)}`, { cause });
        }
      },
      getCallCredentials: () => callCredentials ?? credentials.createEmpty(),
      destroy: () => undefined,
    };
  }
}
