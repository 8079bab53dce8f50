// Where a cluster's requests are expected to go, for `dump` and `explain`. It picks nothing, and
// takes each step from the function that the engine itself uses.
import { isUsable, mapEndpoints, totalWeight } from '../resources/cluster/endpoints';
import type { Cluster, Endpoint, Endpoints, Locality } from '../resources/model/clusters';
import type { ResolvedCluster } from '../resources/model/target';
import { withVerdict } from './checked-hosts';
import type { Host, HostCheck } from './host';
import { type GroupPlan, groupWeight, levelCapacity, planLevels, spill } from './levels';
import { expectedWeights } from './policies';

/** What shares depend on in a host. A probe's finding can stand in for one. */
export type KnownHost = Pick<Host, 'address' | 'state' | 'check'>;

export interface EndpointShare<H> {
  /** The cluster that lists it, which for an aggregate is a member. */
  readonly cluster: string;
  readonly endpoint: Endpoint;
  readonly locality: Locality;
  readonly priority: number;
  /** Its part of the cluster's requests, from 0 to 1. Drops take theirs first. */
  readonly share: number;
  /** There is one host for each balancer that holds the endpoint. */
  readonly hosts: readonly H[];
}

type ByAddress<H = KnownHost> = ReadonlyMap<string, readonly H[]>;

/**
 * Lists every endpoint, in order. One that no balancer has seen fail is taken to be up, and policies
 * that follow load are taken to find it even. `hostsOf` is never asked about an aggregate.
 */
export function endpointShares<H extends KnownHost>(
  resolved: ResolvedCluster,
  hostsOf: (cluster: string) => Iterable<H>,
): EndpointShare<H>[] {
  const leaves = (resolved.members ?? [resolved]).flatMap(({ cluster, endpoints }) => {
    if (!cluster || !endpoints) return [];
    const hosts = byAddress(hostsOf(cluster.name));
    return { cluster, endpoints, hosts, shares: new Map<string, number>() };
  });
  const levels = leaves.flatMap(({ cluster, endpoints, hosts, shares }) =>
    planLevels(withChecks(cluster, endpoints, hosts), cluster).map(plan => {
      const groups = plan.groups.map(group => expectGroup(group, plan.localities, cluster, hosts));
      return { plan, groups, usable: groups.filter(({ up }) => up > 0), shares };
    }),
  );
  const { used } = spill(levels, ({ plan, groups, usable }) =>
    usable.length > 0 ? levelCapacity(plan, groups) : undefined,
  );
  // Priorities that cannot carry everything between them share the excess.
  const taken = totalWeight(used) || 1;
  for (const { usable, shares, weight } of used) {
    const unit = weight / taken / totalWeight(usable);
    for (const { weight: part, picks } of usable) {
      const each = (unit * part) / totalWeight(picks);
      for (const pick of picks) shares.set(pick.host.address, each * pick.weight);
    }
  }
  return leaves.flatMap(({ cluster, endpoints, hosts, shares }) => {
    const kept = endpoints.drops.reduce((part, { fraction }) => part * (1 - fraction), 1);
    return endpoints.priorities.flatMap((localities, priority) =>
      localities.flatMap(locality =>
        locality.endpoints.map(endpoint => ({
          cluster: cluster.name,
          endpoint,
          locality,
          priority,
          share: (shares.get(endpoint.address) ?? 0) * kept,
          hosts: hosts.get(endpoint.address) ?? [],
        })),
      ),
    );
  });
}

/** Works out what a `HostGroup` with these hosts would hold, and how its policy would weigh them. */
function expectGroup(plan: GroupPlan, all: readonly Locality[], cluster: Cluster, live: ByAddress) {
  const listed = plan.localities.flatMap(locality =>
    locality.endpoints.filter(isUsable).map(({ address, weight }) => ({
      address,
      weight,
      locality,
      state: stateOf(live.get(address)),
    })),
  );
  const weighed = expectedWeights(cluster.policy, listed, all);
  const picks = weighed.filter(({ host }) => host.state !== 'failed');
  const hosts = weighed.map(({ host }) => host);
  return { hosts, picks, up: picks.length, weight: groupWeight(plan, picks.length, hosts.length) };
}

/** An endpoint is ready if any balancer finds it so, and has failed only if they all do. */
function stateOf(hosts: readonly KnownHost[] = []): Host['state'] {
  if (hosts.some(({ state }) => state === 'ready')) return 'ready';
  return hosts.length > 0 && hosts.every(({ state }) => state === 'failed') ? 'failed' : 'idle';
}

export function byAddress<H extends KnownHost>(hosts: Iterable<H>): ByAddress<H> {
  const found = new Map<string, H[]>();
  for (const host of hosts) {
    if (!found.get(host.address)?.push(host)) found.set(host.address, [host]);
  }
  return found;
}

/** What the checks say of one endpoint's hosts. They share a checker, but one may lag. */
export function checkOf(hosts: readonly KnownHost[] = []): HostCheck | undefined {
  return hosts.find(({ check }) => check?.verdict && check.verdict.health !== 'HEALTHY')?.check;
}

/** Lays the endpoints' health checks over the control plane's marks, as the engine does. */
export function withChecks(cluster: Cluster, endpoints: Endpoints, hosts: ByAddress): Endpoints {
  return mapEndpoints(endpoints, each =>
    withVerdict(each, checkOf(hosts.get(each.address))?.verdict, cluster),
  );
}
