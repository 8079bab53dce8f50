// One stream of an HTTP/2 caller, from its headers until nothing is held for it. It knows nothing
// of what carries the session.
import { constants, type IncomingHttpHeaders, type ServerHttp2Stream } from 'node:http2';
import { type Duplex, Readable } from 'node:stream';
import { forwardedTrailers } from '../../routing/hop-by-hop';
import { HeaderList } from '../../routing/http-headers';
import { HttpRequest } from '../../routing/http-request';
import type { Failure, Flow, ResponseSink } from '../../routing/http-response';
import { flagOf, framed, setGrpcStatus } from '../../routing/local-response';
import { TRAILERS } from '../../upstream/forward/body';
import { type Fields, toFields } from '../../upstream/http/http2/fields';
import { XdsError } from '../../util/errors';
import { resetStream } from '../../util/http2';
import type { HttpRouter } from '../router';

const HEADERS_ONLY = { endStream: true, sendDate: false };
const WITH_BODY = { waitForTrailers: true, sendDate: false };
const ignore = (): void => undefined;

/**
 * Gives the caller the cause of the reset that is to follow, and returns false if it has no way to.
 */
export type ExplainReset = (streamId: number, cause: XdsError) => boolean;

export class Http2Exchange implements ResponseSink {
  readonly request: HttpRequest;
  private readonly body: StreamBody | undefined;
  private flow: Flow | undefined = undefined;
  /** Headers with a gRPC status wait for the end, since they must go in the frame that has it. */
  private held: Fields | undefined = undefined;
  private paused = false;
  private over = false;

  /** `raw` has the names and values in turn, as they were sent. */
  constructor(
    private readonly stream: ServerHttp2Stream,
    fields: IncomingHttpHeaders,
    raw: readonly string[],
    /** It is unset for a caller that is to see a sidecar's bare resets. */
    private readonly explainReset: ExplainReset | undefined,
  ) {
    const { ':method': method = '', ':path': path = '', ':authority': authority } = fields;
    const headers = headersOf(raw, fields.cookie);
    const request = new HttpRequest(method, authority ?? fields.host ?? '', path, headers, null);
    request.protocol = 'HTTP/2';
    this.request = request;
    // gRPC has no trailers in a request, and allowing for them costs each call a frame.
    this.body = stream.endAfterHeaders ? undefined : new StreamBody(stream, !request.isGrpc);
    request.body = this.body ?? null;
    // A reset comes as `aborted` at once, while `close` may wait for the body to be read.
    const abort = (): void => this.abort();
    stream.on('error', ignore).on('aborted', abort).on('close', abort);
  }

  /** The request may be edited until this is called. */
  run(router: HttpRouter): void {
    const { stream, request } = this;
    if (this.isGone) return this.abort();
    if (request.method === 'CONNECT') {
      const error = new XdsError('UNSUPPORTED_ACTION', 'CONNECT is not supported over HTTP/2');
      return this.fail({ error, status: 501 });
    }
    // An HTTP/1 endpoint would take a URL's host in place of the one that was routed.
    if (!request.path.startsWith('/')) {
      const error = new XdsError('REQUEST_INVALID', 'The request has a :path that is not a path');
      return this.fail({ error, status: 400 });
    }
    // The router removes the header, so no endpoint would answer it.
    if (this.body && request.headers.get('expect')?.toLowerCase() === '100-continue') {
      this.inform(100, new HeaderList());
    }
    if (!this.body) stream.resume();
    this.flow = router.send(request, this);
    if (this.paused) this.flow.pause();
  }

  inform(status: number, headers: HeaderList): void {
    if (!this.isGone) this.stream.additionalHeaders(fieldsOf(status, headers));
  }

  start(status: number, headers: HeaderList): void {
    if (this.isGone) return;
    const fields = fieldsOf(status, headers);
    if ('grpc-status' in fields) this.held = fields;
    else this.stream.respond(fields, WITH_BODY);
  }

  data(chunk: Buffer): void {
    const { stream } = this;
    if (this.isGone) return;
    this.sendHeld();
    // Node has ended the stream already if the method or the status allows no body.
    if (stream.writableEnded || stream.write(chunk) || this.paused) return;
    this.paused = true;
    this.flow?.pause();
    stream.once('drain', () => {
      this.paused = false;
      this.flow?.resume();
    });
  }

