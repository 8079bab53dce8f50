import { experimental } from '@grpc/grpc-js';
import type { MeshLease } from '../client/leases';
import { meshOf } from '../client/mesh-of';
import type { TargetName } from '../client/target-name';
import { BALANCER_NAME, XdsBalancer, XdsBalancerConfig } from '../resolver/balancer';
import { XdsResolver } from '../resolver/resolver';
import { LinkerdClient } from './client';

export interface RegisterOptions {
  /** By default, the first call makes a client from the `LINKERD2_PROXY_*` variables. */
  readonly client?: LinkerdClient;
}

let registered: LinkerdClient | undefined;
let fromEnvironment: LinkerdClient | undefined;

class LinkerdResolver extends XdsResolver {
  private readonly client = registered;

  protected override lease(): MeshLease {
    return { mesh: meshOf(this.client ?? (fromEnvironment ??= new LinkerdClient())) };
  }

  protected override format({ authority, name }: TargetName): string {
    return `linkerd://${authority}${name && '/'}${name}`;
  }
}

/**
 * Teaches grpc-js the `linkerd:` scheme. Call it before making the channels that it is to apply to.
 */
export function register({ client }: RegisterOptions = {}): void {
  if (!experimental.CHANNEL_ARGS_CONFIG_SELECTOR_KEY) {
    throw new Error('xds-mesh needs @grpc/grpc-js 1.14; an older version is installed');
  }
  if (client !== undefined && !(client instanceof LinkerdClient)) {
    throw new TypeError('`client` must be a LinkerdClient');
  }
  registered = client;
  experimental.registerResolver('linkerd', LinkerdResolver);
  experimental.registerLoadBalancerType(BALANCER_NAME, XdsBalancer, XdsBalancerConfig);
}
