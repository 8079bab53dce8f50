// What a filter chain's connection manager does to each call, apart from its routes and filters.
import { constants, type ServerHttp2Stream } from 'node:http2';
import type { GatewaySettings } from '../resources/model/http-settings';
import type { ConnectionManager } from '../resources/model/routes';
import { identify, stripAuthority } from '../routing/caller';
import { forwardClientCert } from '../routing/client-cert';
import { addVia, checkRequest } from '../routing/connection-manager';
import { formatGrpcTimeout, GRPC_TIMEOUT, parseGrpcTimeout } from '../routing/grpc-timeout';
import type { Refusal } from '../routing/stream';
import type { Clock, Timer } from '../util/clock';
import type { InboundCall } from './call';

const DEFAULTS: GatewaySettings = {};

/** Runs before the call is routed. Undefined if it may go on. */
export function prepareCall(call: InboundCall, http: ConnectionManager): Refusal | undefined {
  const { headers: received, peer } = call;
  const settings = http.settings?.gateway ?? DEFAULTS;
  const refusal = settings === DEFAULTS ? undefined : applySettings(call, settings);
  forwardClientCert(received, call.caller.socket, peer, settings);
  if (http.timeoutMs > 0) {
    // grpc-js then ends the call, and its handler sees the deadline.
    const askedMs = parseGrpcTimeout(received.get(GRPC_TIMEOUT)) ?? Infinity;
    if (askedMs > http.timeoutMs) received.set(GRPC_TIMEOUT, formatGrpcTimeout(http.timeoutMs));
  }
  return refusal;
}

function applySettings(call: InboundCall, settings: GatewaySettings): Refusal | undefined {
  const { headers: received, peer } = call;
  const refusal = checkRequest(call, settings);
  if (refusal) return refusal;
  call.setAuthority(stripAuthority(call.authority, peer, settings));

  if (settings.useRemoteAddress || settings.appendsPort) {
    identify({ headers: received }, peer, settings);
  }
  if (settings.scheme) received.set(':scheme', settings.scheme);
  const { via, serverName, serverHeader, echoesRequestId } = settings;
  const requestId = echoesRequestId && received.get('x-request-id');
  const signs = serverName && serverHeader !== 'pass';
  if (!requestId && !via && !signs) return undefined;
  call.editResponse(({ headers }) => {
    if (requestId) headers.set('x-request-id', requestId);
    if (via) addVia(headers, via);
    if (signs && (serverHeader === 'overwrite' || !headers.get('server'))) {
      headers.set('server', serverName);
    }
  });
  return undefined;
}

/** Runs once grpc-js has the stream, since a listener for its data would else set it flowing. */
export function limitCall(
  stream: ServerHttp2Stream,
  { settings }: ConnectionManager,
  clock: Clock,
): void {
  const { streamIdleMs, gateway } = settings ?? {};
  const cancel = (): void => stream.close(constants.NGHTTP2_CANCEL);
  if (gateway?.requestTimeoutMs) {
    const timer = clock.after(gateway.requestTimeoutMs, () => {
      if (!stream.state.remoteClose && !stream.headersSent) cancel();
    });
    stream.once('close', () => timer.cancel());
  }
  if (!streamIdleMs) return;
  let activeAt = clock.now();
  let timer: Timer;
  const check = (): void => {
    const leftMs = activeAt + streamIdleMs - clock.now();
    if (leftMs > 0) timer = clock.after(leftMs, check);
    else cancel();
  };
  check();
  stream.on('data', () => (activeAt = clock.now())).once('close', () => timer.cancel());
  const write = stream.write.bind(stream) as (...parameters: unknown[]) => boolean;
  stream.write = (...parameters: unknown[]) => {
    activeAt = clock.now();
    return write(...parameters);
  };
}
