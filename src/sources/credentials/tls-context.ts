import type { Socket } from 'node:net';
import { connect } from 'node:tls';
import { CallCredentials, ChannelCredentials, type ChannelOptions } from '@grpc/grpc-js';
import type { experimental } from '@grpc/grpc-js';
import type { Log } from '../../util/log';
import type { ChannelCredentialsConfig } from '../server-config';
import { connectionOptions, secureContextOf } from './tls-options';

type Connect = (socket: Socket) => Promise<experimental.SecureConnectResult>;

/** TLS as an Envoy cluster or a `google_grpc` target describes it. */
export class TlsContextCredentials extends ChannelCredentials {
  constructor(
    private readonly config: Extract<ChannelCredentialsConfig, { type: 'tls_context' }>,
    private readonly log: Log,
  ) {
    super();
  }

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

  private prepare(target: experimental.GrpcUri, options: ChannelOptions): Connect {
    const { tls, verifiesTarget } = this.config;
    if (verifiesTarget) {
      const credentials = ChannelCredentials.createFromSecureContext(
        secureContextOf(tls, this.log),
      );
      return socket => credentials._createSecureConnector(target, options).connect(socket);
    }
    const settings = connectionOptions(tls, this.log);
    const ALPNProtocols = [
      ...new Set([...tls.alpn.filter(name => !name.startsWith('http/')), 'h2']),
    ];
    return socket =>
      new Promise((resolve, reject) => {
        const secured = connect({ ...settings, ALPNProtocols, socket }, () =>
          resolve({ socket: secured, secure: true }),
        );
        secured.on('error', reject);
        secured.once('close', () => reject(new Error('closed during the TLS handshake')));
      });
  }
}
