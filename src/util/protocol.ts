// What several layers need to know of the syntax of HTTP and gRPC.

/** A method, or the name of a header or cookie (RFC 9110, section 5.6.2). */
export const TOKEN = /^[\w!#$%&'*+.^`|~-]+$/;
/** Finds what no header's value may have, in text that has a character for each byte. */
export const NOT_IN_VALUE = /[^\t -~\x80-\xff]/;

const NAMES = (
  'OK CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS ' +
  'PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED ' +
  'INTERNAL UNAVAILABLE DATA_LOSS UNAUTHENTICATED'
).split(' ');

/** The status of a call that the mesh cannot serve. */
export const UNAVAILABLE = 14;

/** The name of a gRPC status code, for the layers that do not import grpc-js. */
export function statusName(code: number): string {
  return NAMES[code] ?? `status ${code}`;
}

/** Both ends of a connection that agrees on this ALPN value begin with Istio's metadata, which we do not speak. */
export const PEER_EXCHANGE = 'istio-peer-exchange';

/** The pod's address, if a node id is that of an Istio sidecar. */
export function sidecarAddress(nodeId: string | undefined): string | undefined {
  return /^sidecar~([^~]+)~/.exec(nodeId ?? '')?.[1];
}
