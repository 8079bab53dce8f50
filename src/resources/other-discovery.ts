// Clusters that do not use EDS: static, DNS and aggregate.
import * as wire from '../wire/config';
import { typeNameOf } from '../wire/scalars';
import { validateEndpoints } from './endpoints';
import type { Discovery, DnsDiscovery, Endpoints } from './model/clusters';
import { wrongType } from './type-url';
import type { Validation } from './validation';

const { DiscoveryType } = wire.cluster.Cluster;
const AGGREGATE = 'envoy.extensions.clusters.aggregate.v3.ClusterConfig';
const DNS_REFRESH_MS = 5000;
const MIN_DNS_REFRESH_MS = 100;
/** By the number of `dns_lookup_family`. */
const FAMILIES = ['prefer_v6', 'v4', 'v6', 'prefer_v4', 'all'] as const;

export function validateOtherDiscovery(message: wire.Cluster, check: Validation): Discovery {
  const { type, clusterType } = message;
  if (clusterType) {
    const { typedConfig } = clusterType;
    return check.within('cluster_type.typed_config', () => validateAggregate(typedConfig, check));
  }
  switch (type) {
    case DiscoveryType.STATIC:
      return { kind: 'static', endpoints: validateAssignment(message, false, check) };
    case DiscoveryType.STRICT_DNS:
      return validateDns('strict_dns', message, check);
    case DiscoveryType.LOGICAL_DNS:
      return validateDns('logical_dns', message, check);
    default:
      check.reject('type', `is ${DiscoveryType[type] ?? type}, which is not supported`);
  }
}

function validateAggregate(any: wire.Any | null | undefined, check: Validation): Discovery {
  if (!any) check.reject('', 'is required');
  if (typeNameOf(any.type_url) !== AGGREGATE) {
    check.reject('', wrongType(any.type_url, 'but the only custom type is the aggregate'));
  }
  const { clusters } = check.decode(wire.aggregate.ClusterConfig, any.value);
  if (clusters.length === 0) check.reject('clusters', 'is empty');
  return {
    kind: 'aggregate',
    clusters: check.each('clusters', clusters, name => check.name('', name)),
  };
}

function validateDns(
  kind: DnsDiscovery['kind'],
  message: wire.Cluster,
  check: Validation,
): DnsDiscovery {
  const endpoints = validateAssignment(message, true, check);
  const localities = message.loadAssignment?.endpoints ?? [];
  if (
    kind === 'logical_dns' &&
    (localities.length > 1 || localities[0]?.lbEndpoints.length !== 1)
  ) {
    check.reject('load_assignment', 'must have one locality with one endpoint, for LOGICAL_DNS');
  }
  const { dnsLookupFamily: number, dnsRefreshRate } = message;
  const family = FAMILIES[number] ?? check.reject('dns_lookup_family', `is unknown (${number})`);
  const refreshMs = check.duration('dns_refresh_rate', dnsRefreshRate) ?? DNS_REFRESH_MS;
  return {
    kind,
    endpoints,
    // Unless told otherwise, gRPC tries both families (gRFC A61).
    family: family === 'prefer_v6' && check.context.profile === 'grpc' ? 'all' : family,
    refreshMs: Math.max(refreshMs, MIN_DNS_REFRESH_MS),
  };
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
