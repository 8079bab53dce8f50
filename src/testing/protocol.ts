// The discovery messages of both variants, as the control plane reads and writes them.
import { toJson } from 'protobufjs/ext/protojson.js';
import { root } from '../wire/json';
import type { Entry } from './resource';
import { WRAPPER } from './type-urls';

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
const Node = root.lookupType('envoy.config.core.v3.Node');
const Wrapper = discovery('Resource');
const MESSAGES = {
  GRPC: { request: discovery('DiscoveryRequest'), response: discovery('DiscoveryResponse') },
  DELTA_GRPC: {
    request: discovery('DeltaDiscoveryRequest'),
    response: discovery('DeltaDiscoveryResponse'),
  },
};

export function decodeRequest(
  origin: Pick<ClientRequest, 'stream' | 'apiType' | 'method'>,
  bytes: Uint8Array,
): ClientRequest {
  const variant = origin.apiType === 'REST' ? 'GRPC' : origin.apiType;
  const request = MESSAGES[variant].request.decode(bytes) as unknown as WireRequest;
  const { node, errorDetail } = request;
  return {
    ...origin,
    typeUrl: request.typeUrl,
    ...(node && { node: toJson(Node, node) as Record<string, unknown> }),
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
  const wholeMs = Math.round(ttlMs ?? 0);
  const ttl = { seconds: Math.floor(wholeMs / 1000), nanos: (wholeMs % 1000) * 1e6 };
  return {
    name,
    aliases,
    version,
    resource: heartbeat ? undefined : anyOf(entry),
    ttl: ttlMs === undefined ? undefined : ttl,
  };
}

export function encodeResponse(
  apiType: Variant,
  { typeUrl, version, nonce }: { typeUrl: string; version: string; nonce: string },
  { entries, removed, unknown = [], heartbeat }: Response,
): Uint8Array {
  const { response } = MESSAGES[apiType];
  if (apiType === 'DELTA_GRPC') {
    const resources = entries.map(entry => wrap(entry, entry.version, heartbeat));
    for (const name of unknown) resources.push({ name, aliases: [name] });
    return response
      .encode({ typeUrl, nonce, systemVersionInfo: version, resources, removedResources: removed })
      .finish();
  }
  const resources = entries.map(entry =>
    entry.ttlMs === undefined && !entry.enveloped
      ? anyOf(entry)
      : { type_url: WRAPPER, value: Wrapper.encode(wrap(entry, version, heartbeat)).finish() },
  );
  return response.encode({ typeUrl, nonce, versionInfo: version, resources }).finish();
}
