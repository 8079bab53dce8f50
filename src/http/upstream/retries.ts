import type { ClusterServices } from '../../lb/services';
import type { Cluster } from '../../resources/model/clusters';

const MAX_RETRIES = 3;

/** Counts a retry against its cluster's limit, across the whole client. Unset if it is reached. */
export function reserveRetry(
  cluster: Cluster,
  services: ClusterServices,
): (() => void) | undefined {
  const share = services.join({ ...cluster, loadReporting: undefined });
  const { requests } = share;
  const { retryBudget: budget, maxRetries = MAX_RETRIES } = cluster.http ?? {};
  const limit = budget
    ? Math.max(Math.floor(budget.share * (requests.active + requests.pending)), budget.minimum)
    : maxRetries;
  if (requests.retries >= limit) return void share.close();
  requests.retries++;
  let held = true;
  return () => {
    if (!held) return;
    held = false;
    requests.retries--;
    share.close();
  };
}
