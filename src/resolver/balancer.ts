// The load balancer that grpc-js builds. It only hands the channel's helper to our resolver.
import type { experimental } from '@grpc/grpc-js';

export const BALANCER_NAME = 'xds_mesh';

export interface BalancerHost {
  attach(helper: experimental.ChannelControlHelper): void;
}

/** grpc-js neither copies nor serialises a resolver's config, so it can carry a live object. */
export class XdsBalancerConfig implements experimental.TypedLoadBalancingConfig {
  constructor(readonly host: BalancerHost) {}

  static createFromJson(config: unknown): XdsBalancerConfig {
    if (config instanceof XdsBalancerConfig) return config;
    throw new Error(`${BALANCER_NAME} cannot be named in a service config; dial an xds: target`);
  }

  getLoadBalancerName(): string {
    return BALANCER_NAME;
  }

  toJsonObject(): object {
    return { [BALANCER_NAME]: {} };
  }
}

export class XdsBalancer implements experimental.LoadBalancer {
  constructor(private readonly helper: experimental.ChannelControlHelper) {}

  updateAddressList(_: unknown, config: XdsBalancerConfig): boolean {
    config.host.attach(this.helper);
    return true;
  }

  exitIdle(): void {
    // Clusters connect as calls need them.
  }

  resetBackoff(): void {
    // grpc-js gives a balancer no way to reset a subchannel's backoff.
  }

  destroy(): void {
    // The resolver is destroyed in the same breath, and it owns the connections.
  }

  getTypeName(): string {
    return BALANCER_NAME;
  }
}
