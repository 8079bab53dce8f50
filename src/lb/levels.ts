// How calls are shared among priorities and localities. These functions are pure, so that the
// engine and the reports on it come to the same answers.
import { localityKey, totalWeight } from '../resources/cluster/endpoints';
import type {
  Callers,
  Cluster,
  Endpoint,
  Endpoints,
  Health,
  Locality,
  ZoneAwareness,
} from '../resources/model/clusters';
import type { Host } from './host';

/** The hosts of one priority level. */
interface Level {
  readonly localities: readonly (Locality & { readonly headroom?: number })[];
  /** The share of all calls that it can take while all its hosts are up. It may be above 1. */
  readonly headroom: number;
  /** Whether a locality is chosen by weight first, though the policy does not ask for that. */
  readonly byZone?: boolean;
}

export interface LevelPlan extends Level {
  readonly groups: readonly GroupPlan[];
  /** Whether hosts count towards its capacity by their weights. */
  readonly weighsHealth: boolean;
}

/** The localities whose hosts one policy picks among: a single one, or all of a priority's. */
export interface GroupPlan {
  /** The locality's key, or else empty. */
  readonly key: string;
  readonly localities: Locality[];
  readonly fullWeight: number;
  /** It keeps its full weight while this times its share of hosts that are up is 1 or more. */
  readonly headroom: number;
}

interface CountedGroup {
  readonly hosts: readonly Pick<Host, 'weight' | 'state'>[];
  /** How many of its hosts have not failed. */
  readonly up: number;
}

const HEALTHY: readonly Health[] = ['HEALTHY', 'UNKNOWN'];
const DEGRADED: readonly Health[] = ['DEGRADED'];
const UNHEALTHY: readonly Health[] = ['UNHEALTHY', 'TIMEOUT'];
/** Draining endpoints are leaving on purpose, and count neither way. */
const COUNTED = [...HEALTHY, ...DEGRADED, ...UNHEALTHY];

/** Lays a cluster's endpoints out in levels, most preferred first. */
export function planLevels(endpoints: Endpoints, cluster: Cluster): LevelPlan[] {
  const { priorities, weighsHealth = false } = endpoints;
  const levels: Level[] =
    cluster.panicThreshold === undefined
      ? priorities.map(localities => ({ localities, headroom: Infinity }))
      : levelsByHealth(endpoints, cluster);
  return levels.map(({ localities, headroom, byZone = cluster.policy.byLocality }) => ({
    localities,
    headroom,
    weighsHealth,
    groups: planGroups(localities, byZone),
  }));
}

/** Where localities are weighed, one with no weight is left out, unless none has any. */
function planGroups(localities: Level['localities'], byLocality: boolean): GroupPlan[] {
  const groups = new Map<string, GroupPlan>();
  for (const locality of byLocality ? localities.filter(({ weight }) => weight > 0) : []) {
    const key = localityKey(locality) || 'unnamed';
    if (groups.get(key)?.localities.push(locality)) continue;
    const headroom = locality.headroom || Infinity;
    groups.set(key, { key, localities: [locality], fullWeight: locality.weight, headroom });
  }
  if (groups.size > 0) return [...groups.values()];
  return [{ key: '', localities: [...localities], fullWeight: 1, headroom: Infinity }];
}

/** A group's weight within its level, while `up` of its `hosts` have not failed. */
export function groupWeight(
  { fullWeight, headroom }: Pick<GroupPlan, 'fullWeight' | 'headroom'>,
  up: number,
  hosts: number,
): number {
  return fullWeight * capacity(headroom, up, hosts);
}

/** The share of all calls that a level can take, from 0 to 1. */
export function levelCapacity(
  { headroom, weighsHealth }: Pick<LevelPlan, 'headroom' | 'weighsHealth'>,
  groups: readonly CountedGroup[],
): number {
  let up = 0;
  let all = 0;
  for (const { hosts, up: count } of groups) {
    up += weighsHealth ? totalWeight(hosts.filter(({ state }) => state !== 'failed')) : count;
    all += weighsHealth ? totalWeight(hosts) : hosts.length;
  }
  return capacity(headroom, up, all);
}

/** With endless headroom it is 1, whatever is up. */
function capacity(headroom: number, up: number, hosts: number): number {
  return headroom === Infinity ? 1 : Math.min((headroom * up) / (hosts || 1), 1);
}

/**
 * Fills levels in order until they carry every call, and asks nothing of those after that.
 * `capacityOf` gives undefined for one that is to be passed over.
 */
export function spill<L extends object>(
  levels: readonly L[],
  capacityOf: (level: L) => number | undefined,
): { used: (L & { weight: number })[]; isEnough: boolean } {
  const used = [];
  let left = 1;
  for (const level of levels) {
    const room = capacityOf(level);
    if (room === undefined) continue;
    // A literal that begins with a spread would cost every balancer a hidden class of its own.
    used.push({ weight: Math.min(room, left), ...level });
    // Shares that should add up to 1 may miss it by a rounding.
    if ((left -= room) <= 1e-9) return { used, isEnough: true };
  }
  return { used, isEnough: false };
}

/**
 * A priority is in panic if too few of its hosts are available, and all the priorities together
 * cannot carry every call. Each list has a share for each priority: of its hosts, and of its load.
 */
export function findPanics(
  hostShares: readonly number[],
  loadShares: readonly number[],
  { overprovisioning }: Endpoints,
  { panicThreshold = 0 }: Cluster,
): boolean[] {
  const isShort = loadShares.reduce((sum, each) => sum + overprovisioning * each, 0) < 1;
  return hostShares.map(each => isShort && each < panicThreshold);
}

