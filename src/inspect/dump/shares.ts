// Where a cluster's requests are expected to go. It follows the engine's rules, and picks nothing.
import { withVerdict } from '../../lb/checked-hosts';
import { capacity } from '../../lb/group';
import type { Host, HostCheck } from '../../lb/host';
import { type Level, planLevels } from '../../lb/levels';
import { isUsable, mapEndpoints } from '../../resources/cluster/endpoints';
import type {
  Cluster,
  Endpoint,
  Endpoints,
  Locality,
  PolicyConfig,
} from '../../resources/model/clusters';
import type { ResolvedCluster } from '../../resources/model/target';

export interface EndpointShare {
  /** The cluster that lists it, which for an aggregate is a member. */
  readonly cluster: string;
  readonly endpoint: Endpoint;
  readonly locality: Locality;
  readonly priority: number;
  /** Of the cluster's requests, from 0 to 1. Drops take theirs first. */
  readonly share: number;
  /** One for each balancer that holds it. */
  readonly hosts: readonly Host[];
}

/** The hosts of a cluster that is not an aggregate, over all channels and dispatchers. */
export type LiveHosts = (cluster: string) => Iterable<Host>;

interface Leaf {
  readonly cluster: Cluster;
  readonly endpoints: Endpoints;
  /** Both are by address. */
  readonly hosts: ReadonlyMap<string, readonly Host[]>;
  readonly shares: Map<string, number>;
}

/** The hosts that one policy picks among. */
interface Pool {
  readonly weight: number;
  readonly size: number;
  readonly up: readonly { readonly endpoint: Endpoint; readonly weight: number }[];
}

/**
 * Every endpoint, in order. One that no balancer has seen fail is taken to be up. Policies that
 * follow load are taken to find it even.
 */
export function endpointShares(resolved: ResolvedCluster, liveHosts?: LiveHosts): EndpointShare[] {
  const leaves = (resolved.members ?? [resolved]).flatMap(({ cluster, endpoints }): Leaf[] => {
    if (!cluster || !endpoints) return [];
    return [{ cluster, endpoints, hosts: byAddress(liveHosts?.(cluster.name)), shares: new Map() }];
  });
  let left = 1;
  for (const leaf of leaves) {
    for (const level of left > 1e-9 ? levelsOf(leaf) : []) left -= fill(leaf, level, left);
  }
  // Priorities that cannot carry everything between them share the excess.
  const taken = 1 - left || 1;
  return leaves.flatMap(({ cluster, endpoints, hosts, shares }) => {
    const kept = endpoints.drops.reduce((part, { fraction }) => part * (1 - fraction), 1);
    return endpoints.priorities.flatMap((localities, priority) =>
      localities.flatMap(locality =>
        locality.endpoints.map(endpoint => ({
          cluster: cluster.name,
          endpoint,
          locality,
          priority,
          share: ((shares.get(endpoint.address) ?? 0) / taken) * kept,
          hosts: hosts.get(endpoint.address) ?? [],
        })),
      ),
    );
  });
}

export function byAddress(hosts: Iterable<Host> = []): Map<string, Host[]> {
  const found = new Map<string, Host[]>();
  for (const host of hosts) {
    if (!found.get(host.address)?.push(host)) found.set(host.address, [host]);
  }
  return found;
}

/** What the checks say of one endpoint's hosts. They share a checker, but one may lag. */
export function checkOf(hosts: readonly Host[] = []): HostCheck | undefined {
  return hosts.find(({ check }) => check?.verdict && check.verdict.health !== 'HEALTHY')?.check;
}

/** As the engine sees them, with their health checks laid over the control plane's marks. */
export function withChecks(
  cluster: Cluster,
  endpoints: Endpoints,
  hosts: ReadonlyMap<string, readonly Host[]>,
): Endpoints {
  return mapEndpoints(endpoints, each =>
    withVerdict(each, checkOf(hosts.get(each.address))?.verdict, cluster),
  );
}

function levelsOf({ cluster, endpoints: listed, hosts }: Leaf): Level[] {
  const { panicThreshold } = cluster;
  const endpoints = withChecks(cluster, listed, hosts);
  return panicThreshold === undefined
    ? endpoints.priorities.map(localities => ({ localities, headroom: Infinity }))
    : planLevels(endpoints, cluster);
}

/** Gives a priority as much of `left` as it can take, and returns how much that is. */
function fill(leaf: Leaf, level: Level, left: number): number {
  const all = poolsOf(leaf, level);
  const pools = all.filter(({ up }) => up.length > 0);
  if (pools.length === 0 || left <= 1e-9) return 0;
  const up = sum(pools, pool => pool.up.length);
  const size = sum(all, pool => pool.size);
  const taken = Math.min(capacity(level.headroom, up, size), left);
  const total = sum(pools, pool => pool.weight);
  for (const pool of pools) {
    const unit = (taken * pool.weight) / total / sum(pool.up, each => each.weight);
    for (const { endpoint, weight } of pool.up) leaf.shares.set(endpoint.address, unit * weight);
  }
  return taken;
}

function poolsOf(leaf: Leaf, { localities, byZone }: Level): Pool[] {
  const weighted =
    byZone || leaf.cluster.policy.byLocality ? localities.filter(l => l.weight > 0) : [];
  if (weighted.length === 0) return [poolOf(leaf, localities)];
  return weighted.map(locality => {
    const { size, up } = poolOf(leaf, [locality]);
    const weight = locality.weight * capacity(locality.headroom || Infinity, up.length, size);
    return { weight, size, up };
  });
}

function poolOf({ cluster, hosts }: Leaf, localities: readonly Locality[]): Pool {
  const { name, settings } = innermost(cluster.policy);
  const { endpointWeights, localityWeights, shuffle } = (settings ?? {}) as Record<string, unknown>;
  const draws = name === 'ring_hash' || name === 'maglev' || (name === 'pick_first' && !!shuffle);
  const combines = draws && localityWeights !== false && localities.some(l => l.weight > 0);
  const usable = localities.flatMap(locality => {
    const scale = combines ? locality.weight / sum(locality.endpoints, e => e.weight) : 1;
    return locality.endpoints.filter(isUsable).map(endpoint => ({
      endpoint,
      weight: (draws || endpointWeights ? endpoint.weight * scale : 1) || Number.EPSILON,
    }));
  });
  const held = (endpoint: Endpoint): readonly Host[] => hosts.get(endpoint.address) ?? [];
  let up = usable.filter(({ endpoint }) => !isDown(held(endpoint)));
  if (name === 'pick_first') {
    const chosen = up.filter(({ endpoint }) => held(endpoint).some(h => h.state === 'ready'));
    if (chosen.length > 0) up = chosen;
    else if (!shuffle) up = up.slice(0, 1);
  }
  // What pick_first passes over is not thereby down.
  return { weight: 1, size: name === 'pick_first' && up.length ? up.length : usable.length, up };
}

function isDown(hosts: readonly Host[]): boolean {
  return hosts.length > 0 && hosts.every(({ state }) => state === 'failed');
}

/** Over many clients, subsets leave each endpoint the share that the child policy gives it. */
function innermost(policy: PolicyConfig): PolicyConfig {
  if (policy.name !== 'random_subsetting') return policy;
  return innermost((policy.settings as { child: PolicyConfig }).child);
}

function sum<T>(items: readonly T[], valueOf: (item: T) => number): number {
  return items.reduce((total, item) => total + valueOf(item), 0);
}
