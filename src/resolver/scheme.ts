import { experimental } from '@grpc/grpc-js';
import { exemptFromProxies, incompatible } from '../rpc/grpc-internals';
import { BALANCER_NAME, XdsBalancer, XdsBalancerConfig } from './channel-router';

/** Throws if the installed grpc-js could send a target of `scheme` past `resolver`. */
export function registerScheme(
  scheme: string,
  resolver: Parameters<typeof experimental.registerResolver>[1],
): void {
  if (!experimental.CHANNEL_ARGS_CONFIG_SELECTOR_KEY) {
    throw new Error(incompatible('it is too old to take routes from a resolver'));
  }
  experimental.registerResolver(scheme, resolver);
  experimental.registerLoadBalancerType(BALANCER_NAME, XdsBalancer, XdsBalancerConfig);
  exemptFromProxies(scheme);
}
