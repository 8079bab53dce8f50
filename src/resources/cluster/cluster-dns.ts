// How a DNS cluster's names are resolved, whether its own fields say so or a DnsCluster does.
import { isIP } from 'node:net';
import * as wire from '../../wire/config';
import { envoy } from '../../wire/generated/dns';
import { typeNameOf } from '../../wire/scalars';
import { parseAddress, validateAddress } from '../address';
import type { DnsDiscovery, DnsResolver, Endpoint, Endpoints } from '../model/clusters';
import { wrongType } from '../type-url';
import { NONE, type Validation } from '../validation';
import { mapEndpoints } from './endpoints';

const { DnsCluster } = envoy.extensions.clusters.dns.v3;
const { CaresDnsResolverConfig } = envoy.extensions.network.dns_resolver.cares.v3;

/** A cluster's own fields are read as if they were in a DnsCluster. */
type Message = Omit<envoy.extensions.clusters.dns.v3.DnsCluster, 'dnsLookupFamily'> & {
  readonly dnsLookupFamily: number;
};
type ResolverMessage =
  Partial<envoy.extensions.network.dns_resolver.cares.v3.CaresDnsResolverConfig>;
type Settings = Omit<DnsDiscovery, 'endpoints'>;

const REFRESH_MS = 5000;
const MIN_REFRESH_MS = 100;
/** By the number of a cluster's `dns_lookup_family`. */
const FAMILIES = ['prefer_v6', 'v4', 'v6', 'prefer_v4', 'all'] as const;
const RESOLVERS = 'envoy.extensions.network.dns_resolver';
const CARES = `${RESOLVERS}.cares.v3.CaresDnsResolverConfig`;
/** These ask the system, and their settings only tune how. */
const SYSTEM_RESOLVERS = [
  `${RESOLVERS}.getaddrinfo.v3.GetAddrInfoDnsResolverConfig`,
  `${RESOLVERS}.apple.v3.AppleDnsResolverConfig`,
];

/** For the types `STRICT_DNS` and `LOGICAL_DNS`. */
export function validateDnsFields(
  endpoints: Endpoints,
  message: wire.Cluster,
  check: Validation,
): DnsDiscovery {
  const isLogical = message.type === wire.cluster.Cluster.DiscoveryType.LOGICAL_DNS;
  const { dnsResolutionConfig: config, dnsResolvers } = message;
  const untyped = (): DnsResolver =>
    config
      ? check.within('dns_resolution_config', () => validateServers('resolvers', config, check))
      : validateServers('dns_resolvers', { resolvers: dnsResolvers }, check);
  const fields = { ...message, allAddressesInSingleEndpoint: isLogical };
  return withEndpoints(validateSettings(fields, untyped, check), endpoints, check);
}

export function validateDnsCluster(
  endpoints: Endpoints,
  field: string,
  bytes: Uint8Array,
  check: Validation,
): DnsDiscovery {
  const settings = check.within(field, () => {
    const message = check.decode(DnsCluster, bytes);
    // Its enum has one more value at the front, which means the same as the next.
    const dnsLookupFamily = message.dnsLookupFamily && message.dnsLookupFamily - 1;
    const system = (): DnsResolver => validateServers('', {}, check);
    return validateSettings({ ...message, dnsLookupFamily }, system, check);
  });
  return withEndpoints(settings, endpoints, check);
}

function validateSettings(
  message: Message,
  untyped: () => DnsResolver,
  check: Validation,
): Settings {
  const { dnsLookupFamily: number, typedDnsResolverConfig: typed } = message;
  const family = FAMILIES[number] ?? check.reject('dns_lookup_family', 'is unknown');
  const interval = (field: string, duration: Message['dnsJitter'], fallback: number): number =>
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

function withEndpoints(settings: Settings, endpoints: Endpoints, check: Validation): DnsDiscovery {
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
