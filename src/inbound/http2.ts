// Guards the streams of an HTTP/2 server: that of grpc-js, or ours in front of a node:http server.
import {
  constants,
  type Http2Server,
  type IncomingHttpHeaders,
  type OutgoingHttpHeaders,
  type ServerHttp2Session,
  type ServerHttp2Stream,
} from 'node:http2';
import type { Socket } from 'node:net';
import { bodyOf, peek } from '../routing/body';
import { Http2Headers } from '../routing/http-headers';
import {
  type Body,
  fitsMetadata,
  grpcStatusOf,
  type Outcome,
  type Refusal,
} from '../routing/stream';
import { asHttp2 } from '../security/acceptor';
import type { Clock } from '../util/clock';
import { onEndStream } from '../util/http2';
import { type Ends, endsOf } from './caller';
import { type Connection, watchIdle } from './connection';
import type { Emit } from './node-server';
import { InboundRequest, NOT_POST, NOT_SERVED, type RequestLimits } from './request';

const ignore = (): void => undefined;

export class Http2Request extends InboundRequest {
  /** The arguments of a `trailers` event that came before the application had the stream. */
  earlyTrailers: unknown[] | undefined = undefined;
  /** Whether the caller ended its request before then, which Node's `state` is late to show. */
  endedEarly = false;

  constructor(
    connection: Connection,
    readonly stream: ServerHttp2Stream,
    readonly fields: IncomingHttpHeaders,
    flat: string[],
  ) {
    super(connection, fields[':method'] ?? '', fields[':path'] ?? '', flat);
  }

  async readBody(limit: number): Promise<Body> {
    return this.stream.endAfterHeaders ? bodyOf(Buffer.alloc(0), limit) : peek(this.stream, limit);
  }

  onEnd(listener: (outcome: Outcome) => void): void {
    const { stream } = this;
    const ended = (): void => {
      const sent = { ...stream.sentHeaders, ...stream.sentTrailers };
      const [httpStatus, grpcStatus] = [sent[':status'], sent['grpc-status']].map(code =>
        code === undefined ? undefined : Number(code),
      );
      const isWhole = this.speaksGrpc
        ? grpcStatus !== undefined
        : stream.headersSent && !stream.aborted && !stream.rstCode;
      const error = isWhole ? undefined : new Error('The call was cut short');
      listener({ httpStatus, grpcStatus, error });
    };
    if (stream.destroyed) ended();
    else stream.once('close', ended);
  }

  /** grpc-js has no hook but an interceptor, which every call would pay for. */
  protected interceptResponse(): void {
    const { stream } = this;
    const respond = stream.respond.bind(stream);
    stream.respond = (given, options) => {
      const headers = new Http2Headers(Object.assign(noFields(), given));
      const status = Number(given?.[':status'] ?? 200);
      if (this.applyResponseEdits({ status, headers })) return respond(headers.fields, options);
      respond(this.fieldsOf(NOT_SERVED), { endStream: true });
      stream.close();
    };
  }

  protected override hold(): void {
    onEndStream(this.stream, () => (this.endedEarly = true));
    this.stream.once('trailers', (...given: unknown[]) => (this.earlyTrailers = given));
  }

  protected refuse(refusal: Refusal): void {
    const { stream } = this;
    if (stream.destroyed || stream.closed) return;
    const body = this.speaksGrpc ? undefined : refusal.body;
    try {
      stream.respond(this.fieldsOf(refusal), { endStream: !body });
      if (!stream.writableEnded) stream.end(body);
    } catch (error) {
      stream.destroy(error as Error);
    }
  }

  private get speaksGrpc(): boolean {
    return this.isCall || this.isGrpc;
  }

