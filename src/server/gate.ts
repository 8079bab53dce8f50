// Where connections enter grpc-js, and where each call is judged before grpc-js sees it.
import { type ConnectionInjector, type ServerCredentials, status } from '@grpc/grpc-js';
import type { IncomingHttpHeaders, OutgoingHttpHeaders, ServerHttp2Stream } from 'node:http2';
import type { Socket } from 'node:net';
import type { Verdict } from '../filters/filter';
import type { ConnectionManager } from '../resources/model/routes';
import { Http2Headers } from '../routing/http2-headers';
import { peerOf } from '../routing/peer';
import { fitsMetadata, grpcStatusOf, type Refusal } from '../routing/stream';
import { takeStreams } from '../rpc/grpc-internals';
import { messageOf } from '../util/errors';
import { type Caller, InboundCall } from './call';
import { limitCall } from './call-settings';
import type { Connection } from './connection';
import type { PortOwner } from './port';
import { NOT_SERVED } from './router';

/** grpc-js runs a handler for any method, so a rule that lets GET through would open them all. */
export const NOT_POST: Refusal = {
  grpcStatus: status.INTERNAL,
  message: 'A gRPC call must use POST',
};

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
    http: ConnectionManager,
    refusal: Refusal | undefined,
  ): void => {
    if (refusal) return refuse(stream, refusal);
    serve(stream, headers);
    // A filter that read an empty body has used up its end.
    if (stream.readableEnded) stream.emit('end');
    if (http.settings) limitCall(stream, http, env.clock);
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
      const router = caller?.connection.chain.router;
      if (!caller || !router || !raw) return refuse(stream, NOT_SERVED);
      caller.connection.callStarted(stream);
      let verdict: Verdict;
      try {
        verdict = router.judge(new InboundCall(stream, headers, raw, caller, env));
      } catch (error) {
        verdict = broken(error);
      }
      if (!(verdict instanceof Promise)) return conclude(stream, headers, router.http, verdict);
      stream.on('error', ignore);
      void verdict.catch(broken).then(refusal => {
        if (!stream.destroyed && !stream.closed) conclude(stream, headers, router.http, refusal);
      });
    },
  );
  return injector;
}

const ignore = (): void => undefined;

export function refuse(stream: ServerHttp2Stream, refusal: Refusal, httpStatus = 200): void {
  stream.on('error', ignore);
  if (stream.destroyed || stream.closed) return;
  const headers = new Http2Headers(Object.create(null) as OutgoingHttpHeaders);
  for (const [name, value] of refusal.headers ?? []) {
    if (fitsMetadata(name, value)) headers.add(name, value);
  }
  stream.respond(
    {
      ...headers.fields,
      ':status': httpStatus,
      'content-type': 'application/grpc',
      'grpc-status': grpcStatusOf(refusal),
      'grpc-message': encodeURI(refusal.message),
    },
    { endStream: true },
  );
}

export { takeStreams }; // RENAME
