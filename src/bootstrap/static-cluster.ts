// A management server that is one of an Envoy bootstrap's static clusters.
import { isIP } from 'node:net';
import { createFilterTable } from '../filters';
import { policies } from '../lb/policies';
import { parseAddress } from '../resources/address';
import { autoNameOf, readHttpOptions, validateSettings } from '../resources/cluster/cluster-http';
import { validateDiscovery } from '../resources/cluster/discovery';
import type { Endpoint } from '../resources/model/clusters';
import type { ServerFeatures } from '../resources/model/config-source';
import type { Http2Keepalive } from '../resources/model/connections';
import type { UpstreamTls } from '../resources/model/tls';
import { RULES } from '../resources/profile';
import type { TlsScope } from '../resources/tls/secrets';
import { UPSTREAM_TLS, validateUpstreamTls } from '../resources/tls/tls';
import { wrongType } from '../resources/type-url';
import { Validation } from '../resources/validation';
import type { ChannelCredentialsConfig, ServerConfig } from '../rpc/server-config';
import { MAX_TIMEOUT_MS } from '../util/clock';
import { listSome, printable, quote } from '../util/text';
import * as wire from '../wire/config';
import { typeNameOf } from '../wire/scalars';
import type { EnvoyConfig } from './config';

export type StaticResources = Pick<
  EnvoyConfig,
  'staticClusters' | 'staticSecrets' | 'injectedHeaders' | 'unreadable'
>;

const PLAINTEXT = 'envoy.extensions.transport_sockets.raw_buffer.v3.RawBuffer';
const UNSUPPORTED = 'is not supported for a management server';
const AUTHORITY = /^(?:[\w.~-]{1,255}|\[[\da-f:.]{2,45}\])(?::\d{1,5})?$/i;
const { STATIC, STRICT_DNS, LOGICAL_DNS } = wire.cluster.Cluster.DiscoveryType;

function problemWith(
  label: string,
  name: string,
  resources: StaticResources | undefined,
): string | undefined {
  return resources?.unreadable.find(each => each.label === label && each.name === name)?.problem;
}

/** The authority of calls to a cluster. Envoy sends its name, but not every name can be one. */
export function authorityOf(given: string, ...candidates: string[]): string {
  if (given && !AUTHORITY.test(given)) {
    throw new Error('envoy_grpc.authority must be a host, with or without a port');
  }
  return given || (candidates.find(text => AUTHORITY.test(text)) ?? 'localhost');
}

export function resolveCluster(
  { cluster: name, authority }: { readonly cluster: string; readonly authority: string },
  resources: StaticResources | undefined,
  features: ServerFeatures,
): Pick<ServerConfig, 'uri' | 'credentials' | 'cluster' | 'channelOptions'> {
  const bytes = resources?.staticClusters.get(name);
  if (!bytes) {
    const problem = problemWith('Cluster', name, resources);
    if (problem) throw new Error(`the static cluster ${quote(name)} is invalid: ${problem}`);
    const known = listSome([...(resources?.staticClusters.keys() ?? [])], quote) || 'none';
    throw new Error(`${quote(name)} is not a static cluster of the bootstrap, which has ${known}`);
  }
  const check: Validation = new Validation({
    rules: RULES.envoy,
    features,
    server: 0,
    tls: {},
    policies,
    filters: { ...createFilterTable(), get: () => undefined },
  });
  return check.within(`static_resources.clusters[${quote(name)}]`, () => {
    const message = check.decode(wire.cluster.Cluster, bytes);
    // Any other kind would need a management server in order to find one.
    const isDirect =
      message.clusterType ?? [STATIC, STRICT_DNS, LOGICAL_DNS].includes(message.type);
    const discovery = isDirect ? validateDiscovery(message, check) : undefined;
    if (!discovery || !('endpoints' in discovery)) {
      check.reject('type', 'must be STATIC, STRICT_DNS or LOGICAL_DNS for a management server');
    }
    if (check.unsupported) throw new Error(check.unsupported);
    if ('resolver' in discovery && discovery.resolver.servers.length > 0) {
      check.reject('', `names its own DNS resolvers, which ${UNSUPPORTED}`);
    }
    const endpoints = discovery.endpoints.priorities
      .flat()
      .flatMap(locality => locality.endpoints)
      .filter(({ health }) => ['UNKNOWN', 'HEALTHY', 'DEGRADED'].includes(health));
    const addresses = endpoints.flatMap(each => [each.address, ...each.additionalAddresses]);
    if (addresses.length === 0) check.reject('load_assignment', 'has no healthy endpoint');
    const options = readHttpOptions(message, check);
    const connection = validateSettings(message, options, undefined, check)?.connection;
    if (connection?.sourceAddresses) {
      check.reject('upstream_bind_config', UNSUPPORTED);
    }
    return {
      channelOptions: keepaliveOptions(connection?.http2Keepalive),
      uri: listSome(addresses, printable),
      credentials: readCredentials(message, options, endpoints, resources, check),
      cluster: {
        addresses,
        tcpKeepalive: connection?.tcpKeepalive,
        family: 'family' in discovery ? discovery.family : 'all',
        authority: authorityOf(authority, name, ...addresses),
      },
    };
  });
}

