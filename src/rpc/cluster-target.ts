// A gRPC target for a static cluster, whose endpoints may mix addresses, names and pipes.
import { type ChannelOptions, experimental, Metadata, status } from '@grpc/grpc-js';
import { lookup } from 'node:dns/promises';
import type { Socket } from 'node:net';
import { parseAddress } from '../resources/address';
import { keepTcpAlive } from '../security/dial/tcp';
import { messageOf } from '../util/errors';
import type { ServerCluster } from './server-config';

const SCHEME = 'xds-mesh-cluster';
const OPTION = 'xds-mesh.cluster';

async function resolveAddress(
  address: string,
  family: ServerCluster['family'],
): Promise<experimental.SubchannelAddress[]> {
  const place = parseAddress(address);
  if ('path' in place) return [place];
  const found = await lookup(place.host, { all: true, family: { v4: 4, v6: 6 }[family as string] });
  const preferred = { prefer_v4: 4, prefer_v6: 6 }[family as string];
  return found
    .sort((a, b) => Number(b.family === preferred) - Number(a.family === preferred))
    .map(({ address: host }) => ({ host, port: place.port }));
}

/** Hands every address to `pick_first`, which tries them in order. */
class ClusterResolver implements experimental.Resolver {
  private readonly cluster: ServerCluster;
  private answered = false;
  private generation = 0;

  constructor(
    _: experimental.GrpcUri,
    private readonly listener: experimental.ResolverListener,
    options: ChannelOptions,
  ) {
    this.cluster = options[OPTION] as ServerCluster;
  }

  static getDefaultAuthority(): string {
    return 'localhost';
  }

  /** Once is enough: a channel whose stream has failed is replaced, and resolves afresh. */
  updateResolution(): void {
    if (this.answered) return;
    this.answered = true;
    const { generation, cluster } = this;
    const lookups = cluster.addresses.map(address => resolveAddress(address, cluster.family));
    void Promise.allSettled(lookups).then(results => {
      if (generation !== this.generation) return;
      const endpoints = results
        .flatMap(result => (result.status === 'fulfilled' ? result.value : []))
        .map(address => ({ addresses: [address] }));
      const failure = results.find(result => result.status === 'rejected');
      // A name that failed is asked for again when grpc-js has backed off.
      if (endpoints.length === 0) this.answered = false;
      const answer =
        endpoints.length > 0
          ? experimental.statusOrFromValue(endpoints)
          : experimental.statusOrFromError<experimental.Endpoint[]>({
              code: status.UNAVAILABLE,
              details: messageOf(failure?.reason),
              metadata: new Metadata(),
            });
      this.listener(answer, {}, null, '');
    });
  }

  destroy(): void {
    this.generation++;
    this.answered = false;
  }
}

/** Each value of `turn` starts with the next endpoint. */
export function clusterTarget(
  cluster: ServerCluster,
  turn: number,
): { uri: string; options: ChannelOptions; prepare?: (socket: Socket) => void } {
  const { tcpKeepalive } = cluster;
  experimental.registerResolver(SCHEME, ClusterResolver);
  const first = turn % cluster.addresses.length;
  const addresses = [...cluster.addresses.slice(first), ...cluster.addresses.slice(0, first)];
  return {
    uri: `${SCHEME}:management`,
    prepare: tcpKeepalive && (socket => keepTcpAlive(socket, tcpKeepalive)),
    options: {
      [OPTION]: { ...cluster, addresses },
      'grpc.default_authority': cluster.authority,
      // Envoy dials its clusters directly, whatever the environment says.
      'grpc.enable_http_proxy': 0,
    },
  };
}
