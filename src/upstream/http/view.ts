// A cluster as the engine should see it for HTTP requests, which get Envoy's rules under any
// profile.
import type { Cluster } from '../../resources/model/clusters';
import type { ResolvedCluster } from '../../resources/model/target';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';

const CONNECT_TIMEOUT_MS = 5000;
const MAX_PENDING_REQUESTS = 1024;

/** The engine tells by identity whether a cluster has changed. */
const views = new WeakMap<Cluster, Cluster>();

export function httpView(resolved: ResolvedCluster): ResolvedCluster {
  const { name, cluster, members } = resolved;
  if (!cluster) return resolved;
  if (members) return { ...resolved, members: members.map(httpView) };
  const { http } = cluster;
  if (http?.problem) {
    const problem = `Cluster ${quote(name)} cannot take HTTP requests: ${http.problem}`;
    return { name, error: new XdsError('RESOURCE_INVALID', problem) };
  }
  const view = views.get(cluster) ?? {
    ...cluster,
    connectTimeoutMs: cluster.setsConnectTimeout ? cluster.connectTimeoutMs : CONNECT_TIMEOUT_MS,
    maxPendingRequests: http?.maxPendingRequests ?? MAX_PENDING_REQUESTS,
    outlierDetection: http?.outlierDetection,
  };
  views.set(cluster, view);
  return { ...resolved, cluster: view };
}
