import type { Route, WeightedCluster } from '../../resources/model/routes';
import { describeMatch } from '../../routing/describe';
import { weightsOf } from '../../routing/route-plan';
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
function clusterShares(
  clusters: readonly WeightedCluster[],
  runtime: RuntimeSnapshot | undefined,
): RouteDump['clusters'] {
  const weights = weightsOf(clusters, runtime);
  const total = weights.reduce((sum, weight) => sum + weight, 0);
  return clusters.map(({ name }, index) => ({ name, share: (weights[index] ?? 0) / total }));
}

function describeAction({ action }: Route): string {
  if (action.kind === 'forward') {
    return action.clusterHeader ? `the cluster named by the header ${action.clusterHeader}` : '';
  }
  if (action.kind === 'unsupported') return `fails the request, since ${action.problem}`;
  if (action.kind === 'nonForwarding') return 'non_forwarding_action, which only a server follows';
  return `${action.kind === 'redirect' ? 'redirect' : 'direct response'} ${action.status}`;
}
