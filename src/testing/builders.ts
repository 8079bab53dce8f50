// Each builder returns fresh, plain proto-JSON in snake_case. Its last argument replaces fields of
// that object, in either spelling; a field given as `undefined` is left out.
import { quote, snakeCase } from '../util/text';
import type { ApiType } from './protocol';
import { checkTtl, type JsonResource, type Resource } from './resource';
import * as types from './type-urls';

// eslint-disable-next-line @typescript-eslint/no-explicit-any
type Fields = Record<string, any>;

/** `host:port`, or any object that has such an `address`. */
export type Backend =
  | string
  | {
      readonly address: string;
      readonly weight?: number;
      readonly health?: 'UNKNOWN' | 'HEALTHY' | 'UNHEALTHY' | 'DRAINING' | 'TIMEOUT' | 'DEGRADED';
    };

export interface Locality {
  readonly backends: readonly Backend[];
  readonly region?: string;
  /** By default, a name that no other locality in the list has. */
  readonly zone?: string;
  readonly subZone?: string;
  /** 0, the default, is the most preferred. */
  readonly priority?: number;
  /** 1 by default; `null` leaves it unset. */
  readonly weight?: number | null;
}

/** A cluster's name, or weights by cluster name. */
export type RouteTarget = string | Readonly<Record<string, number>>;

function build<T extends Fields>(defaults: T, overrides: Fields = {}): T {
  const fields = new Map(Object.entries(defaults));
  for (const [key, value] of Object.entries(overrides)) fields.set(snakeCase(key), value);
  return Object.fromEntries([...fields].filter(([, value]) => value !== undefined)) as T;
}

export const SERVER_LISTENER_TEMPLATE = 'grpc/server?xds.resource.listening_address=%s';

const overAds = (): Fields => ({ ads: {}, resource_api_version: 'V3' });

/** The Listener, routes, cluster and endpoints, all called `name`, behind `xds:///name`. */
export function service(
  name: string,
  backends: readonly (Backend | Locality)[],
  overrides: { listener?: Fields; routes?: Fields; cluster?: Fields; endpoints?: Fields } = {},
): [listener: JsonResource, routes: JsonResource, cluster: JsonResource, endpoints: JsonResource] {
  return [
    listener(name, overrides.listener),
    routes(name, name, overrides.routes),
    cluster(name, overrides.cluster),
    endpoints(name, backends, overrides.endpoints),
  ];
}

/**
 * An API listener. `routes` names its route configuration (by default, `name`) or is one to inline;
 * `connectionManager` replaces fields of its HTTP connection manager.
 */
export function listener(
  name: string,
  overrides: Fields & { routes?: string | JsonResource; connectionManager?: Fields } = {},
): JsonResource {
  const { routes: source = name, connectionManager, ...fields } = overrides;
  const api_listener = { api_listener: build(managerOf(source), connectionManager) };
  return build({ '@type': types.LISTENER, name, api_listener }, fields);
}

/**
 * The Listener of an `XdsServer` that is bound to `address`, with one filter chain that serves
 * every call. It is named as the template of `ControlPlane.bootstrap()` names it.
 *
 * `tls` is a DownstreamTlsContext, `filters` are HTTP filters to put before the router, `routes`
 * names a route configuration or is one to inline, and `chain` replaces fields of the filter chain.
 */
export function serverListener(
  address: string,
  overrides: Fields & {
    tls?: Fields;
    filters?: readonly Fields[];
    routes?: string | JsonResource;
    connectionManager?: Fields;
    chain?: Fields;
  } = {},
): JsonResource {
  const { tls, filters = [], routes: source, connectionManager, chain, ...fields } = overrides;
  const manager = build(managerOf(source ?? serverRoutes('inbound'), filters), connectionManager);
  const defaults = {
    filters: [{ name: 'http', typed_config: manager }],
    transport_socket: tls && {
      name: 'envoy.transport_sockets.tls',
      typed_config: { '@type': types.DOWNSTREAM_TLS, ...tls },
    },
  };
  const name = SERVER_LISTENER_TEMPLATE.replace('%s', () => address);
  const socket = { address: socketAddress(address), filter_chains: [build(defaults, chain)] };
  return build({ '@type': types.LISTENER, name, ...socket }, fields);
}

