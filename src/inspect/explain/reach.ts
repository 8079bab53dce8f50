// Which endpoints of one cluster can be reached: by its certificates, live connections and probes.
import { connect, type Socket } from 'node:net';
import type { Host, HostCheck } from '../../lb/host';
import { planLevels } from '../../lb/levels';
import { byAddress, checkOf, withChecks } from '../../lb/shares';
import { parseAddress } from '../../resources/address';
import { addressesOf, isUsable } from '../../resources/cluster/endpoints';
import { tlsFor } from '../../resources/cluster/socket-match';
import type { Cluster, Endpoint, Endpoints, Locality } from '../../resources/model/clusters';
import type { UpstreamTls } from '../../resources/model/tls';
import { direct } from '../../util/direct';
import { messageOf, XdsError } from '../../util/errors';

/** What is needed of a client to tell how its endpoints are doing. */
export interface EndpointInspector {
  /** This is unset if no connection may be made. */
  readonly prober: Prober | undefined;
  readonly hostsOf: (cluster: string) => Iterable<Host>;
  /** Gives the reason why no handshake could be begun, if none could. */
  readonly checkCertificates: (tls: UpstreamTls) => Promise<XdsError | undefined>;
}

interface Deadline {
  readonly over: boolean;
  /** Gives undefined if time is up first. */
  within<T>(work: Promise<T>): Promise<T | undefined>;
}

/** An endpoint that the control plane's health marks allow requests to. */
export interface Candidate {
  readonly endpoint: Endpoint;
  readonly tls: UpstreamTls | undefined;
  reach: Reach;
  /** Whether `reach` comes from this process's own connections. */
  readonly isLive: boolean;
  /** This is set if its active health checks fail, or call it degraded. */
  readonly check: HostCheck | undefined;
  /** A host of it that fails its active health checks. */
  readonly failing: Host | undefined;
  /** Whether that keeps requests from it, which in a panic it does not. */
  readonly isExcluded: boolean;
  wasProbed?: boolean;
}

export async function surveyEndpoints(
  cluster: Cluster,
  endpoints: Endpoints,
  { hostsOf, checkCertificates, prober }: EndpointInspector,
): Promise<Candidate[]> {
  const live = byAddress(hostsOf(cluster.name));
  const usable = usableEndpoints(cluster, withChecks(cluster, endpoints, live));
  const candidates = [...new Map([...usableEndpoints(cluster, endpoints), ...usable])].flatMap(
    ([address, [endpoint, locality]]): Candidate | [] => {
      const hosts = live.get(address) ?? [];
      const failing = hosts.find(({ failingChecks }) => failingChecks);
      const isExcluded = !usable.has(address);
      if (isExcluded && !failing) return [];
      const reach = failing && isExcluded ? { failure: failing.failure } : reachOf(hosts);
      const tls = cluster.security && tlsFor(cluster.security, endpoint, locality)?.tls;
      const [isLive, check] = [reach !== undefined, checkOf(hosts)];
      return { endpoint, tls, reach, isLive, check, failing, isExcluded };
    },
  );
  const unknown = (): Candidate[] => candidates.filter(({ reach }) => !reach);

  const contexts = [...new Set(unknown().flatMap(({ tls }) => tls ?? []))];
  const problems = new Map(
    await Promise.all(contexts.map(async tls => [tls, await checkCertificates(tls)] as const)),
  );
  for (const candidate of unknown()) {
    const own = candidate.endpoint.peer?.certificate.current();
    const failure = (candidate.tls && problems.get(candidate.tls)) ?? own;
    if (failure instanceof XdsError) candidate.reach = { failure };
  }

  // One live connection shows that the cluster serves, and then nothing need be disturbed.
  if (!prober || candidates.some(({ reach }) => reach === 'up')) return candidates;
  await Promise.all(
    prober.sample(unknown()).map(async candidate => {
      candidate.reach = await prober.reach(candidate.endpoint, cluster.connectTimeoutMs);
      candidate.wasProbed = candidate.reach !== undefined;
    }),
  );
  return candidates;
}

/** Gives the endpoints that the engine would use at some level, by address. */
function usableEndpoints(
  cluster: Cluster,
  endpoints: Endpoints,
): Map<string, [Endpoint, Locality]> {
  const usable = new Map<string, [Endpoint, Locality]>();
  for (const locality of planLevels(endpoints, cluster).flatMap(level => level.localities)) {
    for (const endpoint of locality.endpoints) {
      if (isUsable(endpoint)) usable.set(endpoint.address, [endpoint, locality]);
    }
  }
  return usable;
}

/** An HTTP host counts as ready before it has ever been dialled, so it must also have been used. */
function reachOf(hosts: readonly Host[]): Reach {
  if (hosts.some(({ state, requests }) => state === 'ready' && requests > 0)) return 'up';
  const failed = hosts.find(({ state }) => state === 'failed');
  return failed && { failure: failed.failure };
}

const MAX_PER_CLUSTER = 16;
const MAX_IN_ALL = 64;
const MAX_ADDRESSES = 4;
const MAX_WAIT_MS = 3000;

/** It is undefined if nothing is known. */
type Reach = 'up' | { readonly failure: string | Error } | undefined;

/** Opens a bounded number of connections, sends no request on them, and closes them. */
export class Prober {
  private left = MAX_IN_ALL;

  constructor(private readonly deadline: Deadline) {}

  /** Takes as many as may yet be tried, spread evenly from the first to the last. */
  sample<T>(candidates: readonly T[]): T[] {
    const size = this.deadline.over ? 0 : Math.min(candidates.length, MAX_PER_CLUSTER, this.left);
    this.left -= size;
    const step = (candidates.length - 1) / (size - 1 || 1);
    return Array.from({ length: size }, (_, i) => candidates[Math.round(i * step)] as T);
  }

  /** It is up if any of its addresses is. */
  async reach(endpoint: Endpoint, connectTimeoutMs: number): Promise<Reach> {
    const waitMs = Math.min(connectTimeoutMs, MAX_WAIT_MS);
    const sockets: Socket[] = [];
    const { peer } = endpoint;
    const attempts = (peer ? [peer.address] : addressesOf(endpoint)).slice(0, MAX_ADDRESSES).map(
      address =>
        new Promise((resolve, reject) => {
          const socket = connect(direct({ ...parseAddress(address), timeout: waitMs }));
          sockets.push(socket);
          socket.on('error', reject).once('connect', () => {
            if (!peer) return resolve(socket);
            peer.secure(socket, 'http2').then(secured => {
              resolve(secured.on('error', reject));
            }, reject);
          });
          socket.once('timeout', () => reject(new Error(`no answer in ${waitMs / 1000} s`)));
        }),
    );
    const reach = await this.deadline.within(
      Promise.any(attempts).then<Reach, Reach>(
        () => 'up',
        (all: AggregateError) => ({
          failure: all.errors[0] instanceof XdsError ? all.errors[0] : messageOf(all.errors[0]),
        }),
      ),
    );
    // Node may crash if a socket is destroyed inside its handshake's own callback.
    if (peer) await new Promise(resolve => setImmediate(resolve));
    for (const socket of sockets) socket.destroy();
    return reach;
  }
}
