// What gRPC servers and HTTP servers share: judging the streams of HTTP/2 connections.
import type {
  Http2Server,
  IncomingHttpHeaders,
  ServerHttp2Session,
  ServerHttp2Stream,
} from 'node:http2';
import { refuse } from '../../server/gate';
import { asHttp2 } from './accept';
import type { Gatekeeper } from './application';
import type { Connection } from './connection';
import type { Answer } from './policy';
import { InboundRequest } from './request';
import { tapStream } from './tapping';

export const ORIGINAL_PROTOCOL = 'l5d-orig-proto';

/** Gives the request to its handler, or says why not. */
type Serve = (
  stream: ServerHttp2Stream,
  headers: IncomingHttpHeaders,
  request: InboundRequest,
  connection: Connection,
) => Answer | undefined;

const ignore = (): void => undefined;

/** Returns what gives `http2` a connection. */
export function judgeStreams(
  http2: Http2Server,
  port: Gatekeeper,
  serve: Serve,
): (connection: Connection) => void {
  function take(
    stream: ServerHttp2Stream,
    headers: IncomingHttpHeaders,
    raw: string[],
    connection: Connection,
  ): void {
    const request = new InboundRequest(headers[':method'] ?? '', headers[':path'] ?? '', raw);
    const version = /^HTTP\/1\.[01]/.exec(request.header(ORIGINAL_PROTOCOL) ?? '')?.[0];
    if (version) echo(stream, version);
    request.set(ORIGINAL_PROTOCOL);
    const refusal = port.judge(request, connection);
    const tap = port.tap(request, connection);
    if (tap) tapStream(stream, tap);
    const answer = refusal ?? serve(stream, headers, request, connection);
    if (answer) respond(stream, answer, request.isGrpc);
  }

  return connection => {
    const onSession = (session: ServerHttp2Session): void => {
      connection.attach(session);
      session.on(
        'stream',
        (stream: ServerHttp2Stream, headers: IncomingHttpHeaders, _: number, raw: string[]) => {
          stream.on('error', ignore);
          try {
            take(stream, headers, raw, connection);
          } catch (error) {
            stream.destroy(error as Error);
          }
        },
      );
    };
    // Node makes the session before `emit` returns. If it makes none, the next caller's must not be
    // taken for this one's.
    http2.once('session', onSession);
    try {
      http2.emit('connection', asHttp2(connection.socket));
    } finally {
      http2.off('session', onSession);
    }
  };
}

/** A sidecar that carried HTTP/1 as HTTP/2 is told which version to answer its application in. */
function echo(stream: ServerHttp2Stream, version: string): void {
  const respond = stream.respond.bind(stream);
  stream.respond = (headers, options) =>
    respond({ ...headers, [ORIGINAL_PROTOCOL]: version }, options);
}

function respond(stream: ServerHttp2Stream, answer: Answer, isGrpc: boolean): void {
  if (stream.destroyed || stream.closed) return;
  if (isGrpc) return refuse(stream, answer);
  const { httpStatus, location } = answer;
  stream.respond({ ':status': httpStatus, ...(location && { location }) }, { endStream: true });
}