  private fieldsOf(refusal: Refusal): OutgoingHttpHeaders {
    const { speaksGrpc } = this;
    const headers = new Http2Headers(noFields());
    for (const [name, value] of refusal.headers ?? []) {
      if (!speaksGrpc || fitsMetadata(name, value)) headers.add(name, value);
    }
    if (!speaksGrpc) return { ...headers.fields, ':status': refusal.httpStatus ?? 500 };
    return {
      ...headers.fields,
      ':status': refusal === NOT_POST ? refusal.httpStatus : 200,
      'content-type': 'application/grpc',
      'grpc-status': grpcStatusOf(refusal),
      'grpc-message': encodeURI(refusal.message),
    };
  }
}

const noFields = (): OutgoingHttpHeaders => Object.create(null) as OutgoingHttpHeaders;

const keyOf = (ends: Ends): string =>
  `${ends.remoteAddress} ${ends.remotePort} ${ends.localAddress} ${ends.localPort}`;

/** Gives the application a request that has passed. `emit` is the session's own way to do so. */
type ServeStream = (request: Http2Request, emit: () => void) => Refusal | undefined;

/** Has each stream of a session judged, before any listener hears of it. */
export function guardSession(
  connection: Connection,
  session: ServerHttp2Session,
  serve: ServeStream,
): void {
  const emit = session.emit.bind(session) as Emit;
  connection.established(session);
  session.emit = (event: string | symbol, ...given: unknown[]): boolean => {
    if (event !== 'stream') return emit(event, ...given);
    const [stream, fields, , flat] = given as [ServerHttp2Stream, IncomingHttpHeaders, 0, string[]];
    stream.on('error', ignore);
    connection.streamStarted(stream);
    new Http2Request(connection, stream, fields, flat).judge(request =>
      start(request, serve, () => emit(event, ...given)),
    );
    return true;
  };
}

function start(request: Http2Request, serve: ServeStream, emit: () => void): Refusal | undefined {
  const { stream, limits, connection } = request;
  if (stream.destroyed || stream.closed) return undefined;
  try {
    const refusal = serve(request, emit);
    if (refusal) return refusal;
    if (request.earlyTrailers) stream.emit('trailers', ...request.earlyTrailers);
    // A filter that read an empty body has used up its end.
    if (stream.readableEnded) stream.emit('end');
    if (limits) limitStream(stream, limits, connection.env.clock);
  } catch (error) {
    stream.destroy(error as Error);
  }
  return undefined;
}

/** Guards every session of a server of ours, and returns the function that gives it a connection. */
export function guardStreams(
  server: Http2Server,
  serve: ServeStream,
): (connection: Connection) => void {
  /** A server that does its own TLS makes a session later, on a socket that shares only addresses. */
  const arriving = new Map<string, Connection>();

  server.on('session', session => {
    const ends = endsOf(session.socket);
    const connection = ends && arriving.get(keyOf(ends));
    if (connection?.awaited) guardSession(connection, session, serve);
    else session.destroy();
  });

  return connection => {
    const key = keyOf(connection.ends);
    arriving.set(key, connection);
    connection.onClose(() => arriving.get(key) === connection && arriving.delete(key));
    server.emit('connection', forHttp2(connection.socket));
  };
}

export function forHttp2(socket: Socket): Socket {
  // Node's HTTP/2 would never notice a caller that has hung up on a socket that stays half open.
  socket.allowHalfOpen = false;
  return asHttp2(socket);
}

/** Runs once the application has the stream, since a listener for its data would else set it flowing. */
function limitStream(
  stream: ServerHttp2Stream,
  { idleMs, requestMs }: RequestLimits,
  clock: Clock,
): void {
  const cancel = (): void => stream.close(constants.NGHTTP2_CANCEL);
  if (requestMs) {
    const timer = clock.after(requestMs, () => {
      if (!stream.state.remoteClose && !stream.headersSent) cancel();
    });
    stream.once('close', () => timer.cancel());
  }
  if (!idleMs) return;
  const timer = watchIdle(clock, idleMs, cancel);
  stream.on('data', timer.touch).once('close', timer.cancel);
  const write = stream.write.bind(stream) as (...parameters: unknown[]) => boolean;
  stream.write = (...parameters: unknown[]) => {
    timer.touch();
    return write(...parameters);
  };
}