/** A server's route configuration. Each route takes every call unless given a `match`. */
export function serverRoutes(
  name: string,
  list: readonly Fields[] = [{}],
  overrides?: Fields & { virtualHost?: Fields },
): JsonResource {
  const served = list.map(each =>
    build({ match: { prefix: '' }, non_forwarding_action: {} }, each),
  );
  return routes(name, served, overrides);
}

function managerOf(source: string | JsonResource, filters: readonly Fields[] = []): Fields {
  return {
    '@type': types.CONNECTION_MANAGER,
    ...(typeof source === 'string'
      ? { rds: { config_source: overAds(), route_config_name: source } }
      : { route_config: build(source, { '@type': undefined }) }),
    http_filters: [...filters, { name: 'router', typed_config: { '@type': types.ROUTER } }],
  };
}

/**
 * A route configuration with one virtual host for every domain. `to` is a list made with `route()`,
 * or where to send everything; `virtualHost` replaces fields of the virtual host.
 */
export function routes(
  name: string,
  to: RouteTarget | readonly Fields[] = name,
  overrides: Fields & { virtualHost?: Fields } = {},
): JsonResource {
  const { virtualHost, ...fields } = overrides;
  const list = Array.isArray(to) ? [...(to as Fields[])] : [route(to as RouteTarget)];
  const host = build({ name, domains: ['*'], routes: list }, virtualHost);
  return build({ '@type': types.ROUTES, name, virtual_hosts: [host] }, fields);
}

/** A route that takes every call unless given a `match`. `action` adds to its RouteAction. */
export function route(to: RouteTarget, overrides: Fields & { action?: Fields } = {}): Fields {
  const { action, ...fields } = overrides;
  const target =
    typeof to === 'string'
      ? { cluster: to }
      : {
          weighted_clusters: {
            clusters: Object.entries(to).map(([name, weight]) => ({ name, weight })),
          },
        };
  return build({ match: { prefix: '' }, route: build(target, action) }, fields);
}

/** A round-robin cluster whose endpoints have the same name and come over ADS. */
export function cluster(name: string, overrides?: Fields): JsonResource {
  const eds_cluster_config = { eds_config: overAds() };
  return build({ '@type': types.CLUSTER, name, type: 'EDS', eds_cluster_config }, overrides);
}

/** A cluster's endpoints. Backends that are listed outside any locality share the first. */
export function endpoints(
  name: string,
  members: readonly (Backend | Locality)[],
  overrides?: Fields,
): JsonResource {
  const localities = members.filter(isLocality);
  const backends = members.filter((member): member is Backend => !isLocality(member));
  if (backends.length > 0) localities.unshift({ backends });
  const listed = localities.map(localityEndpoints);
  return build({ '@type': types.ENDPOINTS, cluster_name: name, endpoints: listed }, overrides);
}

function isLocality(member: Backend | Locality): member is Locality {
  return typeof member === 'object' && 'backends' in member;
}

function localityEndpoints(locality: Locality, index: number): Fields {
  const { backends, region, zone = `zone-${index}`, subZone, priority, weight = 1 } = locality;
  return build({
    locality: build({ region, zone, sub_zone: subZone }),
    priority,
    load_balancing_weight: weight ?? undefined,
    lb_endpoints: backends.map(lbEndpoint),
  });
}

function lbEndpoint(backend: Backend): Fields {
  const { address, weight, health }: Exclude<Backend, string> =
    typeof backend === 'string' ? { address: backend } : backend;
  return build({
    endpoint: { address: socketAddress(address) },
    health_status: health,
    load_balancing_weight: weight,
  });
}

