import { Channel, type ChannelCredentials, type ChannelOptions, experimental } from '@grpc/grpc-js';
import { connectionFailure } from '../util/text';
import { guardChannel } from './grpc-internals';

/** What comes before the first host of a target that grpc-js resolves. */
const SCHEME = /^(?:dns|ipv4|ipv6):(?!\d+$)(?:\/\/[^/]*\/|\/)?/;
const LOCAL_HOST = /^(?:(?:.+\.)?localhost\.?|(?:::ffff:)?127(?:\.\d+){3}|0\.0\.0\.0|[0:]*:0*1?)$/i;

/** The host that a target names, or the first if it lists several. */
export function hostOfTarget(target: string): string {
  if (target.startsWith('unix:')) return 'localhost';
  const [first = ''] = target.replace(SCHEME, '').split(',');
  return experimental.splitHostPort(first)?.host ?? first;
}

/**
 * A channel for our own calls, to a control plane or a filter's service. grpc-js sends it through
 * the proxy that the environment names, which is wrong for an address on this machine.
 */
export class ServiceChannel extends Channel {
  /** The address of the proxy in use. grpc-js keeps a user name and password apart from it. */
  private readonly proxy: string | undefined;

  constructor(target: string, credentials: ChannelCredentials, options: ChannelOptions) {
    super(target, credentials, {
      ...options,
      'grpc.use_local_subchannel_pool': 1,
      ...(LOCAL_HOST.test(hostOfTarget(target)) && { 'grpc.enable_http_proxy': 0 }),
    });
    guardChannel(this);
    const dialled = this.getTarget();
    const isDirect = dialled === target || dialled === `dns:${target}`;
    this.proxy = isDirect ? undefined : dialled.replace(/^dns:/, '');
  }

  /** Adds the proxy, if there is one, to the reason why the channel did not connect. */
  explain(details: string): string {
    if (!this.proxy) return details;
    // grpc-js gives no reason when the proxy is down or refuses the tunnel.
    const reason = connectionFailure(details).replace(/^undefined$/, 'the proxy opened no tunnel');
    return (
      `${reason} (through the proxy ${this.proxy}, which grpc_proxy, https_proxy or http_proxy ` +
      'names; list the host in no_proxy to connect directly)'
    );
  }
}
