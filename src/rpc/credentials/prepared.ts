import {
  CallCredentials,
  ChannelCredentials,
  type ChannelOptions,
  type experimental,
} from '@grpc/grpc-js';
import type { Socket } from 'node:net';

export type Connect = (socket: Socket) => Promise<experimental.SecureConnectResult>;

/** Secure credentials that are put together for each connection, from files that may change. */
export abstract class PreparedCredentials extends ChannelCredentials {
  /** Throws if the files are unusable. */
  protected abstract prepare(target: experimental.GrpcUri, options: ChannelOptions): Connect;

  _isSecure(): boolean {
    return true;
  }

  _equals(other: ChannelCredentials): boolean {
    return this === other;
  }

  _createSecureConnector(
    target: experimental.GrpcUri,
    options: ChannelOptions,
    callCredentials = CallCredentials.createEmpty(),
  ): experimental.SecureConnector {
    let ready: Connect | undefined;
    return {
      // grpc-js waits for this before it dials, and reports a rejection as the connection's error.
      waitForReady: () =>
        new Promise(resolve => {
          ready = this.prepare(target, options);
          resolve();
        }),
      connect: async socket => (ready ?? this.prepare(target, options))(socket),
      getCallCredentials: () => callCredentials,
      destroy: () => undefined,
    };
  }
}
