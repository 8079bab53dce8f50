// What a filter chain's connection manager does to each call, apart from its routes and filters.
import { status } from '@grpc/grpc-js';
import { constants, type ServerHttp2Stream } from 'node:http2';
import type { Refusal } from '../filters/filter';
import type { GatewaySettings } from '../resources/model/http-settings';
import type { ServerChain } from '../resources/model/server';
import { identify, stripAuthority } from '../routing/caller';
import { forwardClientCert } from '../routing/client-cert';
import { formatGrpcTimeout, GRPC_TIMEOUT, parseGrpcTimeout } from '../routing/grpc-timeout';
import { applyUnderscores, findExcess } from '../routing/header-limits';
import { normalizePath } from '../routing/path';
import type { Clock, Timer } from '../util/clock';
import type { InboundCall } from './call';

const DEFAULTS: GatewaySettings = {};

const invalid = (problem: string): Refusal => ({
  httpStatus: 400,
  message: `The call has ${problem}`,
});

/** Runs before the call is routed. Undefined if it may go on. */
export function prepareCall(call: InboundCall, chain: ServerChain): Refusal | undefined {
  const { received, peer } = call;
  const settings = chain.settings?.gateway ?? DEFAULTS;
  const refusal = settings === DEFAULTS ? undefined : applySettings(call, settings);
  forwardClientCert(received, call.caller.socket, peer, settings);
  if (chain.maxCallMs > 0) {
    // grpc-js then ends the call, and its handler sees the deadline.
    const askedMs = parseGrpcTimeout(received.get(GRPC_TIMEOUT)) ?? Infinity;
    if (askedMs > chain.maxCallMs) received.set(GRPC_TIMEOUT, formatGrpcTimeout(chain.maxCallMs));
  }
  return refusal;
}

function applySettings(call: InboundCall, settings: GatewaySettings): Refusal | undefined {
  const { received, peer } = call;
  const excess = findExcess(received.flat, '', settings);
  if (excess) return { grpcStatus: status.RESOURCE_EXHAUSTED, message: `The call has ${excess}` };
  const drop = (names: ReadonlySet<string>): void => received.removeWhere(name => names.has(name));
  const refused = applyUnderscores(received.flat, drop, settings);
  if (refused) return invalid(refused);

  // grpc-js finds a method by its exact path, so one that is left alone has only one reading.
  const normalizes = settings.normalize || settings.mergeSlashes || settings.escapedSlashes;
  const verdict = normalizes ? normalizePath(call.path, settings) : undefined;
  if (verdict && 'problem' in verdict) return invalid(`a path with ${verdict.problem}`);
  if (verdict?.redirect) return invalid('a path with an escaped slash');
  call.retarget(stripAuthority(call.authority, peer, settings), verdict?.path ?? call.path);

  if (settings.useRemoteAddress || settings.appendsPort) {
    identify({ headers: received }, peer, settings);
  }
  if (settings.scheme) received.set(':scheme', settings.scheme);
  const { via, serverName, serverHeader, echoesRequestId } = settings;
  const requestId = echoesRequestId && received.get('x-request-id');
  if (requestId) call.addResponseHeader('x-request-id', requestId, true);
  if (via) call.addResponseHeader('via', via);
  if (serverName && serverHeader !== 'pass') {
    call.editResponse(headers => {
      if (serverHeader === 'overwrite' || !headers.get('server')) headers.set('server', serverName);
    });
  }
  return undefined;
}

/** Runs once grpc-js has the stream, since a listener for its data would else set it flowing. */
export function limitCall(
  stream: ServerHttp2Stream,
  { settings }: ServerChain,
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
