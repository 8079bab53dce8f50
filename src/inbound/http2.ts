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
import { tokensOf } from '../routing/hop-by-hop';
import { HeaderList, Http2Headers } from '../routing/http-headers';
import { type Marked, SERVED } from '../routing/served-request';
import { type Body, type Outcome, type Refusal, VERIFIED_CLAIMS } from '../routing/stream';
import type { Traffic } from '../routing/traffic';
import { asHttp2 } from '../security/acceptor';
import { onEndStream, resetStream } from '../util/http2';
import { type Ends, endsOf } from './caller';
import type { Connection } from './connection';
import type { Emit } from './intercept';
import { BAD_REQUEST, InboundRequest, localReply, NOT_SERVED, paceWrites } from './request';
import { Countdown, FLUSH_MS, onPush, onWrite } from './timeouts';

const ignore = (): void => undefined;

export class Http2Request extends InboundRequest {
  readonly protocol = 'HTTP/2';
  /** The arguments of a `trailers` event that came before the application had the stream. */
  earlyTrailers: unknown[] | undefined = undefined;
  /** Whether the caller ended its request before then, which Node's `state` is late to show. */
  endedEarly = false;
  private stopPacing: (() => void) | undefined = undefined;

  constructor(
    connection: Connection,
    readonly stream: ServerHttp2Stream,
    readonly fields: IncomingHttpHeaders,
    flat: string[],
  ) {
    // An extended CONNECT (RFC 8441) is how HTTP/2 carries a GET that asks for an upgrade.
    const upgrade = fields[':protocol']?.toString();
    const method = upgrade === undefined ? (fields[':method'] ?? '') : 'GET';
    super(connection, method, fields[':path'] ?? '', flat);
    this.upgrade = upgrade;
  }

  get progress(): 'none' | 'begun' | 'ended' {
    const { headersSent, writableEnded } = this.stream;
    return !headersSent ? 'none' : writableEnded ? 'ended' : 'begun';
  }

  get isReceived(): boolean {
    const { stream } = this;
    return stream.endAfterHeaders || stream.readableEnded || stream.state.remoteClose === 1;
  }

  async readBody(limit: number): Promise<Body> {
    const { stream, headers } = this;
    if (stream.endAfterHeaders || this.upgrade) return bodyOf(Buffer.alloc(0), limit);
    if (headers.get('expect')?.toLowerCase() === '100-continue') {
      // A caller that heard it from the application too might send its body twice.
      headers.remove('expect');
      stream.additionalHeaders({ ':status': 100 });
    }
    // Node discards the rest of a body only if nothing has ever read from it.
    stream.once('finish', () => stream.readableFlowing ?? stream.resume());
    return peek(stream, limit);
  }

  /** Makes the edits of the headers to the object and the list that Node parsed them into. */
  writeHeaders(): void {
    const { headers, fields } = this;
    if (!headers.isEdited) return;
    for (const name of headers.names) {
      const values = headers.all(name);
      if (values.length === 0) delete fields[name];
      else fields[name] = values.join(this.isCall ? ',' : name === 'cookie' ? '; ' : ', ');
    }
  }

  /** Has `serve` give the stream to the application, and replays what it missed while it was held. */
  handOver(serve: () => Refusal | undefined): Refusal | undefined {
    const { stream, earlyTrailers } = this;
    if (stream.destroyed || stream.closed) return undefined;
    // A tunnel for h2c would carry requests that no rule sees.
    if (this.upgrade && tokensOf(this.upgrade).includes('h2c')) return BAD_REQUEST;
    // A stream outlives its call by a collection, and would keep all of this request alive with it.
    const { connection, filtered } = this;
    const metadata = filtered?.metadata;
    const hasClaims = metadata?.has(VERIFIED_CLAIMS);
    (stream as Marked)[SERVED] = {
      connection,
      filtered: metadata && hasClaims ? { metadata } : undefined,
    };
    // grpc-js ignores a request's trailers.
    if (!stream.endAfterHeaders && !connection.isGrpc) {
      stream.on('trailers', (trailers: IncomingHttpHeaders, _: number, raw: string[] = []) =>
        this.dropForgedTrailers([trailers], raw),
      );
    }
    const pace = filtered?.pace;
    if (pace) this.stopPacing = paceWrites(stream, pace);
    const refusal = serve();
    if (refusal) return refusal;
    if (earlyTrailers) stream.emit('trailers', ...earlyTrailers);
    // A filter that read an empty body has used up its end.
    if (stream.readableEnded) stream.emit('end');
    return undefined;
  }

