import { connect } from 'node:tls';
import { ChannelCredentials, type ChannelOptions } from '@grpc/grpc-js';
import type { experimental } from '@grpc/grpc-js';
import type { Log } from '../../util/log';
import type { ChannelCredentialsConfig } from '../server-config';
import { type Connect, PreparedCredentials } from './prepared';
import { connectionOptions, secureContextOf } from './tls-options';

/** TLS as an Envoy cluster or a `google_grpc` target describes it. */
export class TlsContextCredentials extends PreparedCredentials {
  constructor(
    private readonly config: Extract<ChannelCredentialsConfig, { type: 'tls_context' }>,
    private readonly log: Log,
  ) {
    super();
  }

  protected prepare(target: experimental.GrpcUri, options: ChannelOptions): Connect {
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
