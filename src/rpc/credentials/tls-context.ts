import { ChannelCredentials, type ChannelOptions, type experimental } from '@grpc/grpc-js';
import { alpnForGrpc, handshake } from '../../security/handshake';
import type { Log } from '../../util/log';
import type { ChannelCredentialsConfig, ServerCluster } from '../server-config';
import { type Connect, PreparedCredentials } from './prepared';
import { connectToTarget } from './target-tls';
import { expectedServerOf, secureContextOf } from './tls-options';

/** TLS as an Envoy cluster or a `google_grpc` target describes it. */
export class TlsContextCredentials extends PreparedCredentials {
  constructor(
    private readonly config: Extract<ChannelCredentialsConfig, { type: 'tls_context' }>,
    private readonly cluster: ServerCluster | undefined,
    private readonly log: Log,
  ) {
    super();
  }

  protected prepare(target: experimental.GrpcUri, options: ChannelOptions): Connect {
    const { tls, verifiesTarget } = this.config;
    const context = secureContextOf(tls, this.log);
    if (verifiesTarget) {
      return connectToTarget(
        verify => ChannelCredentials.createFromSecureContext(context, verify),
        target,
        options,
      );
    }
    const expected = expectedServerOf(tls, this.cluster);
    return async socket => ({
      socket: await handshake(socket, { context }, expected, alpnForGrpc(tls)),
      secure: true,
    });
  }
}