  end(trailers: HeaderList | undefined): void {
    const { stream, held } = this;
    if (this.isGone) return;
    const fields = toFields(trailers?.flat ?? []);
    if (held && !trailers) stream.respond(held, HEADERS_ONLY);
    else this.sendHeld();
    this.over = true;
    this.body?.destroy();
    if (stream.writableEnded) return this.refuseRest();
    stream.once('wantTrailers', () => {
      stream.sendTrailers(fields);
      this.refuseRest();
    });
    stream.end();
  }

  /** No request of ours asks for an upgrade. */
  upgrade(_status: number, _headers: HeaderList, socket: Duplex): void {
    socket.destroy();
    const error = new XdsError('UPSTREAM_FAILED', 'The endpoint switched protocols unasked');
    this.fail({ error, status: 502 });
  }

  fail(failure: Failure): void {
    const { stream, request } = this;
    if (this.isGone) return;
    const { error, status, grpcStatus, headers = new HeaderList() } = failure;
    const response = { status, grpcStatus, headers, body: Buffer.from(error.message) };
    const { headersSent } = stream;
    this.held = undefined;
    if (request.isGrpc && headersSent && this.explainReset) {
      const trailers = new HeaderList();
      setGrpcStatus(trailers, response);
      return this.end(trailers);
    }
    const isExplained = !request.isGrpc && this.explainReset?.(stream.id ?? 0, error);
    if (isExplained || headersSent) return resetStream(stream, constants.NGHTTP2_INTERNAL_ERROR);
    const answer = framed(response, request, flagOf(failure));
    this.start(answer.status, answer.headers);
    if (answer.body.length > 0) this.data(answer.body);
    this.end(undefined);
  }

  /** Node throws at a write to a stream that has been reset. */
  private get isGone(): boolean {
    return this.over || this.stream.closed || this.stream.destroyed;
  }

  private sendHeld(): void {
    if (this.held) this.stream.respond(this.held, WITH_BODY);
    this.held = undefined;
  }

  /** Tells a caller that is still sending to stop, once the response has left (RFC 9113, 8.1). */
  private refuseRest(): void {
    const { stream } = this;
    if (this.body && !stream.readableEnded) setImmediate(() => stream.close());
  }

  private abort(): void {
    if (this.over) return;
    this.over = true;
    this.flow?.abort(new Error('The caller reset the stream'));
    this.body?.destroy();
  }
}

/** HTTP/2 may split a request's cookies, which HTTP/1.1 must have in one line (RFC 9113, 8.2.3). */
function headersOf(raw: readonly string[], cookie: string | undefined): HeaderList {
  const headers = new HeaderList();
  for (let i = 0; i < raw.length; i += 2) {
    const name = raw[i] as string;
    if (name[0] === ':' || name === 'host' || name === 'cookie') continue;
    headers.add(name, raw[i + 1] as string);
  }
  if (cookie !== undefined) headers.add('cookie', cookie);
  return headers;
}

function fieldsOf(status: number, headers: HeaderList): Fields {
  const fields = Object.create(null) as Fields;
  fields[':status'] = `${status}`;
  return toFields(headers.flat, fields);
}

/** A request's body. Destroying it spares the stream, which still has an answer to carry. */
class StreamBody extends Readable {
  readonly [TRAILERS]: (() => string[]) | undefined;

  constructor(
    private readonly stream: ServerHttp2Stream,
    mayHaveTrailers: boolean,
  ) {
    super();
    if (mayHaveTrailers) {
      let trailers: string[] = [];
      stream.once('trailers', (_: unknown, __: unknown, raw: string[] = []) => (trailers = raw));
      this[TRAILERS] = () => forwardedTrailers(trailers);
    }
    stream.on('data', (chunk: Buffer) => {
      if (!this.destroyed && !this.push(chunk)) stream.pause();
    });
    // Node also ends the body of a stream that is reset, and a part must not pass for the whole.
    stream.on('end', () => {
      if (!this.destroyed && !stream.closed) this.push(null);
    });
  }

  override _read(): void {
    this.stream.resume();
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    // A stream is not destroyed until all that has arrived has been read.
    this.stream.resume();
    done(error);
  }
}