  timedOut(refusal: Refusal): void {
    const { stream, connection } = this;
    this.isOver = true;
    this.stopPacing?.();
    if (this.isCall || stream.headersSent || stream.closed) {
      return resetStream(stream, constants.NGHTTP2_CANCEL);
    }
    this.refuse(refusal);
    // The application may yet answer, which would throw if it could tell that we have.
    Object.defineProperty(stream, 'headersSent', { value: false });
    const mute = { write: () => true, end: () => stream, additionalHeaders: ignore };
    Object.assign(stream, mute, {
      respond: ignore,
      respondWithFD: ignore,
      respondWithFile: ignore,
    });
    stream.emit('aborted');
    const close = (): void => void setImmediate(() => stream.close());
    if (stream.writableFinished) close();
    else stream.once('finish', close);
    const flush = new Countdown(connection.sweeper, FLUSH_MS, () => stream.destroy());
    flush.start(connection.env.clock.now());
    stream.once('close', () => connection.sweeper.forget(flush));
  }

  override measure(traffic: Traffic): void {
    const stream = this.stream as MeasuredStream;
    // Some of the body may have come with the headers.
    if (stream.readableLength > 0)
      for (const chunk of stream.readableBuffer) traffic.request.count(chunk);
    stream[TRAFFIC] = traffic;
    stream.push = measuredPush;
    stream._write = measuredWrite;
    stream._writev = measuredWritev;
    stream.close = measuredClose;
    stream._destroy = measuredDestroy;
  }

  onEnd(listener: (outcome: Outcome) => void): void {
    const { stream } = this;
    const ended = (): void => {
      const { sentHeaders, sentTrailers } = stream as Partial<ServerHttp2Stream>;
      const httpStatus = numberOf(sentHeaders?.[':status']);
      const grpcStatus = numberOf(sentTrailers?.['grpc-status'] ?? sentHeaders?.['grpc-status']);
      const isWhole =
        this.isCall || this.isGrpc
          ? grpcStatus !== undefined
          : stream.headersSent && !stream.aborted && !stream.rstCode;
      const { [TRAFFIC]: traffic, [CLOSED_HERE]: isClosedHere } = stream as Partial<MeasuredStream>;
      if (!isWhole && isClosedHere) traffic?.cutShortBy('endpoint');
      const error = isWhole ? undefined : new Error('The call was cut short');
      listener({ httpStatus, grpcStatus, error });
    };
    if (stream.destroyed) ended();
    else stream.once('close', ended);
  }

  protected watchTraffic(onTraffic: (isRequestEnd?: boolean) => void): boolean {
    const { stream } = this;
    if (stream.destroyed) this.ended();
    stream.once('close', () => this.ended());
    if (this.limits?.idleMs) onWrite(stream, onTraffic);
    if (stream.endAfterHeaders || stream.state.remoteClose === 1) return true;
    onPush(stream, isEnd => onTraffic(isEnd && !stream.closed));
    return false;
  }

  /** grpc-js has no hook but an interceptor, which every call would pay for. */
  protected interceptResponse(): void {
    const { stream } = this;
    const respond = stream.respond.bind(stream);
    const edited = (given: OutgoingHttpHeaders | undefined): OutgoingHttpHeaders | undefined => {
      const headers = headersOf(given);
      const status = Number(headers.fields[':status'] ?? 200);
      if (this.applyResponseEdits({ status, headers })) return headers.fields;
      respond(this.fieldsOf({ ...NOT_SERVED, body: '' }).fields, { endStream: true });
      return void stream.close();
    };
    // Written straight into the property, it would keep the request alive until a full collection.
    const intercepted: typeof respond = (given, options) => {
      const fields = edited(given);
      if (fields) respond(fields, options);
    };
    stream.respond = intercepted;
    if (this.connection.isGrpc) return;
    for (const name of ['respondWithFD', 'respondWithFile'] as const) {
      const method = Reflect.get(stream, name) as (...given: unknown[]) => void;
      const withFile = (file: unknown, given?: OutgoingHttpHeaders, options?: unknown): void => {
        const fields = edited(given);
        if (fields) method.call(stream, file, fields, options);
      };
      stream[name] = withFile;
    }
  }

  protected override hold(): void {
    onEndStream(this.stream, () => (this.endedEarly = true));
    this.stream.once('trailers', (...given: unknown[]) => (this.earlyTrailers = given));
  }

  protected refuse(refusal: Refusal): void {
    const { stream } = this;
    if (stream.destroyed || stream.closed) return;
    try {
      const { fields, body } = this.fieldsOf(refusal);
      stream.respond(fields, { endStream: !body });
      if (!stream.writableEnded) stream.end(body);
    } catch (error) {
      stream.destroy(error as Error);
    }
  }

  private fieldsOf(refusal: Refusal): { fields: OutgoingHttpHeaders; body: string | Buffer } {
    const { status, headers, body } = localReply(refusal, this);
    return { fields: Object.assign(headersOf(headers.flat).fields, { ':status': status }), body };
  }
}

