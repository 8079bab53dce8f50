// Where a cluster's endpoints come from: EDS, its own list, DNS, the caller, or other clusters.
import { isIP } from 'node:net';
import * as wire from '../../wire/config';
import { envoy } from '../../wire/generated/dns';
import { typeNameOf } from '../../wire/scalars';
import { parseAddress, validateAddress } from '../address';
import type { Discovery, DnsDiscovery, DnsResolver, Endpoint, Endpoints } from '../model/clusters';
import { validateConfigSource } from '../transports';
import { wrongType } from '../type-url';
import { NONE, type Validation } from '../validation';
import { mapEndpoints, noEndpoints, validateEndpoints } from './endpoints';

const { DiscoveryType } = wire.cluster.Cluster;
const { DnsCluster } = envoy.extensions.clusters.dns.v3;
const { CaresDnsResolverConfig } = envoy.extensions.network.dns_resolver.cares.v3;

/** A cluster's own DNS fields are read as if they were in a DnsCluster. */
type DnsMessage = Omit<envoy.extensions.clusters.dns.v3.DnsCluster, 'dnsLookupFamily'> & {
  readonly dnsLookupFamily: number;
};
type ResolverMessage =
  Partial<envoy.extensions.network.dns_resolver.cares.v3.CaresDnsResolverConfig>;
type DnsSettings = Omit<DnsDiscovery, 'endpoints'>;

const CUSTOM = 'cluster_type.typed_config';
const AGGREGATE = 'envoy.extensions.clusters.aggregate.v3.ClusterConfig';
const DNS_CLUSTER = 'envoy.extensions.clusters.dns.v3.DnsCluster';
const REFRESH_MS = 5000;
const MIN_REFRESH_MS = 100;
/** The index is the number of a cluster's `dns_lookup_family`. */
const FAMILIES = ['prefer_v6', 'v4', 'v6', 'prefer_v4', 'all'] as const;
const RESOLVERS = 'envoy.extensions.network.dns_resolver';
const CARES = `${RESOLVERS}.cares.v3.CaresDnsResolverConfig`;
/** These ask the system, and their settings only tune how. */
const SYSTEM_RESOLVERS = [
  `${RESOLVERS}.getaddrinfo.v3.GetAddrInfoDnsResolverConfig`,
  `${RESOLVERS}.apple.v3.AppleDnsResolverConfig`,
];

export function validateDiscovery(message: wire.Cluster, check: Validation): Discovery {
  const { type, clusterType } = message;
  if (clusterType) {
    const any = clusterType.typedConfig ?? check.reject(CUSTOM, 'is required');
    if (typeNameOf(any.type_url) !== DNS_CLUSTER) {
      return check.within(CUSTOM, () => validateAggregate(any, check));
    }
    const settings = check.within(CUSTOM, () => validateDnsCluster(any.value, check));
    return withEndpoints(settings, message, check);
  }
  // gRPC has no such cluster (gRFC A37), nor any Listener that a connection is redirected to.
  if (type === DiscoveryType.ORIGINAL_DST && !check.rules.nacksUnsupported) {
    if (message.loadAssignment) check.reject('load_assignment', 'cannot be set with ORIGINAL_DST');
    const port = message.originalDstLbConfig?.upstreamPortOverride?.value;
    if (port && port > 65_535) {
      check.reject('original_dst_lb_config.upstream_port_override', `is ${port}, above 65535`);
    }
    return { kind: 'original_dst', ...(port && { port }) };
  }
  switch (type) {
    case DiscoveryType.EDS:
      return validateEds(message, check);
    case DiscoveryType.STATIC:
      return { kind: 'static', endpoints: validateAssignment(message, false, check) };
    case DiscoveryType.STRICT_DNS:
    case DiscoveryType.LOGICAL_DNS:
      return withEndpoints(validateDnsFields(message, check), message, check);
    default:
      check.refuse('type', `is ${DiscoveryType[type] ?? type}, which is not supported`);
  }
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

function validateAggregate(any: wire.Any, check: Validation): Discovery {
  if (typeNameOf(any.type_url) !== AGGREGATE) {
    check.refuse('', wrongType(any.type_url, 'but must be the aggregate or a DnsCluster'));
  }
  const { clusters } = check.decode(wire.aggregate.ClusterConfig, any.value);
  if (clusters.length === 0) check.reject('clusters', 'is empty');
  const names = check.each('clusters', clusters, name => check.name('', name));
  return { kind: 'aggregate', clusters: names };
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
    return noEndpoints(name);
  }
  if (loadAssignment.endpoints.some(locality => locality.ledsClusterLocalityConfig)) {
    check.reject('load_assignment', 'has leds_cluster_locality_config, which only EDS may have');
  }
  return check.within('load_assignment', () => validateEndpoints(loadAssignment, check, hostNames));
}

