import type { ChannelCredentials } from '@grpc/grpc-js';
import type { Environment } from '../../util/environment';
import { BackgroundCredentials, serverTarget } from '../channel';
import type { ServerConfig } from '../server-config';

export { createAuthorizer } from '../call-credentials'; // RENAME

export function createServerCredentials(
  config: ServerConfig,
  env: Environment,
): ChannelCredentials {
  return new BackgroundCredentials(serverTarget(config, env));
}
