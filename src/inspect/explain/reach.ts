// Which endpoints of one cluster can be reached: by its certificates, live connections and probes.
import type { Host, HostCheck } from '../../lb/host';
import { planLevels } from '../../lb/levels';
import { isUsable } from '../../resources/cluster/endpoints';
import { tlsFor } from '../../resources/cluster/socket-match';
import type { Cluster, Endpoint, Endpoints, Locality } from '../../resources/model/clusters';
import type { UpstreamTls } from '../../resources/model/tls';
import { XdsError } from '../../util/errors';
import { byAddress, checkOf, withChecks } from '../dump/shares';
import type { Reach } from './probe';
import type { Surroundings } from './walk';

/** An endpoint that the control plane's health marks allow requests to. */
export interface Candidate {
  readonly endpoint: Endpoint;
  readonly tls: UpstreamTls | undefined;
  reach: Reach;
  /** Whether `reach` comes from this process's own connections. */
  readonly isLive: boolean;
  /** Set if its active health checks fail, or call it degraded. */
  readonly check: HostCheck | undefined;
  /** A host of it that fails its active health checks. */
  readonly sick: Host | undefined;
  /** Whether that keeps requests from it, which in a panic it does not. */
  readonly isShunned: boolean;
  wasProbed?: boolean;
}

export async function surveyEndpoints(
  cluster: Cluster,
  endpoints: Endpoints,
  { hostsOf, checkCertificates, prober }: Surroundings,
): Promise<Candidate[]> {
  const live = byAddress(hostsOf(cluster.name));
  const usable = usableEndpoints(cluster, withChecks(cluster, endpoints, live));
  const candidates = [...new Map([...usableEndpoints(cluster, endpoints), ...usable])].flatMap(
    ([address, [endpoint, locality]]): Candidate | [] => {
      const hosts = live.get(address) ?? [];
      const sick = hosts.find(({ failingChecks }) => failingChecks);
      const isShunned = !usable.has(address);
      if (isShunned && !sick) return [];
      const reach = sick && isShunned ? { failure: sick.failure } : reachOf(hosts);
      const tls = cluster.security && tlsFor(cluster.security, endpoint, locality)?.tls;
      return {
        endpoint,
        tls,
        reach,
        isLive: reach !== undefined,
        check: checkOf(hosts),
        sick,
        isShunned,
      };
    },
  );
  const unknown = (): Candidate[] => candidates.filter(({ reach }) => !reach);

  const contexts = [...new Set(unknown().flatMap(({ tls }) => tls ?? []))];
  const problems = new Map(
    await Promise.all(contexts.map(async tls => [tls, await checkCertificates(tls)] as const)),
  );
  for (const candidate of unknown()) {
    const failure = candidate.tls && problems.get(candidate.tls);
    if (failure) candidate.reach = { failure };
  }

  for (const candidate of unknown()) {
    const failure = candidate.endpoint.peer?.certificate.current();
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

/** By address. */
function usableEndpoints(
  cluster: Cluster,
  endpoints: Endpoints,
): Map<string, [Endpoint, Locality]> {
  const usable = new Map<string, [Endpoint, Locality]>();
  for (const locality of usableLocalities(cluster, endpoints)) {
    for (const endpoint of locality.endpoints) {
      if (isUsable(endpoint)) usable.set(endpoint.address, [endpoint, locality]);
    }
  }
  return usable;
}

function usableLocalities(cluster: Cluster, endpoints: Endpoints): readonly Locality[] {
  if (cluster.panicThreshold === undefined) return endpoints.priorities.flat();
  return planLevels(endpoints, cluster).flatMap(level => level.localities);
}

/** An HTTP host counts as ready before it has ever been dialled, so it must also have been used. */
function reachOf(hosts: readonly Host[]): Reach {
  if (hosts.some(({ state, requests }) => state === 'ready' && requests > 0)) return 'up';
  const failed = hosts.find(({ state }) => state === 'failed');
  return failed && { failure: failed.failure };
}
