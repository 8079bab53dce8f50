import { experimental } from '@grpc/grpc-js';
import { registration } from '../client/leases';
import { XdsClient } from '../client/xds-client';
import { BALANCER_NAME, XdsBalancer, XdsBalancerConfig } from './balancer';
import { XdsResolver } from './resolver';

export interface RegisterOptions {
  /** By default, the first call makes a client from the bootstrap that the environment names. */
  readonly client?: XdsClient;
}

/** Teaches grpc-js the `xds:` scheme. Call it before making the channels that it is to apply to. */
export function register({ client }: RegisterOptions = {}): void {
  if (!experimental.CHANNEL_ARGS_CONFIG_SELECTOR_KEY) {
    throw new Error('xds-mesh needs @grpc/grpc-js 1.14; an older version is installed');
  }
  registration.mesh = client && XdsClient.meshOf(client);
  experimental.registerResolver('xds', XdsResolver);
  experimental.registerLoadBalancerType(BALANCER_NAME, XdsBalancer, XdsBalancerConfig);
}
