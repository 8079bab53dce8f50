import {
  type CallCredentials,
  ChannelCredentials,
  type ChannelOptions,
  type experimental,
} from '@grpc/grpc-js';
import type { Socket } from 'node:net';

/**
 * Credentials whose connections do not keep the process alive. grpc-js holds the process for as
 * long as a stream is open and has no option against it, but it lets credentials see the socket.
 */
export class BackgroundCredentials extends ChannelCredentials {
  private readonly sockets = new Set<Socket>();

  constructor(
    private readonly inner: ChannelCredentials,
    /** Sees each socket once it has connected. */
    private readonly prepare?: (socket: Socket) => void,
  ) {
    super();
  }

  /** On the connections that are open. */
  get bytesRead(): number {
    return [...this.sockets].reduce((sum, socket) => sum + socket.bytesRead, 0);
  }

  /** grpc-js has no way to give up on a handshake that is never answered. */
  destroySockets(): void {
    for (const socket of this.sockets) socket.destroy();
  }

  _isSecure(): boolean {
    return this.inner._isSecure();
  }

  _equals(other: ChannelCredentials): boolean {
    return this === other;
  }

  _createSecureConnector(
    target: experimental.GrpcUri,
    options: ChannelOptions,
    callCredentials?: CallCredentials,
  ): experimental.SecureConnector {
    const connector = this.inner._createSecureConnector(target, options, callCredentials);
    let destroyed = false;
    return {
      connect: async socket => {
        // A subchannel that was let go during its backoff still dials, and nothing would close it.
        if (destroyed) {
          socket.destroy();
          throw new Error('the connection is no longer wanted');
        }
        this.sockets.add(socket.unref().once('close', () => this.sockets.delete(socket)));
        this.prepare?.(socket);
        const result = await connector.connect(socket);
        result.socket.unref().ref = () => result.socket;
        return result;
      },
      waitForReady: () => connector.waitForReady(),
      getCallCredentials: () => connector.getCallCredentials(),
      destroy: () => {
        destroyed = true;
        connector.destroy();
      },
    };
  }
}