/** Envoy's levels are the healthy endpoints of each priority, and then the degraded ones of each. */
function levelsByHealth(endpoints: Endpoints, cluster: Cluster): Level[] {
  const { priorities, overprovisioning, weighsHealth = false, callers } = endpoints;
  const { zoneAware } = cluster.policy;
  const headroomOf = (localities: readonly Locality[], states: readonly Health[]): number =>
    overprovisioning * share(localities, states, weighsHealth);
  const levelOf = (localities: readonly Locality[], states: readonly Health[]): Level => ({
    headroom: headroomOf(localities, states),
    localities: localities.map(locality => ({
      ...using(locality, states),
      headroom: overprovisioning * share([locality], states),
    })),
  });

  const available = [...HEALTHY, ...DEGRADED];
  const sharesBy = (byWeight: boolean) => priorities.map(each => share(each, available, byWeight));
  const panics = findPanics(sharesBy(false), sharesBy(weighsHealth), endpoints, cluster);
  // With nowhere better to go, priorities share calls by their size.
  const allPanic = panics.every(Boolean);
  const total = count(priorities.flat(), COUNTED);

  const first = priorities.map((localities, index): Level => {
    const headroom = allPanic
      ? count(localities, COUNTED) / total
      : headroomOf(localities, available);
    if (!panics[index] || !(headroom > 0)) {
      const level = levelOf(localities, HEALTHY);
      return index === 0 && zoneAware && callers ? byZone(level, callers, zoneAware) : level;
    }
    // So many are marked unhealthy that the marks are doubted, and localities' weights with them.
    const used = zoneAware?.failsOnPanic ? [] : COUNTED;
    return { headroom, localities: localities.map(each => ({ ...using(each, used), weight: 0 })) };
  });
  const degraded = priorities.filter((each, i) => !panics[i] && count(each, DEGRADED) > 0);
  return first.concat(degraded.map(localities => levelOf(localities, DEGRADED)));
}

function byZone(level: Level, callers: Callers, zoneAware: ZoneAwareness): Level {
  const weights = zoneWeights(level.localities, callers, zoneAware);
  if (!weights) return level;
  const localities = level.localities.map(locality => ({
    ...locality,
    weight: weights.get(localityKey(locality)) ?? 0,
    // The weights leave out the unhealthy already, so only those that fail later count against one.
    headroom: 1,
  }));
  return { headroom: level.headroom, localities, byZone: true };
}

/** Makes the endpoints in `states` usable, and keeps no others but those that sessions may need. */
function using(locality: Locality, states: readonly Health[]): Locality {
  const endpoints = locality.endpoints.flatMap((endpoint): Endpoint[] => {
    if (endpoint.health === 'DRAINING') return states === DEGRADED ? [] : [endpoint];
    if (!states.includes(endpoint.health)) return [];
    return [HEALTHY.includes(endpoint.health) ? endpoint : { ...endpoint, health: 'UNKNOWN' }];
  });
  return { ...locality, endpoints };
}

function share(of: readonly Locality[], states: readonly Health[], byWeight = false): number {
  return count(of, states, byWeight) / (count(of, COUNTED, byWeight) || 1);
}

function count(of: readonly Locality[], states: readonly Health[], byWeight = false): number {
  const found = of.flatMap(({ endpoints }) => endpoints.filter(e => states.includes(e.health)));
  return byWeight ? totalWeight(found) : found.length;
}

/** A locality with only this weight is used when no other can be reached. */
const LAST_RESORT = 1e-12;

/**
 * Zone-aware routing keeps callers to their own locality as far as even load on endpoints allows.
 * This gives each locality's weight by its key, or undefined where Envoy would pool them.
 */
function zoneWeights(
  localities: readonly Locality[],
  { ownLocality: own, localities: fleet }: Callers,
  { share, minClusterSize, forcedFrom, byWeight }: ZoneAwareness,
): Map<string, number> | undefined {
  const healthy = (each: readonly Locality[]): number => count(each, HEALTHY);
  const isOwn = (locality: Locality): boolean => localityKey(locality) === own;
  const supply = sharesOf(localities, byWeight);
  const demand = sharesOf(fleet, byWeight);
  const isListed = fleet.some(locality => isOwn(locality) && locality.endpoints.length > 0);
  if (supply.size < 2 || healthy(localities) < minClusterSize || !isListed) return undefined;
  if (demand.size < 2 && forcedFrom === undefined) return undefined;

  const offered = supply.get(own) ?? 0;
  const isForced = forcedFrom !== undefined && healthy(localities.filter(isOwn)) >= forcedFrom;
  const kept = offered && (isForced ? 1 : Math.min(offered / (demand.get(own) ?? 0), 1));
  // The rest go where there is more supply than the callers there will use.
  const spareIn = (key: string): number =>
    Math.max((supply.get(key) ?? 0) - (demand.get(key) ?? 0), 0);
  const spare = [...supply.keys()].reduce((sum, key) => sum + (key === own ? 0 : spareIn(key)), 0);
  if (kept < 1 && spare === 0) return undefined;

  const pooled = sharesOf(localities, true);
  const weights = new Map<string, number>();
  for (const key of supply.keys()) {
    const routed = key === own ? kept : spare && ((1 - kept) * spareIn(key)) / spare;
    weights.set(key, share * routed + (1 - share) * (pooled.get(key) ?? 0) || LAST_RESORT);
  }
  return weights;
}

/** Each locality's share of the healthy endpoints. */
function sharesOf(localities: readonly Locality[], byWeight: boolean): Map<string, number> {
  const sizes = new Map<string, number>();
  let total = 0;
  for (const locality of localities) {
    const size = count([locality], HEALTHY, byWeight);
    const key = localityKey(locality);
    sizes.set(key, (sizes.get(key) ?? 0) + size);
    total += size;
  }
  return new Map([...sizes].map(([key, size]) => [key, size / (total || 1)]));
}