const numberOf = (code: unknown): number | undefined =>
  code === undefined ? undefined : Number(code);

// Every measured stream shares these functions, which would otherwise be closures for each request.

type MeasuredStream = ServerHttp2Stream & {
  [TRAFFIC]: Traffic;
  [CLOSED_HERE]?: boolean;
  readableBuffer: Iterable<Buffer>;
};
type Written = (error?: Error | null) => void;

const TRAFFIC = Symbol('xds-mesh.traffic');
const CLOSED_HERE = Symbol('xds-mesh.closedHere');
const original = (stream: MeasuredStream): ServerHttp2Stream =>
  Object.getPrototypeOf(stream) as ServerHttp2Stream;

function measuredPush(
  this: MeasuredStream,
  chunk: Buffer | null,
  encoding?: BufferEncoding,
): boolean {
  if (chunk) this[TRAFFIC].request.count(chunk);
  return original(this).push.call(this, chunk, encoding);
}

function measuredWrite(
  this: MeasuredStream,
  chunk: Buffer | string,
  encoding: BufferEncoding,
  done: Written,
): void {
  this[TRAFFIC].response.count(chunk, encoding);
  original(this)._write.call(this, chunk, encoding, done);
}

function measuredWritev(
  this: MeasuredStream,
  chunks: { chunk: Buffer | string; encoding: BufferEncoding }[],
  done: Written,
): void {
  for (const { chunk, encoding } of chunks) this[TRAFFIC].response.count(chunk, encoding);
  original(this)._writev?.call(this, chunks, done);
}

function measuredClose(this: MeasuredStream, code?: number, done?: () => void): void {
  noteClosing(this);
  original(this).close.call(this, code, done);
}

function measuredDestroy(this: MeasuredStream, error: Error | null, done: Written): void {
  noteClosing(this);
  original(this)._destroy.call(this, error, done);
}

/** Node does not say which end reset a stream, but one that the caller has reset is closed already. */
function noteClosing(stream: MeasuredStream): void {
  const { session } = stream;
  if (stream.closed || !session || session.destroyed || session.socket.destroyed) return;
  stream[CLOSED_HERE] = true;
}

/** Copies headers from an object, or from names and values in turn, which Node 24 takes too. */
function headersOf(given: OutgoingHttpHeaders | string[] = {}): Http2Headers {
  const headers = new Http2Headers(Object.create(null) as OutgoingHttpHeaders);
  if (Array.isArray(given)) {
    for (const [name, value] of new HeaderList(given).pairs())
      headers.add(name.toLowerCase(), value);
    return headers;
  }
  // The marks of sensitive headers are under a symbol.
  const fields = Object.assign(headers.fields, given);
  for (const name of Object.keys(fields)) {
    const lower = name.toLowerCase();
    if (lower === name) continue;
    fields[lower] = lower in fields ? [...headers.all(lower), ...headers.all(name)] : fields[name];
    delete fields[name];
  }
  return headers;
}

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
  const ended = (): void => connection.requestEnded();
  connection.establishedHttp2(session);
  session.emit = (event: string | symbol, ...given: unknown[]): boolean => {
    if (event !== 'stream') return emit(event, ...given);
    const [stream, fields, , flat] = given as [ServerHttp2Stream, IncomingHttpHeaders, 0, string[]];
    stream.on('error', ignore);
    connection.requestStarted();
    if (connection.limits.idleTimeoutMs) stream.on('close', ended);
    new Http2Request(connection, stream, fields, flat).judge(request =>
      request.handOver(() => serve(request, () => emit(event, ...given))),
    );
    return true;
  };
}

/** Guards every session of a server of ours, and returns the function that gives it a connection. */
export function guardStreams(
  server: Http2Server,
  serve: ServeStream,
): (connection: Connection) => void {
  /** A server that does its own TLS makes a session later, on a socket that shares only addresses. */
  const arriving = new Map<string, Connection>();
  /** Any other makes one at once. By then a caller that has reset its socket has no address. */
  let injected: Connection | undefined;

  server.on('session', session => {
    const ends = injected ? undefined : endsOf(session.socket);
    const connection = ends ? arriving.get(keyOf(ends)) : injected;
    if (connection?.awaited) guardSession(connection, session, serve);
    else session.destroy();
  });

  return connection => {
    injected = connection;
    try {
      server.emit('connection', forHttp2(connection.socket));
    } finally {
      injected = undefined;
    }
    if (!connection.awaited) return;
    const key = keyOf(connection.ends);
    arriving.set(key, connection);
    connection.onClose(() => arriving.get(key) === connection && arriving.delete(key));
  };
}

export function forHttp2(socket: Socket): Socket {
  // Node's HTTP/2 would never notice a caller that has hung up on a socket that stays half open.
  socket.allowHalfOpen = false;
  return asHttp2(socket);
}
