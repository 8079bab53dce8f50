import { CallCredentials, ChannelCredentials, type ChannelOptions } from '@grpc/grpc-js';
import type { experimental } from '@grpc/grpc-js';
import { readWatchedKeyPair, readWatchedRoots } from '../../security/certificates/parts';
import type { Environment } from '../../util/environment';
import type { ChannelCredentialsConfig } from '../server-config';

type TlsConfig = Extract<ChannelCredentialsConfig, { type: 'tls' }>;

/** TLS from files that are replaced while we run (gRFC A65). */
export class ReloadingTlsCredentials extends ChannelCredentials {
  constructor(
    private readonly config: TlsConfig,
    private readonly env: Environment,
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
    let ready: ChannelCredentials | undefined;
    return {
      // grpc-js waits for this before it dials, and reports a rejection as the connection's error.
      waitForReady: () =>
        new Promise(resolve => {
          ready = this.current();
          resolve();
        }),
      connect: async socket =>
        (ready ?? this.current())._createSecureConnector(target, options).connect(socket),
      getCallCredentials: () => callCredentials,
      destroy: () => undefined,
    };
  }

  private current(): ChannelCredentials {
    const { config, env } = this;
    const reader = { now: env.clock.now(), log: env.log, isControlPlane: true };
    const ca = readWatchedRoots(config, reader)?.ca;
    const own = readWatchedKeyPair(config, reader)?.reveal();
    return ChannelCredentials.createSsl(ca, own?.key, own?.cert);
  }
}
