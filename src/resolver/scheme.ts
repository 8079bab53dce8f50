// What grpc-js must be told before a target of ours reaches our resolver.
import { Channel, credentials, experimental } from '@grpc/grpc-js';
import { BALANCER_NAME, XdsBalancer, XdsBalancerConfig } from './balancer';

type Proxying = typeof import('@grpc/grpc-js/build/src/http_proxy');

const PROXY_VARIABLES = ['grpc_proxy', 'https_proxy', 'http_proxy'];

const schemes = new Set<string>();
/** Whether grpc-js has been seen to ask us about a target's proxy. */
let isAsked = false;

/** Throws if the installed grpc-js could send a target of `scheme` past `resolver`. */
export function registerScheme(
  scheme: string,
  resolver: Parameters<typeof experimental.registerResolver>[1],
): void {
  if (!experimental.CHANNEL_ARGS_CONFIG_SELECTOR_KEY) {
    throw new Error('xds-mesh needs @grpc/grpc-js 1.14; an older version is installed');
  }
  experimental.registerResolver(scheme, resolver);
  experimental.registerLoadBalancerType(BALANCER_NAME, XdsBalancer, XdsBalancerConfig);
  if (schemes.size === 0) exemptFromProxies();
  schemes.add(scheme);
  if (isAsked || !PROXY_VARIABLES.some(name => process.env[name])) return;
  new Channel(`${scheme}:///`, credentials.createInsecure(), { 'grpc.enable_channelz': 0 }).close();
  if (isAsked) return;
  throw new Error(
    `this copy of @grpc/grpc-js would send ${scheme}: targets to the proxy that the environment ` +
      'names; install 1.14, and bundle all of it or none',
  );
}

/**
 * With a proxy variable set, grpc-js replaces a new channel's target with the proxy's address, so
 * no resolver sees it and the mesh's TLS is skipped. Only the caller's own options can stop that,
 * so the private function that does it is wrapped. Targets of other schemes pass through.
 */
function exemptFromProxies(): void {
  const proxying = require('@grpc/grpc-js/build/src/http_proxy') as Proxying;
  const { mapProxyName } = proxying;
  proxying.mapProxyName = (target, options) => {
    isAsked = true;
    return schemes.has(target.scheme ?? '')
      ? { target, extraOptions: {} }
      : mapProxyName(target, options);
  };
}
