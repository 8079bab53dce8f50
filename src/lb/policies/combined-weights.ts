import type { Locality } from '../../resources/model/clusters';
import type { Host } from '../host';

const BITS = 31n;

/**
 * For policies that pool a priority's localities: a host's share of its locality times that
 * locality's share of the priority. It is rounded in fixed point as every gRPC client rounds it
 * (gRFC A113), and unhealthy endpoints count towards the totals.
 */
export function combinedWeights(localities: readonly Locality[]): (host: Host) => number {
  const total = sumOf(localities);
  if (total === 0) return host => host.weight;
  const totals = new Map<Locality, number>();
  return ({ weight, locality }) => {
    const peers = totals.get(locality) ?? sumOf(locality.endpoints);
    totals.set(locality, peers);
    return Number((shareOf(weight, peers) * shareOf(locality.weight, total)) >> BITS) || 1;
  };
}

function shareOf(part: number, whole: number): bigint {
  return (BigInt(part) << BITS) / BigInt(whole);
}

function sumOf(items: readonly { readonly weight: number }[]): number {
  return items.reduce((sum, { weight }) => sum + weight, 0);
}
