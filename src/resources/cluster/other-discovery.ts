// Clusters that do not use EDS: static, DNS and aggregate.
import * as wire from '../../wire/config';
import { typeNameOf } from '../../wire/scalars';
import type { Discovery, Endpoints } from '../model/clusters';
import { wrongType } from '../type-url';
import type { Validation } from '../validation';
import { validateDnsCluster, validateDnsFields } from './cluster-dns';
import { validateEndpoints } from './endpoints';

const { DiscoveryType } = wire.cluster.Cluster;
const AGGREGATE = 'envoy.extensions.clusters.aggregate.v3.ClusterConfig';
const CUSTOM = 'cluster_type.typed_config';
const DNS_CLUSTER = 'envoy.extensions.clusters.dns.v3.DnsCluster';

export function validateOtherDiscovery(message: wire.Cluster, check: Validation): Discovery {
  const { type, clusterType } = message;
  if (clusterType) {
    const any = clusterType.typedConfig ?? check.reject(CUSTOM, 'is required');
    return validateCustom(message, any, check);
  }
  switch (type) {
    case DiscoveryType.STATIC:
      return { kind: 'static', endpoints: validateAssignment(message, false, check) };
    case DiscoveryType.STRICT_DNS:
    case DiscoveryType.LOGICAL_DNS:
      return validateDnsFields(validateAssignment(message, true, check), message, check);
    default:
      check.reject('type', `is ${DiscoveryType[type] ?? type}, which is not supported`);
  }
}

function validateCustom(message: wire.Cluster, any: wire.Any, check: Validation): Discovery {
  const type = typeNameOf(any.type_url);
  if (type === DNS_CLUSTER) {
    return validateDnsCluster(validateAssignment(message, true, check), CUSTOM, any.value, check);
  }
  return check.within(CUSTOM, () => {
    if (type !== AGGREGATE) {
      check.reject('', wrongType(any.type_url, 'but must be the aggregate or a DnsCluster'));
    }
    const { clusters } = check.decode(wire.aggregate.ClusterConfig, any.value);
    if (clusters.length === 0) check.reject('clusters', 'is empty');
    return {
      kind: 'aggregate',
      clusters: check.each('clusters', clusters, name => check.name('', name)),
    };
  });
}

function validateAssignment(
  { name, loadAssignment, edsClusterConfig }: wire.Cluster,
  hostNames: boolean,
  check: Validation,
): Endpoints {
  if (!loadAssignment) {
    // STATIC is the default, so this is what a forgotten `type` looks like.
    if (edsClusterConfig) check.reject('type', 'must be EDS, since eds_cluster_config is set');
    if (hostNames) check.reject('load_assignment', 'is required');
    return { name, priorities: [], drops: [], overprovisioning: 1 };
  }
  if (loadAssignment.endpoints.some(locality => locality.ledsClusterLocalityConfig)) {
    check.reject('load_assignment', 'has leds_cluster_locality_config, which only EDS may have');
  }
  return check.within('load_assignment', () => validateEndpoints(loadAssignment, check, hostNames));
}