function socketAddress(address: string): Fields {
  const [, ipv6, host, port] = /^(?:\[(.+)\]|([^:]*)):(\d+)$/.exec(address) ?? [];
  if (!port) {
    throw new TypeError(`a backend's address is host:port, but got ${quote(String(address))}`);
  }
  return { socket_address: { address: ipv6 ?? host, port_value: Number(port) } };
}

/** The resource, or each of a list, with a time to live. Clients drop it unless it is renewed. */
export function withTtl(resource: Resource, ttlMs: number): Resource;
export function withTtl(resources: readonly Resource[], ttlMs: number): Resource[];
export function withTtl(
  input: Resource | readonly Resource[],
  ttlMs: number,
): Resource | Resource[] {
  checkTtl(ttlMs);
  if (Array.isArray(input)) return input.map((resource: Resource) => withTtl(resource, ttlMs));
  const resource = input as Resource;
  if (!('@type' in resource)) return { ...resource, ttlMs };
  return { ...enveloped(resource), ttl: `${(ttlMs / 1000).toFixed(3)}s` };
}

/** The resource under a name that its body does not hold, and the aliases that also reach it. */
export function withName(resource: Resource, name: string, aliases?: readonly string[]): Resource {
  const base = '@type' in resource ? enveloped(resource) : resource;
  return { ...base, name, ...(aliases && { aliases: [...aliases] }) };
}

function enveloped(resource: JsonResource): JsonResource {
  return resource['@type'] === types.WRAPPER ? resource : { '@type': types.WRAPPER, resource };
}

export interface EnvoyBootstrapOptions {
  /** `GRPC` by default. */
  apiType?: ApiType;
  /** False takes Listeners and Clusters from their own services, as REST always does. */
  ads?: boolean;
  node?: object;
}

/** An Envoy bootstrap in proto-JSON, which a test may edit. */
// eslint-disable-next-line @typescript-eslint/no-explicit-any
export type EnvoyBootstrap = Record<string, any>;

const HTTP_OPTIONS = 'envoy.extensions.upstreams.http.v3.HttpProtocolOptions';

export function envoyBootstrap(
  { path, port, restPort }: { path?: string; port: number; restPort: number },
  { apiType = 'GRPC', ads = apiType !== 'REST', node }: EnvoyBootstrapOptions,
): EnvoyBootstrap {
  if (apiType === 'REST' && ads) throw new TypeError('ADS cannot run over REST');
  if (apiType === 'REST' && !restPort) {
    throw new TypeError('REST is served only after ControlPlane.start({ rest: true })');
  }
  const api = () => ({
    api_type: apiType,
    transport_api_version: 'V3',
    ...(apiType === 'REST'
      ? { cluster_names: ['xds-rest'], refresh_delay: '0.05s', request_timeout: '10s' }
      : { grpc_services: [{ envoy_grpc: { cluster_name: 'xds' } }] }),
  });
  const source = () => (ads ? overAds() : { api_config_source: api(), resource_api_version: 'V3' });
  const overGrpc = {
    ...staticCluster('xds', path ? { pipe: { path } } : loopback(port)),
    typed_extension_protocol_options: {
      [HTTP_OPTIONS]: {
        '@type': `type.googleapis.com/${HTTP_OPTIONS}`,
        explicit_http_config: { http2_protocol_options: {} },
      },
    },
  };
  return {
    node: node ?? { id: 'test-node', cluster: 'test' },
    static_resources: {
      clusters: restPort ? [overGrpc, staticCluster('xds-rest', loopback(restPort))] : [overGrpc],
    },
    dynamic_resources: {
      ...(ads && { ads_config: api() }),
      lds_config: source(),
      cds_config: source(),
    },
  };
}

const loopback = (port: number): object => socketAddress(`127.0.0.1:${port}`);

const staticCluster = (name: string, address: object): object => ({
  name,
  type: 'STATIC',
  load_assignment: {
    cluster_name: name,
    endpoints: [{ lb_endpoints: [{ endpoint: { address } }] }],
  },
});