function keepaliveOptions(keepalive: Http2Keepalive | undefined): ServerConfig['channelOptions'] {
  if (!keepalive?.intervalMs) return undefined;
  return {
    'grpc.keepalive_time_ms': Math.min(keepalive.intervalMs, MAX_TIMEOUT_MS),
    'grpc.keepalive_timeout_ms': Math.min(keepalive.timeoutMs, MAX_TIMEOUT_MS),
  };
}

function readCredentials(
  message: wire.Cluster,
  options: ReturnType<typeof readHttpOptions>,
  endpoints: readonly Endpoint[],
  resources: StaticResources | undefined,
  check: Validation,
): ChannelCredentialsConfig {
  const { transportSocket, transportSocketMatches } = message;
  if (transportSocketMatches.length > 0) {
    check.reject('transport_socket_matches', UNSUPPORTED);
  }
  const any = transportSocket?.typedConfig;
  if (!transportSocket || typeNameOf(any?.type_url ?? '') === PLAINTEXT)
    return { type: 'insecure' };
  const autoName = autoNameOf(message, options);
  return check.within('transport_socket.typed_config', () => {
    if (!any) check.reject('', 'is required');
    if (typeNameOf(any.type_url) !== UPSTREAM_TLS) {
      check.reject('', wrongType(any.type_url, 'but must be an UpstreamTlsContext'));
    }
    const scope: TlsScope = {
      secrets: resources?.staticSecrets,
      problemWith: secret => problemWith('Secret', secret, resources),
    };
    const tls = { ...validateUpstreamTls(any.value, scope, check), autoName };
    return { type: 'tls_context', tls: settleNames(tls, endpoints, check), verifiesTarget: false };
  });
}

function hostNameOf({ hostname, address }: Endpoint): string {
  const place = parseAddress(address);
  return hostname || ('host' in place && !isIP(place.host) ? place.host : '');
}

/** Works out the name to send and the names to accept, which are the same for every endpoint. */
function settleNames(
  tls: UpstreamTls,
  endpoints: readonly Endpoint[],
  check: Validation,
): UpstreamTls {
  const hosts = new Set(
    endpoints.map(endpoint => (tls.sniFromHost && hostNameOf(endpoint)) || tls.sni),
  );
  if (hosts.size > 1) check.reject('auto_host_sni', 'needs all endpoints to have one host name');
  const [sni = ''] = hosts;
  const { roots } = tls.trust;
  if (!tls.verifiesSni) return { ...tls, sni };
  if (!sni) check.reject('sni', "is required, as the name to find in the server's certificate");
  const matcher = { kind: 'exact', value: sni, ignoreCase: false } as const;
  return {
    ...tls,
    sni,
    trust: { roots, names: [{ type: isIP(sni) ? 'IP_ADDRESS' : 'DNS', matcher }] },
  };
}
