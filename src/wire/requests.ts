// Encoders for what we send.
import { envoy, type google } from './generated/requests';

export type Node = envoy.config.core.v3.Node.$Properties;
export type DiscoveryRequest = envoy.service.discovery.v3.DiscoveryRequest.$Properties;
export type DeltaDiscoveryRequest = envoy.service.discovery.v3.DeltaDiscoveryRequest.$Properties;

export function encodeRequest(request: DiscoveryRequest): Uint8Array {
  return envoy.service.discovery.v3.DiscoveryRequest.encode(request).finish();
}

export function encodeDeltaRequest(request: DeltaDiscoveryRequest): Uint8Array {
  return envoy.service.discovery.v3.DeltaDiscoveryRequest.encode(request).finish();
}

export function toStruct(json: object): google.protobuf.Struct.$Properties {
  const fields = Object.entries(json).map(([key, value]) => [key, toValue(value)] as const);
  return { fields: Object.fromEntries(fields) };
}

function toValue(json: unknown): google.protobuf.Value.$Properties {
  if (typeof json === 'string') return { stringValue: json };
  if (typeof json === 'number') return { numberValue: json };
  if (typeof json === 'boolean') return { boolValue: json };
  if (Array.isArray(json)) return { listValue: { values: json.map(toValue) } };
  return json && typeof json === 'object' ? { structValue: toStruct(json) } : { nullValue: 0 };
}
