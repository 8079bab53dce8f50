// Envoy's way of sharing calls among priorities and localities by how healthy they are.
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
import { zoneWeights } from './zones';

/** The hosts of one tier. */
export interface Level {
  readonly localities: readonly (Locality & { readonly headroom?: number })[];
  /** The share of all calls that it can take while all its hosts are up. It may be above 1. */
  readonly headroom: number;
  /** Whether a locality is chosen by weight first, though the policy does not ask for that. */
  readonly byZone?: boolean;
}

const HEALTHY: readonly Health[] = ['HEALTHY', 'UNKNOWN'];
const DEGRADED: readonly Health[] = ['DEGRADED'];
const UNHEALTHY: readonly Health[] = ['UNHEALTHY', 'TIMEOUT'];
/** Draining endpoints are leaving on purpose, and count neither way. */
const COUNTED = [...HEALTHY, ...DEGRADED, ...UNHEALTHY];

/** The healthy endpoints of each priority in order, and then the degraded ones of each. */
export function planLevels(endpoints: Endpoints, { panicThreshold = 0, policy }: Cluster): Level[] {
  const { priorities, overprovisioning, weighsHealth = false, callers } = endpoints;
  const { zoneAware } = policy;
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
  const hasEnough = sum(priorities.map(each => headroomOf(each, available))) >= 1;
  const panics = priorities.map(each => !hasEnough && share(each, available) < panicThreshold);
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

/** With the endpoints in `states` made usable, and no others but those that sessions may need. */
function using(locality: Locality, states: readonly Health[]): Locality {
  const endpoints = locality.endpoints.flatMap((endpoint): Endpoint[] => {
    if (endpoint.health === 'DRAINING') return states === DEGRADED ? [] : [endpoint];
    if (!states.includes(endpoint.health)) return [];
    return [HEALTHY.includes(endpoint.health) ? endpoint : { ...endpoint, health: 'UNKNOWN' }];
  });
  return { ...locality, endpoints };
}

function share(
  localities: readonly Locality[],
  states: readonly Health[],
  byWeight = false,
): number {
  return count(localities, states, byWeight) / (count(localities, COUNTED, byWeight) || 1);
}

function count(
  localities: readonly Locality[],
  states: readonly Health[],
  byWeight = false,
): number {
  const found = localities.flatMap(each => each.endpoints.filter(e => states.includes(e.health)));
  return byWeight ? totalWeight(found) : found.length;
}

function sum(values: readonly number[]): number {
  return values.reduce((total, value) => total + value, 0);
}
