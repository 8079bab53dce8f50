import type { Cluster } from '../resources/model/clusters';
import type { ClusterShare } from './services';

/** How many retries may be under way. Undefined if the cluster sets no limit. */
export function retryLimit(
  { http }: Cluster,
  { active, pending }: ClusterShare['requests'],
): number | undefined {
  const budget = http?.retryBudget;
  if (!budget) return http?.maxRetries;
  return Math.max(Math.floor(budget.share * (active + pending)), budget.minimum);
}
