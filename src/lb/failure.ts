import { isUsable } from '../resources/cluster/endpoints';
import type { Cluster, Endpoints } from '../resources/model/clusters';
import { messageOf, XdsError } from '../util/errors';
import { quote } from '../util/text';
import type { Host } from './host';

/** Why a cluster can take no call. `hosts` are those that its policies pick among, out of `all`. */
export function describeFailure(
  cluster: Cluster,
  endpoints: Endpoints,
  hosts: readonly Host[],
  all: readonly Host[] = hosts,
): XdsError {
  const subject = `Cluster ${quote(cluster.name)}`;
  const failing = all.filter(({ failingChecks }) => failingChecks);
  const [sick] = failing;
  const checks = sick
    ? `health checks failed for ${failing.length} of ${all.length}. ${sick.address}: ${sick.check?.failure}`
    : '';
  const host = hosts.find(({ state, ejection }) => state === 'failed' && !ejection) ?? hosts[0];
  if (host && hosts.every(({ ejection }) => ejection)) {
    const which = hosts.length > 1 ? `all ${hosts.length} of its endpoints` : 'its only endpoint';
    const problem = `${subject} has ejected ${which}. ${host.address}: ${host.ejection}`;
    return new XdsError('NO_HEALTHY_ENDPOINTS', problem);
  }
  if (host) {
    const which = hosts.length > 1 ? `any of its ${hosts.length} endpoints` : 'its endpoint';
    const { address, failure } = host;
    const code = failure instanceof XdsError ? failure.code : 'ENDPOINTS_UNREACHABLE';
    const verb = failure instanceof XdsError ? 'connect securely' : 'connect';
    const problem = `${subject} cannot ${verb} to ${which}. ${address}: ${messageOf(failure)}`;
    return new XdsError(code, sick ? `${problem}; and ${checks}` : problem);
  }
  if (sick)
    return new XdsError('NO_HEALTHY_ENDPOINTS', `${subject} has no healthy endpoints: ${checks}`);
  const list =
    cluster.discovery.kind === 'eds'
      ? `ClusterLoadAssignment ${quote(endpoints.name)}`
      : 'its load_assignment';
  const listed = endpoints.priorities.flat().flatMap(locality => locality.endpoints);
  if (listed.length === 0) {
    return new XdsError('NO_ENDPOINTS', `${subject} has no endpoints: ${list} lists none`);
  }
  if (cluster.policy.zoneAware?.failsOnPanic && listed.some(isUsable)) {
    const problem = `${subject} is below healthy_panic_threshold, and has fail_traffic_on_panic`;
    return new XdsError('NO_HEALTHY_ENDPOINTS', problem);
  }
  const marks = [...new Set(listed.map(({ health }) => health))].join(' or ');
  const problem = `${subject} has no healthy endpoints: ${list} marks all ${listed.length} ${marks}`;
  return new XdsError('NO_HEALTHY_ENDPOINTS', problem);
}
