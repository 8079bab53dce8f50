import type { ClusterServices } from '../../lb/services';
import type { Cluster } from '../../resources/model/clusters';

const MAX_RETRIES = 3;

/** The function that gives the place back, or the limit that leaves none. */
export type RetryPlace = (() => void) | string;

/** Counts a retry against its cluster's limit, across the whole client. */
export function reserveRetry(
  cluster: Cluster,
  reachedServer: boolean,
  services: ClusterServices,
): RetryPlace {
  const { retryBudget: budget, maxRetries } = cluster.http ?? {};
  // The default guards servers against a storm of retries, and these add nothing to their load.
  if (!reachedServer && !budget && maxRetries === undefined) return () => undefined;
  const share = services.join({ ...cluster, loadReporting: undefined });
  const { requests } = share;
  const limit = budget
    ? Math.max(Math.floor(budget.share * (requests.active + requests.pending)), budget.minimum)
    : (maxRetries ?? MAX_RETRIES);
  if (requests.retries >= limit) {
    share.close();
    return `the cluster's ${budget ? 'retry_budget' : 'max_retries'} allows ${limit} at a time`;
  }
  requests.retries++;
  let held = true;
  return () => {
    if (!held) return;
    held = false;
    requests.retries--;
    share.close();
  };
}
