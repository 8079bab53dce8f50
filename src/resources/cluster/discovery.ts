// Where a cluster's endpoints come from.
import * as wire from '../../wire/config';
import { validateConfigSource } from '../config-source';
import type { Discovery } from '../model/clusters';
import type { Validation } from '../validation';
import { validateOtherDiscovery } from './other-discovery';

const { DiscoveryType } = wire.cluster.Cluster;

export function validateDiscovery(message: wire.Cluster, check: Validation): Discovery {
  if (!message.clusterType && message.type === DiscoveryType.EDS)
    return validateEds(message, check);
  return validateOtherDiscovery(message, check);
}

function validateEds(message: wire.Cluster, check: Validation): Discovery {
  const { name, edsClusterConfig: eds } = message;
  if (message.loadAssignment) check.skip('load_assignment');
  const source = validateConfigSource('eds_cluster_config.eds_config', eds?.edsConfig, check);
  const field = 'eds_cluster_config.service_name';
  // An xdstp name includes its resource type, so it cannot also name the endpoints (gRFC A47).
  if (name.startsWith('xdstp:') && !eds?.serviceName) {
    check.reject(field, 'is required for an xdstp cluster');
  }
  return { kind: 'eds', name: check.name(field, eds?.serviceName || name), source };
}
