import {
  type CallCredentials,
  ChannelCredentials,
  type ChannelOptions,
  credentials,
  type experimental,
} from '@grpc/grpc-js';
import type { Socket } from 'node:net';
import { type EndpointTls, forRequests, requestName } from '../../resources/cluster/socket-match';
import type { TlsHandle } from '../../security/certificates';
import { alpnForGrpc, handshake } from '../../security/handshake';
import { messageOf, XdsError } from '../../util/errors';

/** The TLS of a filter's service. We obey that service, so its name is always checked. */
export class ClusterCredentials extends ChannelCredentials {
  readonly #certificates: TlsHandle;

  constructor(
    certificates: TlsHandle,
    private readonly wanted: EndpointTls,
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
    options: ChannelOptions,
    callCredentials?: CallCredentials,
  ): experimental.SecureConnector {
    const named = forRequests(this.wanted, requestName(options['grpc.default_authority'] ?? ''));
    const expected = { ...named, verifiesHost: named.verifiesHost ?? 'unlessMatched' };
    return {
      waitForReady: () => this.#certificates.ready(),
      connect: async (socket: Socket) => {
        try {
          const material = this.#certificates.current();
          if (material instanceof XdsError) throw material;
          return {
            socket: await handshake(socket, material, expected, alpnForGrpc(expected.tls)),
            secure: true,
          };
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
