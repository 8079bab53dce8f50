import type { Route, WeightedCluster } from '../../resources/model/routes';
import { describeMatch } from '../../routing/describe';
import type { RuntimeSnapshot } from '../../util/environment';
import type { RouteDump } from './types';

export function dumpRoute(route: Route, runtime: RuntimeSnapshot | undefined): RouteDump {
  const { name, match, action } = route;
  return {
    name,
    match: describeMatch(match),
    action: describeAction(route),
    clusters: action.kind === 'forward' ? clusterShares(action.clusters, runtime) : [],
  };
}

/** A route's clusters, with the runtime's overrides applied as a request would find them. */
export function clusterShares(
  clusters: readonly WeightedCluster[],
  runtime: RuntimeSnapshot | undefined,
): RouteDump['clusters'] {
  const overridden = clusters.map(
    ({ weight, weightKey }) => (weightKey ? runtime?.integer(weightKey) : undefined) ?? weight,
  );
  const weights = overridden.some(Boolean) ? overridden : clusters.map(({ weight }) => weight);
  const total = weights.reduce((sum, weight) => sum + weight, 0);
  return clusters.map(({ name }, index) => ({ name, share: (weights[index] ?? 0) / total }));
}

function describeAction({ action, http }: Route): string {
  if (action.kind === 'forward') {
    return action.clusterHeader ? `the cluster named by the header ${action.clusterHeader}` : '';
  }
  if (!http?.action) return `${action.field}, which fails the request`;
  return `${http.action.kind === 'redirect' ? 'redirect' : 'direct response'} ${http.action.status}`;
}
