import { ChannelCredentials } from '@grpc/grpc-js';
import type { Environment } from '../../util/environment';
import type { ServerConfig } from '../server-config';
import { Authorizer } from './authorizer';

/**
 * Unset for a server that is sent no token or metadata. Throws if an optional package is missing.
 */
export function createAuthorizer(config: ServerConfig, env: Environment): Authorizer | undefined {
  const { callCredentials, metadata, credentials } = config;
  if (!callCredentials && !metadata && credentials.type !== 'google_default') return undefined;
  return new Authorizer(config, env);
}

/** The credentials for a management server. Files are read on connecting, so this can't fail. */
export function createServerCredentials(
  { credentials, cluster }: ServerConfig,
  env: Environment,
): ChannelCredentials {
  switch (credentials.type) {
    case 'insecure':
      return ChannelCredentials.createInsecure();
    case 'tls_context': {
      const { TlsContextCredentials } = require('./tls-context') as typeof import('./tls-context');
      return new TlsContextCredentials(credentials, cluster, env.log);
    }
    case 'google_default':
    case 'tls': {
      const { ReloadingTlsCredentials } = require('./tls') as typeof import('./tls');
      const files = credentials.type === 'tls' ? credentials : { refreshIntervalMs: Infinity };
      return new ReloadingTlsCredentials(files, env);
    }
  }
}
