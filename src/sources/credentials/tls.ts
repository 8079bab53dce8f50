import { CallCredentials, ChannelCredentials, type ChannelOptions } from '@grpc/grpc-js';
import type { experimental } from '@grpc/grpc-js';
import type { Environment } from '../../util/environment';
import { messageOf } from '../../util/errors';
import type { ChannelCredentialsConfig } from '../server-config';
import { loadIdentity, loadRoots } from './pem-files';

type TlsConfig = Extract<ChannelCredentialsConfig, { type: 'tls' }>;

/**
 * TLS from files that are replaced while we run (gRFC A65). Only a handshake uses them, so they
 * are read again by the first connection after each interval, and no timer is needed.
 */
export class ReloadingTlsCredentials extends ChannelCredentials {
  private lastGood: { credentials: ChannelCredentials; readAt: number } | undefined;
  private warning: string | undefined;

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
    const { clock, log } = this.env;
    const { caFile, identity, refreshIntervalMs } = this.config;
    if (this.lastGood && clock.now() - this.lastGood.readAt < refreshIntervalMs) {
      return this.lastGood.credentials;
    }
    try {
      const roots =
        caFile === undefined ? null : loadRoots({ field: 'ca_certificate_file', path: caFile });
      const own =
        identity &&
        loadIdentity(
          { field: 'certificate_file', path: identity.certificateFile },
          { field: 'private_key_file', path: identity.keyFile },
        );
      const credentials = ChannelCredentials.createSsl(roots, own?.key, own?.chain);
      this.lastGood = { credentials, readAt: clock.now() };
      if (this.warning) log.forget(this.warning);
    } catch (error) {
      if (!this.lastGood) throw error;
      // `readAt` stays as it is, so the next connection tries the files again.
      this.warning = `keeping the last good TLS files for the control plane: ${messageOf(error)}`;
      log.warn(this.warning);
    }
    return this.lastGood.credentials;
  }
}
