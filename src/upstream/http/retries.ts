import { retryLimit } from '../../lb/retries';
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
  const share = services.join({ ...cluster, loadReporting: undefined });
  const { requests } = share;
  // The default guards servers against a storm of retries, so it spares those that add no load.
  const limit = retryLimit(cluster, requests) ?? (reachedServer ? MAX_RETRIES : Infinity);
  if (requests.retries >= limit) {
    share.close();
    const field = cluster.http?.retryBudget ? 'retry_budget' : 'max_retries';
    return `the cluster's ${field} allows ${limit} at a time`;
  }
  const places = limit === Infinity ? 0 : 1;
  requests.retries += places;
  let held = true;
  return () => {
    if (!held) return;
    held = false;
    requests.retries -= places;
    share.close();
  };
}
