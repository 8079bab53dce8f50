// What a served port's connection manager does with a request before any route sees it.
import type { GatewaySettings } from '../resources/model/http-settings';
import type { ConnectionManager } from '../resources/model/routes';
import { checkRequest, invalid, malformed } from '../routing/connection-manager';
import { formatGrpcTimeout, GRPC_TIMEOUT, parseGrpcTimeout } from '../routing/grpc-timeout';
import { HOP_BY_HOP, tokensOf } from '../routing/hop-by-hop';
import type { Refusal } from '../routing/stream';
import {
  AUTHORITY,
  FORWARDING_HEADERS,
  forwardClientCert,
  identify,
  identifyAsSidecar,
  signResponse,
  stripAuthority,
} from './caller';
import { type InboundRequest, NOT_POST } from './request';

const DEFAULTS: GatewaySettings = {};
/** Envoy's limits on a request's headers, for a Listener that sets none. */
const MAX_HEADER_COUNT = 100;
const MAX_HEADER_BYTES = 60 * 1024;
const USUAL_CONNECTION = /^(keep-alive|close|upgrade)$/i;

/** For a call to a gRPC server under gRPC's own Listener, which has gRPC's rules (gRFC A36). */
export function prepareCall(call: InboundRequest, http: ConnectionManager): Refusal | undefined {
  call.treatAsCall();
  if (call.method !== 'POST') return NOT_POST;
  const { headers, peer } = call;
  const settings = http.settings?.gateway ?? DEFAULTS;
  if (settings !== DEFAULTS) {
    const refusal = checkRequest(call, settings);
    if (refusal) return refusal;
    call.setAuthority(stripAuthority(call.authority, peer, settings));
    if (settings.useRemoteAddress || settings.appendsPort) identify({ headers }, peer, settings);
    if (settings.scheme) headers.set(':scheme', settings.scheme);
    sign(call, settings);
    call.limits = { idleMs: http.settings?.streamIdleMs, requestMs: settings.requestTimeoutMs };
  }
  forwardClientCert(headers, call.connection.socket, peer, settings);
  if (http.timeoutMs > 0) {
    // grpc-js then ends the call, and its handler sees the deadline.
    const askedMs = parseGrpcTimeout(headers.get(GRPC_TIMEOUT)) ?? Infinity;
    if (askedMs > http.timeoutMs) headers.set(GRPC_TIMEOUT, formatGrpcTimeout(http.timeoutMs));
  }
  return undefined;
}

/**
 * For any other request, which is to reach the application as it would from a sidecar. `isGrpc` says
 * that the Listener is gRPC's own kind, which has none of Envoy's default limits.
 */
export function prepareRequest(
  request: InboundRequest,
  http: ConnectionManager,
  isGrpc: boolean,
): Refusal | undefined {
  const { headers, peer } = request;
  const settings = http.settings?.gateway ?? DEFAULTS;
  const refusal =
    (isGrpc ? undefined : checkDefaultLimits(request, settings)) ??
    checkTarget(request, settings) ??
    dropNominated(request) ??
    checkRequest(request, settings, 'sidecar');
  if (!refusal) {
    (settings.useRemoteAddress ? identify : identifyAsSidecar)(request, peer, settings);
    forwardClientCert(headers, request.connection.socket, peer, settings);
  }
  sign(request, settings);
  return refusal;
}

function checkDefaultLimits(
  { headers: { flat }, protocol, target }: InboundRequest,
  { maxHeaderCount, maxHeaderBytes }: GatewaySettings,
): Refusal | undefined {
  if (maxHeaderCount === undefined && flat.length > 2 * MAX_HEADER_COUNT) {
    return malformed(`has more than ${MAX_HEADER_COUNT} headers`, 431);
  }
  // Over HTTP/2, the path is among the headers.
  let bytes = protocol === 'HTTP/2' ? 0 : target.length;
  for (const text of flat) bytes += text.length;
  return maxHeaderBytes === undefined && bytes > MAX_HEADER_BYTES
    ? malformed(`has headers over ${MAX_HEADER_BYTES} bytes`, 431)
    : undefined;
}

/** Leaves one host and one path, so that the policy and the application cannot read different ones. */
function checkTarget(request: InboundRequest, settings: GatewaySettings): Refusal | undefined {
  const { path, search, target, headers, protocol } = request;
  const { acceptHttp10, defaultHostForHttp10 = '', allowAbsoluteUrl } = settings.http1 ?? {};
  if (protocol === 'HTTP/1.0' && !acceptHttp10) {
    return malformed('uses HTTP/1.0, and the Listener lacks `accept_http_10`', 426);
  }
  const isAbsolute = !target.startsWith('/');
  if (!path.startsWith('/') || (isAbsolute && allowAbsoluteUrl === false)) {
    return invalid('is not for a path', 404);
  }
  if (target.includes('#')) return invalid('has a fragment');
  if (headers.all('host').length > 1) return malformed('has more than one Host header');
  const host = request.authority || (protocol === 'HTTP/1.0' ? defaultHostForHttp10 : '');
  if (!AUTHORITY.test(host)) return (host ? malformed : invalid)('has no valid host');
  if (isAbsolute) request.setTarget(path + search);
  request.setAuthority(stripAuthority(host, request.peer, settings));
  return undefined;
}

/** An application that is itself a proxy would drop these, even once a filter has set one. */
function dropNominated({ headers }: InboundRequest): Refusal | undefined {
  const connection = headers.get('connection');
  if (connection === undefined || USUAL_CONNECTION.test(connection)) return undefined;
  const named = tokensOf(connection);
  const vital = named.find(name => FORWARDING_HEADERS.includes(name) || name === 'host');
  if (vital) return malformed(`names ${vital} in its Connection header`);
  const dropped = new Set(named.filter(name => !HOP_BY_HOP.has(name) && name !== 'content-length'));
  const kept = named.filter(name => USUAL_CONNECTION.test(name));
  headers.removeWhere(name => dropped.has(name) || name === 'connection');
  if (kept.length > 0) headers.add('connection', kept.join(', '));
  return undefined;
}

function sign(request: InboundRequest, settings: GatewaySettings): void {
  const { headers, internal } = request;
  const isTraced = internal && headers.get('x-envoy-force-trace') !== undefined;
  const requestId = settings.echoesRequestId || isTraced ? headers.get('x-request-id') : undefined;
  if (requestId || settings.via || settings.serverName) {
    request.editResponse(response => signResponse(response.headers, settings, requestId));
  }
}
