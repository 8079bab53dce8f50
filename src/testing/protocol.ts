// The discovery messages of both variants, as the control plane reads and writes them.
import { toJson } from 'protobufjs/ext/protojson.js';
import { root } from '../wire/json';
import { toDuration } from '../wire/load';
import type { Entry } from './resource';
import * as types from './type-urls';

export type Variant = 'GRPC' | 'DELTA_GRPC';
export type ApiType = Variant | 'REST';

export interface ErrorDetail {
  readonly code: number;
  readonly message: string;
}

/** A discovery request of either variant. Fields of the other variant are empty. */
export interface ClientRequest {
  /** Which stream it came on, counting from 1; 0 for REST. */
  readonly stream: number;
  readonly apiType: ApiType;
  /** Such as `StreamAggregatedResources`, `DeltaClusters` or `/v3/discovery:routes`. */
  readonly method: string;
  readonly typeUrl: string;
  /** The node in camelCase proto-JSON, if this request carried it. */
  readonly node?: Readonly<Record<string, unknown>>;
  readonly nonce: string;
  /** Set on a NACK. */
  readonly errorDetail?: ErrorDetail;
  /** State of the World: the last version that the client accepted. */
  readonly version: string;
  /** State of the World: every name that the client wants. */
  readonly names: readonly string[];
  readonly subscribe: readonly string[];
  readonly unsubscribe: readonly string[];
  readonly initialVersions: Readonly<Record<string, string>>;
}

/** A client's answer to one response: an ACK, or with `errorDetail` a NACK. */
export interface ClientReply {
  readonly stream: number;
  readonly typeUrl: string;
  readonly errorDetail?: ErrorDetail;
}

export interface Response {
  readonly entries: readonly Entry[];
  readonly removed?: readonly string[];
  /** Hosts that were asked for on demand and do not exist, which are sent without bodies. */
  readonly unknown?: readonly string[];
  /** Sends names, versions and TTLs without bodies. */
  readonly heartbeat?: boolean;
}

interface WireRequest {
  typeUrl: string;
  node: object | null;
  responseNonce: string;
  errorDetail: ErrorDetail | null;
  versionInfo?: string;
  resourceNames?: string[];
  resourceNamesSubscribe?: string[];
  resourceNamesUnsubscribe?: string[];
  initialResourceVersions?: Record<string, string>;
}

const discovery = (name: string) => root.lookupType(`envoy.service.discovery.v3.${name}`);
const Wrapper = discovery('Resource');

/** A node in camelCase proto-JSON. */
export const nodeJson = (node: object): Record<string, unknown> =>
  toJson(root.lookupType('envoy.config.core.v3.Node'), node) as Record<string, unknown>;

/** Throws if the bytes are no request, or ask for a type that `service` does not carry. */
export function decodeRequest(
  origin: Pick<ClientRequest, 'stream' | 'apiType' | 'method'>,
  bytes: Uint8Array,
  service?: Service,
): ClientRequest {
  const type = origin.apiType === 'DELTA_GRPC' ? 'DeltaDiscoveryRequest' : 'DiscoveryRequest';
  const request = discovery(type).decode(bytes) as unknown as WireRequest;
  const { node, errorDetail } = request;
  return {
    ...origin,
    typeUrl: service ? typeFor(service, request.typeUrl) : request.typeUrl,
    ...(node && { node: nodeJson(node) }),
    nonce: request.responseNonce,
    ...(errorDetail && { errorDetail: { code: errorDetail.code, message: errorDetail.message } }),
    version: request.versionInfo ?? '',
    names: request.resourceNames ?? [],
    subscribe: request.resourceNamesSubscribe ?? [],
    unsubscribe: request.resourceNamesUnsubscribe ?? [],
    initialVersions: { ...request.initialResourceVersions },
  };
}

const anyOf = ({ typeUrl, bytes }: Entry): object => ({ type_url: typeUrl, value: bytes });

function wrap(entry: Entry, version: string, heartbeat = false): object {
  const { name, aliases, ttlMs } = entry;
  const ttl = ttlMs === undefined ? undefined : toDuration(Math.round(ttlMs));
  return { name, aliases, version, ttl, resource: heartbeat ? undefined : anyOf(entry) };
}

export function encodeResponse(
  apiType: Variant,
  { typeUrl, version, nonce }: { typeUrl: string; version: string; nonce: string },
  { entries, removed, unknown = [], heartbeat }: Response,
): Uint8Array {
  if (apiType === 'DELTA_GRPC') {
    const resources = entries.map(entry => wrap(entry, entry.version, heartbeat));
    for (const name of unknown) resources.push({ name, aliases: [name] });
    return discovery('DeltaDiscoveryResponse')
      .encode({ typeUrl, nonce, systemVersionInfo: version, resources, removedResources: removed })
      .finish();
  }
  const resources = entries.map(entry =>
    entry.ttlMs === undefined && !entry.enveloped
      ? anyOf(entry)
      : {
          type_url: types.WRAPPER,
          value: Wrapper.encode(wrap(entry, version, heartbeat)).finish(),
        },
  );
  const response = { typeUrl, nonce, versionInfo: version, resources };
  return discovery('DiscoveryResponse').encode(response).finish();
}

export interface Service {
  /** The full name of the gRPC service. */
  readonly name: string;
  /** Its methods are this with `Stream` or `Delta` in front. */
  readonly stem: string;
  /** The last part of `/v3/discovery:…`. The types without one have only a Delta method. */
  readonly rest?: string;
  /** What it carries; the first is meant by a request that names no type. Empty for ADS. */
  readonly typeUrls: readonly string[];
}

const row = (name: string, stem: string, rest: string | undefined, ...typeUrls: string[]) => ({
  name: `envoy.service.${name}DiscoveryService`,
  stem,
  rest,
  typeUrls,
});

export const ADS: Service = row('discovery.v3.Aggregated', 'AggregatedResources', undefined);

/** This is written out apart from the client's table, so that a mistake in either shows in a test. */
export const SERVICES: readonly Service[] = [
  row('listener.v3.Listener', 'Listeners', 'listeners', types.LISTENER),
  row('route.v3.Route', 'Routes', 'routes', types.ROUTES),
  row('route.v3.ScopedRoutes', 'ScopedRoutes', 'scoped-routes', types.SCOPE),
  row('route.v3.VirtualHost', 'VirtualHosts', undefined, types.VIRTUAL_HOST),
  row('cluster.v3.Cluster', 'Clusters', 'clusters', types.CLUSTER),
  row('endpoint.v3.Endpoint', 'Endpoints', 'endpoints', types.ENDPOINTS),
  row(
    'endpoint.v3.LocalityEndpoint',
    'LocalityEndpoints',
    undefined,
    types.LB_ENDPOINT,
    types.LB_ENDPOINT_COLLECTION,
  ),
  row('secret.v3.Secret', 'Secrets', 'secrets', types.SECRET),
  row('runtime.v3.Runtime', 'Runtime', 'runtime', types.RUNTIME),
  row('extension.v3.ExtensionConfig', 'ExtensionConfigs', 'extension_configs', types.EXTENSION),
];

/** The type that a request to this service is for. Throws if the service does not carry it. */
function typeFor({ name, typeUrls }: Service, requested: string): string {
  const typeUrl = requested || typeUrls[0];
  if (!typeUrl) throw new Error('type_url is required');
  if (typeUrls.length > 0 && !typeUrls.includes(typeUrl)) {
    throw new Error(`${name} serves only ${typeUrls.join(' and ')}`);
  }
  return typeUrl;
}
