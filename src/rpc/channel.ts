// The channel for our own calls, to a control plane or a filter's service.
import {
  Channel,
  type ChannelOptions,
  experimental,
  Metadata,
  status,
  type StatusObject,
} from '@grpc/grpc-js';
import { lookup } from 'node:dns/promises';
import type { Socket } from 'node:net';
import { canonicalHost, isLoopback, parseAddress } from '../resources/address';
import type { TcpKeepalive } from '../resources/model/connections';
import type { ClientTls } from '../security/client-tls';
import { direct, exemptAddress, exemptLookup } from '../util/direct';
import type { Environment } from '../util/environment';
import { messageOf } from '../util/errors';
import { connectionFailure } from '../util/text';
import { asBuffer } from '../wire/scalars';
import { Connector } from './connector';
import { ConnectorCredentials, guardChannel } from './grpc-internals';
import type { ServerCluster, ServerConfig } from './server-config';

/** What comes before the first host of a target that grpc-js resolves. */
const SCHEME = /^(?:dns|ipv4|ipv6):(?!\d+$)(?:\/\/[^/]*\/|\/)?/;
const CLUSTER_SCHEME = 'xds-mesh-cluster';
const CLUSTER_OPTION = 'xds-mesh.cluster';

/** Where a channel connects, and how. */
export interface ChannelTarget {
  readonly uri: string;
  readonly options?: ChannelOptions;
  /** Without it, the channel is in plaintext. */
  readonly tls?: ClientTls | undefined;
  readonly tcpKeepalive?: TcpKeepalive | undefined;
  readonly proxyProtocol?: 1 | 2 | undefined;
}

/** Its connections do not keep the process alive. */
export class RpcChannel extends Channel {
  private readonly sockets: Set<Socket>;
  /** The address of the proxy in use. grpc-js keeps a user name and password apart from it. */
  private readonly proxy: string | undefined;

  constructor(target: ChannelTarget, options: ChannelOptions) {
    const { uri, tls } = target;
    const sockets = new Set<Socket>();
    const createConnector = (): Connector => backgroundConnector(target, sockets);
    super(uri, new ConnectorCredentials(tls !== undefined, createConnector), {
      'grpc.enable_retries': 0,
      'grpc.service_config_disable_resolution': 1,
      ...options,
      ...target.options,
      'grpc.use_local_subchannel_pool': 1,
      // grpc-js would use the environment's proxy even for an address on this machine.
      ...(isLoopback(canonicalHost(hostOfTarget(uri))) && { 'grpc.enable_http_proxy': 0 }),
    });
    guardChannel(this);
    this.sockets = sockets;
    const dialled = this.getTarget();
    const isDirect = dialled === uri || dialled === `dns:${uri}`;
    this.proxy = isDirect ? undefined : dialled.replace(/^dns:/, '');
    if (this.proxy) exemptAddress(this.proxy);
    exemptLookup(hostOfTarget(this.proxy ?? uri));
  }

  /** The total over the connections that are open. */
  get bytesRead(): number {
    return [...this.sockets].reduce((sum, socket) => sum + socket.bytesRead, 0);
  }

  /** Makes a call with no deadline. Returns what cancels it, after which `done` is still called. */
  unary(
    method: string,
    metadata: Metadata,
    message: Uint8Array,
    done: (end: StatusObject, response: Buffer | undefined) => void,
  ): () => void {
    const call = this.createCall(method, Infinity, null, null, null);
    let response: Buffer | undefined;
    call.start(metadata, {
      onReceiveMetadata: () => undefined,
      onReceiveMessage: (bytes: Buffer) => {
        if (response) return call.cancelWithStatus(status.INTERNAL, 'it sent two answers');
        response = bytes;
        call.startRead();
      },
      onReceiveStatus: end => done(end, response),
    });
    call.sendMessageWithContext({}, asBuffer(message));
    call.halfClose();
    call.startRead();
    return () => call.cancelWithStatus(status.CANCELLED, 'The client gave up');
  }

