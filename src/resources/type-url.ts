import { quote } from '../util/text';
import { typeNameOf } from '../wire/scalars';

export const DOWNSTREAM_TLS = 'envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext';
export const RAW_BUFFER = 'envoy.extensions.transport_sockets.raw_buffer.v3.RawBuffer';
/** They carry any message as JSON. */
export const TYPED_STRUCTS = ['xds.type.v3.TypedStruct', 'udpa.type.v1.TypedStruct'];

export function isSameType(a: string, b: string): boolean {
  return a === b || typeNameOf(a) === typeNameOf(b);
}

/** Whether a type URL belongs to the retired v2 API. */
export function isV2(typeUrl: string): boolean {
  return /(?:^|\/)envoy\.(?:\w+\.)*v2(?:alpha\d*)?\./.test(typeUrl.slice(0, 300));
}

/** Words for a type URL that is not one we can use here. */
export function wrongType(typeUrl: string, otherwise: string): string {
  const problem = isV2(typeUrl) ? 'from the xDS v2 API; v3 is needed' : otherwise;
  return `has type ${quote(typeUrl)}, ${problem}`;
}
