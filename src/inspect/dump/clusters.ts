import type { Host } from '../../lb/host';
import { endpointShares } from '../../lb/shares';
import type { Locality } from '../../resources/model/clusters';
import type { ResolvedCluster } from '../../resources/model/target';
import { messageOf } from '../../util/errors';
import type { ClusterDump, EndpointDump } from './types';
import { dumpError } from './values';

/** Gives the hosts of a cluster that is not an aggregate, over all channels and dispatchers. */
type LiveHosts = (cluster: string) => Iterable<Host>;

const BEST_FIRST = ['ready', 'connecting', 'failed', 'idle'] as const;

/** Lists each name once, though several targets may hold it. One that can serve is preferred. */
export function* dumpClusters(
  cells: Iterable<{ readonly name: string; readonly resolved: ResolvedCluster | undefined }>,
  liveHosts: LiveHosts,
): Generator<void, ClusterDump[]> {
  const byName = new Map<string, ResolvedCluster>();
  for (const { name, resolved = { name } } of cells) {
    for (const each of [resolved, ...(resolved.members ?? [])]) {
      const known = byName.get(each.name);
      if (!known || rank(each) > rank(known)) byName.set(each.name, each);
    }
  }
  const clusters: ClusterDump[] = [];
  for (const resolved of byName.values())
    yield void clusters.push(dumpCluster(resolved, liveHosts));
  return clusters;
}

function rank({ cluster, error }: ResolvedCluster): number {
  return cluster ? 2 : Number(error !== undefined);
}

function dumpCluster(resolved: ResolvedCluster, liveHosts: LiveHosts): ClusterDump {
  const { name, cluster, members, error } = resolved;
  return {
    name,
    kind: cluster?.discovery.kind ?? '',
    policy: cluster && !members ? cluster.policy.name : '',
    endpointsName: cluster?.discovery.kind === 'eds' ? cluster.discovery.name : undefined,
    members: members?.map(member => member.name),
    error: dumpError(error),
    endpoints: endpointShares(resolved, liveHosts).map(
      ({ cluster: member, endpoint, locality, ...rest }) => ({
        address: endpoint.address,
        member: members && member,
        priority: rest.priority,
        locality: localityName(locality),
        weight: endpoint.weight,
        health: endpoint.health,
        share: rest.share,
        ...dumpHosts(rest.hosts),
      }),
    ),
  };
}

function dumpHosts(hosts: readonly Host[]): Partial<EndpointDump> | undefined {
  if (hosts.length === 0) return undefined;
  const failure = hosts.find(({ state }) => state === 'failed')?.failure;
  return {
    connection: BEST_FIRST.find(best => hosts.some(({ state }) => state === best)),
    ejected: hosts.some(({ ejected }) => ejected),
    failingChecks: hosts.some(({ failingChecks }) => failingChecks),
    failure: failure ? messageOf(failure) : undefined,
    activeRequests: hosts.reduce((total, { activeCalls }) => total + activeCalls, 0),
    requests: hosts.reduce((total, { requests }) => total + requests, 0),
  };
}

/** Gives `region/zone/sub_zone`, as far as it goes. */
export function localityName({ region, zone, subZone }: Locality): string {
  return subZone ? `${region}/${zone}/${subZone}` : zone ? `${region}/${zone}` : region;
}