  /** grpc-js has no way to give up on a connection whose server says nothing. */
  destroySockets(): void {
    for (const socket of this.sockets) socket.destroy();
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

/**
 * grpc-js holds the process for as long as a stream is open, and has no option against it, but it
 * lets credentials see the socket.
 */
function backgroundConnector(target: ChannelTarget, sockets: Set<Socket>): Connector {
  const connector = new Connector(target.tls, target);
  const connect = connector.connect.bind(connector);
  connector.connect = async socket => {
    sockets.add(socket.unref().once('close', () => sockets.delete(socket)));
    const result = await connect(socket);
    result.socket.unref().ref = () => result.socket;
    return result;
  };
  return connector;
}

/** The host that a target names, or the first if it lists several. */
function hostOfTarget(target: string): string {
  if (target.startsWith('unix:')) return 'localhost';
  const [first = ''] = target.replace(SCHEME, '').split(',');
  return experimental.splitHostPort(first)?.host ?? first;
}

/** Its TLS files are read on connecting, so this cannot fail. `turn` is for `clusterTarget`. */
export function serverTarget(
  config: ServerConfig,
  env: Environment,
  options?: ChannelOptions,
  turn = 0,
): ChannelTarget {
  const { uri, cluster, credentials } = config;
  const target = cluster ? clusterTarget(cluster, turn) : { uri };
  if (credentials.type === 'insecure') return target;
  const { serverTls } = require('./server-tls') as typeof import('./server-tls');
  const host = options?.['grpc.ssl_target_name_override'] || hostOfTarget(uri);
  return { ...target, tls: serverTls(credentials, host, cluster, env) };
}

/**
 * The target for a cluster's endpoints, which may mix addresses, names and pipes. Each value of
 * `turn` starts with the next of them.
 */
export function clusterTarget(cluster: ServerCluster, turn = 0): ChannelTarget {
  experimental.registerResolver(CLUSTER_SCHEME, ClusterResolver);
  const first = turn % cluster.addresses.length;
  const addresses = [...cluster.addresses.slice(first), ...cluster.addresses.slice(0, first)];
  return {
    uri: `${CLUSTER_SCHEME}:management`,
    tcpKeepalive: cluster.tcpKeepalive,
    options: {
      [CLUSTER_OPTION]: { ...cluster, addresses },
      'grpc.default_authority': cluster.authority,
      // Envoy dials its clusters directly, whatever the environment says.
      'grpc.enable_http_proxy': 0,
    },
  };
}

/** Hands every address to `pick_first`, which tries them in order. */
class ClusterResolver implements experimental.Resolver {
  private resolving: Promise<unknown> | undefined;

  constructor(
    _: experimental.GrpcUri,
    private readonly listener: experimental.ResolverListener,
    private readonly options: ChannelOptions,
  ) {}

  static getDefaultAuthority(): string {
    return 'localhost';
  }

  /** Once is enough: a channel whose stream has failed is replaced, and resolves afresh. */
  updateResolution(): void {
    if (this.resolving) return;
    const { addresses, family } = this.options[CLUSTER_OPTION] as ServerCluster;
    const resolving = Promise.allSettled(addresses.map(each => resolveAddress(each, family)));
    this.resolving = resolving;
    void resolving.then(results => {
      if (resolving !== this.resolving) return;
      const value = results
        .flatMap(result => (result.status === 'fulfilled' ? result.value : []))
        .map(address => ({ addresses: [address] }));
      if (value.length > 0) return this.listener({ ok: true, value }, {}, null, '');
      // The names are asked for again when grpc-js has backed off.
      this.resolving = undefined;
      const details = messageOf(results.find(result => result.status === 'rejected')?.reason);
      const error = { code: status.UNAVAILABLE, details, metadata: new Metadata() };
      return this.listener({ ok: false, error }, {}, null, '');
    });
  }

  destroy(): void {
    this.resolving = undefined;
  }
}

async function resolveAddress(
  address: string,
  family: ServerCluster['family'],
): Promise<experimental.SubchannelAddress[]> {
  const place = parseAddress(address);
  if ('path' in place) return [place];
  const found = await lookup(
    place.host,
    direct({ all: true, family: { v4: 4, v6: 6 }[family as string] } as const),
  );
  const preferred = { prefer_v4: 4, prefer_v6: 6 }[family as string];
  return found
    .sort((a, b) => Number(b.family === preferred) - Number(a.family === preferred))
    .map(({ address: host }) => ({ host, port: place.port }));
}
