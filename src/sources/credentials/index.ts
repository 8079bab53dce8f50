import { ChannelCredentials } from '@grpc/grpc-js';
import type { Environment } from '../../util/environment';
import type { ServerConfig } from '../server-config';

/** The credentials for a management server. Files are read on connecting, so this can't fail. */
export function createServerCredentials(
  { credentials }: ServerConfig,
  env: Environment,
): ChannelCredentials {
  switch (credentials.type) {
    case 'insecure':
      return ChannelCredentials.createInsecure();
    case 'tls': {
      const { ReloadingTlsCredentials } = require('./tls') as typeof import('./tls');
      return new ReloadingTlsCredentials(credentials, env);
    }
  }
}
