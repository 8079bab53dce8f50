// Where connections enter grpc-js, and where each call is judged before grpc-js sees it.
import { type ConnectionInjector, Server, type ServerCredentials, status } from '@grpc/grpc-js';
import type { Http2Server, IncomingHttpHeaders, ServerHttp2Stream } from 'node:http2';
import type { Socket } from 'node:net';
import type { Refusal } from '../filters/filter';
import { grpcStatusOf } from '../filters/grpc';
import type { ServerChain } from '../resources/model/server';
import { peerOf } from '../routing/peer';
import { messageOf } from '../util/errors';
import { outliveStreams } from '../util/http2-session';
import { type Caller, InboundCall } from './call';
import { limitCall } from './call-settings';
import type { Connection } from './connection';
import type { PortOwner } from './port';
import { NOT_SERVED, type Verdict } from './router';

type StreamListener = (stream: ServerHttp2Stream, headers: IncomingHttpHeaders) => void;

/** grpc-js runs a handler for any method, so a rule that lets GET through would open them all. */
export const NOT_POST: Refusal = {
  grpcStatus: status.INTERNAL,
  message: 'A gRPC call must use POST',
};

/**
 * An interceptor would cost each call several objects, run only for methods that exist, and not see
 * the headers as they were sent. So this removes grpc-js's listener for new streams, and gives it
 * to the caller as `serve`.
 */
export function takeStreams(
  server: Server,
  credentials: ServerCredentials,
): { injector: ConnectionInjector; http2: Http2Server; serve: StreamListener } {
  const injector = Server.prototype.createConnectionInjector.call(server, credentials);
  const { http2Servers } = server as unknown as { http2Servers?: Map<Http2Server, unknown> };
  const http2 = [...(http2Servers?.keys() ?? [])].at(-1);
  const [listener, ...others] = (http2?.listeners('stream') ?? []) as StreamListener[];
  if (!http2 || !listener || others.length > 0) {
    injector.destroy();
    throw new Error("xds-mesh's servers do not work with this version of @grpc/grpc-js");
  }
  http2.removeAllListeners('stream').on('session', outliveStreams);
  const serve: StreamListener = (stream, headers) =>
    listener(stream.on('aborted', hideEnd), headers);
  return { injector, http2, serve };
}

/** Node also ends the request of a stream that is cut, which a handler would take for the whole. */
function hideEnd(this: ServerHttp2Stream): void {
  this.removeAllListeners('end');
}

export function openGate(
  { server, mesh: { env }, maxStreams }: PortOwner,
  credentials: ServerCredentials,
  find: (socket: Socket) => Connection | undefined,
): ConnectionInjector {
  const { injector, http2, serve } = takeStreams(server, credentials);
  const callers = new WeakMap<object, Caller & { connection: Connection }>();
  const broken = (error: unknown): Refusal => {
    env.log.warn(`A call was refused, because a filter failed: ${messageOf(error)}`);
    return NOT_SERVED;
  };
  const conclude = (
    stream: ServerHttp2Stream,
    headers: IncomingHttpHeaders,
    chain: ServerChain,
    refusal: Refusal | undefined,
  ): void => {
    if (refusal) return refuse(stream, refusal);
    serve(stream, headers);
    if (chain.settings) limitCall(stream, chain, env.clock);
  };

  http2.on('session', session => {
    const { socket } = session;
    const connection = find(socket);
    if (!connection) return session.destroy();
    callers.set(session, { connection, socket, peer: peerOf(socket, connection.ends) });
    connection.established(session, maxStreams);
  });
  http2.on(
    'stream',
    (stream: ServerHttp2Stream, headers: IncomingHttpHeaders, _: number, raw?: string[]) => {
      if (headers[':method'] !== 'POST') return refuse(stream, NOT_POST, 405);
      const caller = stream.session && callers.get(stream.session);
      const chain = caller?.connection.chain;
      if (!caller || !chain?.router || !raw) return refuse(stream, NOT_SERVED);
      caller.connection.callStarted(stream);
      let verdict: Verdict;
      try {
        verdict = chain.router.judge(new InboundCall(stream, headers, raw, caller, env));
      } catch (error) {
        verdict = broken(error);
      }
      if (!(verdict instanceof Promise)) return conclude(stream, headers, chain.config, verdict);
      stream.on('error', ignore);
      void verdict.catch(broken).then(refusal => {
        if (!stream.destroyed && !stream.closed) conclude(stream, headers, chain.config, refusal);
      });
    },
  );
  return injector;
}

const ignore = (): void => undefined;

export function refuse(stream: ServerHttp2Stream, refusal: Refusal, httpStatus = 200): void {
  stream.on('error', ignore);
  if (stream.destroyed || stream.closed) return;
  stream.respond(
    {
      ':status': httpStatus,
      'content-type': 'application/grpc',
      'grpc-status': grpcStatusOf(refusal),
      'grpc-message': encodeURI(refusal.message),
    },
    { endStream: true },
  );
}