function validateDnsFields(message: wire.Cluster, check: Validation): DnsSettings {
  const { type, dnsResolutionConfig: config, dnsResolvers } = message;
  const untyped = (): DnsResolver =>
    config
      ? check.within('dns_resolution_config', () => validateServers('resolvers', config, check))
      : validateServers('dns_resolvers', { resolvers: dnsResolvers }, check);
  const allAddressesInSingleEndpoint = type === DiscoveryType.LOGICAL_DNS;
  return validateDns({ ...message, allAddressesInSingleEndpoint }, untyped, check);
}

function validateDnsCluster(bytes: Uint8Array, check: Validation): DnsSettings {
  const message = check.decode(DnsCluster, bytes);
  // Its enum has one more value at the front, which means the same as the next.
  const dnsLookupFamily = message.dnsLookupFamily && message.dnsLookupFamily - 1;
  return validateDns({ ...message, dnsLookupFamily }, () => validateServers('', {}, check), check);
}

function validateDns(
  message: DnsMessage,
  untyped: () => DnsResolver,
  check: Validation,
): DnsSettings {
  const { dnsLookupFamily: number, typedDnsResolverConfig: typed } = message;
  const family = FAMILIES[number] ?? check.reject('dns_lookup_family', 'is unknown');
  const interval = (field: string, duration: DnsMessage['dnsJitter'], fallback: number): number =>
    Math.max(check.duration(field, duration) ?? fallback, MIN_REFRESH_MS);
  const { baseInterval, maxInterval } = message.dnsFailureRefreshRate ?? {};
  const baseMs = interval('dns_failure_refresh_rate.base_interval', baseInterval, 0);
  const maxMs = interval('dns_failure_refresh_rate.max_interval', maxInterval, 10 * baseMs);
  if (maxMs < baseMs)
    check.reject('dns_failure_refresh_rate.max_interval', 'is below base_interval');
  return {
    kind: message.allAddressesInSingleEndpoint ? 'logical_dns' : 'strict_dns',
    // Unless told otherwise, gRPC tries both families (gRFC A61).
    family: family === 'prefer_v6' && check.rules.dnsTriesBothFamilies ? 'all' : family,
    refreshMs: interval('dns_refresh_rate', message.dnsRefreshRate, REFRESH_MS),
    jitterMs: check.duration('dns_jitter', message.dnsJitter) ?? 0,
    ttl: message.respectDnsTtl
      ? { minMs: interval('dns_min_refresh_rate', message.dnsMinRefreshRate, 0) }
      : undefined,
    retryMs: baseInterval ? [baseMs, maxMs] : undefined,
    resolver: typed
      ? check.within('typed_dns_resolver_config.typed_config', () =>
          validateTypedResolver(typed.typedConfig, check),
        )
      : untyped(),
  };
}

function validateTypedResolver(any: wire.Any | null | undefined, check: Validation): DnsResolver {
  if (!any) check.reject('', 'is required');
  const type = typeNameOf(any.type_url);
  if (type !== CARES && !SYSTEM_RESOLVERS.includes(type)) {
    check.lacks('', wrongType(any.type_url, 'which is not supported'));
  }
  const message = type === CARES ? check.decode(CaresDnsResolverConfig, any.value) : {};
  return validateServers('resolvers', message, check);
}

function validateServers(field: string, message: ResolverMessage, check: Validation): DnsResolver {
  const servers = check.each(field, message.resolvers ?? NONE, ({ socketAddress }) => {
    // Whichever protocol is named, a server is asked over UDP, and over TCP for a long answer.
    const protocol = wire.core.SocketAddress.Protocol.TCP;
    const address = { socketAddress: socketAddress && { ...socketAddress, protocol } };
    return validateAddress(address, false, check);
  });
  const routableOnly = message.filterUnroutableFamilies ?? false;
  if (routableOnly && servers.length > 0) check.skip('filter_unroutable_families');
  return {
    servers,
    isFallback: message.useResolversAsFallback ?? false,
    usesSearchDomains: !message.dnsResolverOptions?.noDefaultSearchDomain,
    routableOnly,
  };
}

function withEndpoints(
  settings: DnsSettings,
  message: wire.Cluster,
  check: Validation,
): DnsDiscovery {
  const endpoints = validateAssignment(message, true, check);
  const localities = endpoints.priorities.flat();
  const isSingle = localities.length === 1 && localities[0]?.endpoints.length === 1;
  if (settings.kind === 'logical_dns' && !isSingle) {
    check.reject('load_assignment', 'must have one locality with one endpoint, for LOGICAL_DNS');
  }
  // An endpoint is named for what is looked up: with its port in gRPC (gRFC A81), without in Envoy.
  const nameOf = ({ address }: Endpoint): string => {
    const place = parseAddress(address);
    if (!('host' in place) || isIP(place.host)) return '';
    return check.rules.dnsHostnameHasPort ? address : place.host;
  };
  const named = mapEndpoints(endpoints, each => ({
    ...each,
    hostname: each.hostname || nameOf(each),
  }));
  return { ...settings, endpoints: named };
}
