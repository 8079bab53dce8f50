// Zone-aware routing: callers keep to their own locality as far as even load on endpoints allows.
import { isUsable, localityKey, totalWeight } from '../resources/cluster/endpoints';
import type { Callers, Locality, ZoneAwareness } from '../resources/model/clusters';

/** A locality with only this weight is used when no other can be reached. */
const LAST_RESORT = 1e-12;

/**
 * Each locality's weight, by its key, among the healthy endpoints of the first priority. Undefined
 * where Envoy would pool them.
 */
export function zoneWeights(
  localities: readonly Locality[],
  { ownLocality: own, localities: fleet }: Callers,
  { share, minClusterSize, forcedFrom, byWeight }: ZoneAwareness,
): Map<string, number> | undefined {
  const healthy = (each: readonly Locality[]): number =>
    each.reduce((sum, { endpoints }) => sum + endpoints.filter(isUsable).length, 0);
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
    const healthy = locality.endpoints.filter(isUsable);
    const size = byWeight ? totalWeight(healthy) : healthy.length;
    const key = localityKey(locality);
    sizes.set(key, (sizes.get(key) ?? 0) + size);
    total += size;
  }
  return new Map([...sizes].map(([key, size]) => [key, size / (total || 1)]));
}
