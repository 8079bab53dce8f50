// Serves the HTTP/1.x requests that a client library writes to a MeshSocket, each by its own route.
import { AsyncResource } from 'node:async_hooks';
import type { Duplex } from 'node:stream';
import { clearImmediate, setImmediate } from 'node:timers';
import { AUTHORITY } from '../../inbound/caller';
import { forwardedTrailers, removeHopByHop, tokensOf } from '../../routing/hop-by-hop';
import { HeaderList } from '../../routing/http-headers';
import { HttpRequest, type RequestBody } from '../../routing/http-request';
import type { Failure, Flow, ResponseSink } from '../../routing/http-response';
import { TRAILERS } from '../../upstream/forward/body';
import type { Chunk, MeshSocket, Receiver } from '../../upstream/mesh-socket';
import { messageOf, XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { HttpRouter } from '../router';
import { invalid, MAX_PIECE_BYTES, type RequestHead, RequestParser } from './http1-parser';
import { ResponseEncoder } from './http1-response';
import { receiveTunnel } from './http1-tunnel';

const ABSOLUTE = /^(https?):\/\/([^/?]*)\/?(.*)$/i;
/** So much of a response may gather in one turn of the event loop, before its endpoint is paused. */
const MAX_WAITING_BYTES = 1024 * 1024;
/** So much does not wait for the turn to end, since V8 frees buffers cheaply only if they die young. */
const PROMPT_BYTES = 16 * 1024;
const BAD_REQUEST =
  'HTTP/1.1 400 Bad Request\r\ncontent-length: 11\r\ncontent-type: text/plain\r\n' +
  'server: envoy\r\nconnection: close\r\n\r\nBad Request';

/** `dialled` names the Listener, while each request's own host picks the virtual host. */
export function receiveHttp1(socket: MeshSocket, router: HttpRouter, dialled: string): Receiver {
  return new Http1Receiver(socket, router, dialled);
}

/**
 * Pipelined requests are served one at a time, as in Envoy. Whatever the application is to hear waits
 * for a later tick, so that it never runs inside its own `write` or inside the router. A response's end
 * waits for the end of the event loop's turn, so that a loop of requests that are answered locally
 * cannot starve everything else.
 */
class Http1Receiver implements Receiver {
  readonly parser = new RequestParser();
  /** Events have the async context of their request's writer, as on a socket that an agent reuses. */
  private scope = new AsyncResource('xds-mesh');
  private exchange: Exchange | undefined = undefined;
  /** Tells the application that its last write has been taken. */
  private written: (() => void) | undefined = undefined;
  private hasEnded = false;
  /** Whether no more requests will be served. */
  private isOver = false;
  private isFull = false;
  private flushing: NodeJS.Immediate | undefined = undefined;
  private failure: XdsError | undefined = undefined;
  /** How many bytes of whole responses the socket has been given. */
  private wholeBytes = 0;

  constructor(
    readonly socket: MeshSocket,
    private readonly router: HttpRouter,
    private readonly dialled: string,
  ) {}

  write(chunks: readonly Chunk[], done: () => void): void {
    // What follows the last request is dropped, but no faster than other work can be done.
    if (this.isOver) return void setImmediate(done);
    this.parser.feed(chunks);
    this.written = done;
    if (this.exchange) {
      this.exchange.wakeUpload();
    } else {
      this.scope = new AsyncResource('xds-mesh');
      this.serveNext();
    }
    this.releaseWrite();
  }

  end(done: () => void): void {
    this.hasEnded = true;
    if (!this.exchange) this.serveNext();
    else if (this.parser.isMidRequest) this.fail(cutShort());
    done();
  }

  resume(): void {
    if (!this.isFull) return;
    this.isFull = false;
    if (this.exchange) this.exchange.resume();
    else this.flushSoon();
  }

  closed(): void {
    this.isOver = true;
    // The application may connect the same socket again, and nothing of ours may reach it then.
    clearImmediate(this.flushing);
    this.exchange?.abort(new Error('The caller disconnected'));
    this.exchange = this.written = this.failure = undefined;
  }

  /** The application may write again once all of its last write has been read. */
  releaseWrite(): void {
    const { written } = this;
    if (!written || !this.parser.isEmpty) return;
    this.written = undefined;
    written();
  }

  /**
   * A real socket never ends a write in a microtask. If ours did, between a request's `write` and the
   * tick that passes it on, Node 26 would never emit the `drain` that it has promised.
   */
  releaseWriteSoon(): void {
    if (this.written) setImmediate(() => this.releaseWrite());
  }

  fail(error: XdsError): void {
    if (this.isOver) return;
    this.isOver = true;
    this.failure = error;
    this.exchange?.abort(error);
    this.exchange = undefined;
    this.flushSoon();
  }

  flushSoon(): void {
    this.flushing ??= setImmediate(this.flushInScope);
  }

  flushPromptly(): void {
    process.nextTick(() => {
      if (this.exchange?.response.isEnded === false) this.scope.runInAsyncScope(() => this.flush());
    });
  }

  private readonly flushInScope = (): void => {
    this.flushing = undefined;
    this.scope.runInAsyncScope(() => this.flush());
  };

  private flush(): void {
    const { exchange, socket, failure } = this;
    if (failure) return this.report(failure);
    if (exchange) {
      const { response, backend } = exchange;
      const { isEnded } = response;
      if (backend) return this.openTunnel(backend, response);
      for (const piece of response.take()) {
        this.isFull = !socket.push(piece);
        if (this.exchange !== exchange) return;
      }
      if (!isEnded) return this.isFull ? exchange.pause() : exchange.resume();
      this.exchange = undefined;
      this.wholeBytes = socket.bytesRead;
      if (response.closes) return this.finish();
      // Nothing more will come, and no server will close it if its response is never read.
      socket.unref();
    }
    this.serveNext();
    this.releaseWrite();
  }

  private serveNext(): void {
    const { parser } = this;
    // A caller that pipelines and does not read would otherwise fill memory with responses.
    if (this.isOver || (this.isFull && !parser.isEmpty)) return;
    try {
      const head = parser.readHead();
      if (head) {
        if (this.wholeBytes > 0) this.socket.ref();
        this.exchange = new Exchange(this, head);
        this.exchange.send(this.router, this.dialled);
      } else if (this.hasEnded) {
        if (parser.isMidRequest) throw cutShort();
        this.finish();
      }
    } catch (error) {
      if (this.router.answersFailures) this.refuse(asRefusal(error));
      else this.fail(asRefusal(error));
    }
  }

  private refuse({ message }: XdsError): void {
    this.router.log.trace?.(`A request got 400: ${message}`);
    this.isOver = true;
    this.exchange = undefined;
    this.flushing = setImmediate(() => {
      this.socket.push(Buffer.from(BAD_REQUEST));
      this.finish();
    });
  }

  private finish(): void {
    this.isOver = true;
    this.dropWrite();
    this.socket.push(null);
    // As Node does, so that the end is noticed though nobody reads.
    this.socket.read(0);
  }

  private dropWrite(): void {
    if (this.written) setImmediate(this.written);
    this.written = undefined;
  }

  /** A destroyed socket loses what is unread, so the responses that were whole are read first. */
  private report(failure: XdsError): void {
    const { socket } = this;
    if (socket.bytesRead - socket.readableLength >= this.wholeBytes) return socket.fail(failure);
    this.dropWrite();
    // Unlike `once`, this does not set the socket flowing.
    socket.prependOnceListener('data', () => this.flushSoon());
  }

  private openTunnel(backend: Duplex, response: ResponseEncoder): void {
    const { socket, written } = this;
    const tunnel = receiveTunnel(socket, backend, this.scope, this.router.clock);
    this.exchange = this.written = undefined;
    this.isOver = true;
    const early = this.parser.takeRest();
    socket.attach(tunnel, early, written);
    if (this.hasEnded) backend.end();
    for (const piece of response.take()) socket.push(piece);
  }
}

/** One request, from its head to the end of its response. */
class Exchange implements ResponseSink {
  readonly response: ResponseEncoder;
  /** It is set once the endpoint has agreed to an upgrade. */
  backend: Duplex | undefined = undefined;
  private readonly options: readonly string[];
  private flow: Flow | undefined = undefined;
  private isPaused = false;
  private isUploading = false;
  private hasResponse = false;
  private isOver = false;
  private wake: (() => void) | undefined = undefined;
  private offer: string | undefined = undefined;

  constructor(
    private readonly receiver: Http1Receiver,
    private readonly head: RequestHead,
  ) {
    const connection = head.headers.get('connection');
    const options = connection === 'keep-alive' ? [connection] : tokensOf(connection);
    const keepsAlive = !head.isHttp10 || options.includes('keep-alive');
    this.options = options;
    this.response = new ResponseEncoder(head, keepsAlive && !options.includes('close'));
  }

  /** Throws an XdsError if the request cannot be routed as it was written. */
  send(router: HttpRouter, dialled: string): void {
    const { head } = this;
    const needsHost = router.answersFailures && !head.isHttp10;
    if (needsHost && !head.headers.get('host')) throw invalid('has no host');
    const expectation = head.headers.get('expect');
    if (expectation !== undefined && expectation.toLowerCase() !== '100-continue') {
      throw invalid(`expects ${quote(expectation)}, which the mesh cannot promise`);
    }
    this.offer = this.options.includes('upgrade') ? offerOf(head) : undefined;
    const option = this.offer && upgradeOptionOf(head.headers);
    const request = toRequest(head, dialled);
    request.upgrade = this.offer;
    request.upgradeOption = option;
    if (head.length !== 0) request.body = this.readBody(expectation !== undefined);
    if (expectation !== undefined && !this.isUploading) this.inform(100, new HeaderList());
    this.flow = router.send(request, this);
    if (this.isOver) this.flow.abort(new Error('The request is over'));
  }

  wakeUpload(): void {
    this.wake?.();
  }

  pause(): void {
    this.isPaused = true;
    this.flow?.pause();
  }

  resume(): void {
    if (!this.isPaused) return;
    this.isPaused = false;
    this.flow?.resume();
  }

  abort(reason: Error): void {
    this.isOver = true;
    this.flow?.abort(reason);
    this.backend?.destroy();
  }

  inform(status: number, headers: HeaderList): void {
    // They are only hints, and an endpoint could send them without end to a caller that is not reading.
    if (this.isPaused) return;
    try {
      this.response.inform(status, headers);
    } catch (cause) {
      return this.unusable(cause);
    }
    this.receiver.flushSoon();
  }

  start(status: number, headers: HeaderList, statusText?: string): void {
    this.hasResponse = true;
    removeHopByHop(headers);
    try {
      this.response.start(status, headers, statusText);
    } catch (cause) {
      return this.unusable(cause);
    }
    this.receiver.flushSoon();
  }

  data(chunk: Buffer): void {
    if (this.isOver) return;
    try {
      this.response.write(chunk);
    } catch (cause) {
      return this.unusable(cause);
    }
    const { waitingBytes } = this.response;
    if (waitingBytes > MAX_WAITING_BYTES) this.pause();
    const hasJustFilled =
      waitingBytes >= PROMPT_BYTES && waitingBytes - chunk.length < PROMPT_BYTES;
    if (hasJustFilled) this.receiver.flushPromptly();
    this.receiver.flushSoon();
  }

  end(trailers: HeaderList | undefined): void {
    if (this.isOver) return;
    try {
      this.response.end(trailers);
    } catch (cause) {
      return this.unusable(cause);
    }
    this.isOver = true;
    // The rest of the body has nowhere to go, and only a close tells the caller to stop sending it.
    if (this.isUploading) this.response.closes = true;
    this.receiver.flushSoon();
  }

  upgrade(status: number, headers: HeaderList, backend: Duplex): void {
    const { response } = this;
    this.backend = backend.on('error', () => undefined).pause();
    backend.allowHalfOpen = true;
    const protocol = headers.get('upgrade') ?? this.offer ?? '';
    const option = upgradeOptionOf(headers);
    removeHopByHop(headers);
    headers.flat.push('connection', option, 'upgrade', protocol);
    response.closes = false;
    try {
      response.start(status, headers);
    } catch (cause) {
      return this.unusable(cause);
    }
    this.end(undefined);
  }

  fail({ error }: Failure): void {
    this.receiver.fail(error);
  }

  private unusable(cause: unknown): void {
    const problem = `The response cannot be passed on: ${messageOf(cause)}`;
    this.receiver.fail(new XdsError('UPSTREAM_FAILED', problem, { cause }));
  }

  /** A small body that came with its head is sent whole, which costs far less than a stream. */
  private readBody(awaitsContinue: boolean): RequestBody {
    const { parser } = this.receiver;
    const pieces: Buffer[] = [];
    let size = 0;
    let piece;
    const limit = this.head.length > MAX_PIECE_BYTES ? 0 : MAX_PIECE_BYTES;
    while (size <= limit && Buffer.isBuffer((piece = parser.readBody()))) {
      pieces.push(piece);
      size += piece.length;
    }
    const start = Buffer.concat(pieces, size);
    if (piece === 'end' && parser.trailers.length === 0) return start;
    this.isUploading = true;
    const body = this.upload(start, awaitsContinue);
    const isChunked = Number.isNaN(this.head.length);
    const trailers = isChunked ? () => forwardedTrailers(parser.trailers) : undefined;
    // undici takes any async iterable, though its types name only streams.
    return Object.assign(body, { [TRAILERS]: trailers }) as unknown as RequestBody;
  }

  /**
   * Its reader copies each piece before it asks for the next, so they can be views of the application's
   * own memory. It never ends once the exchange is over, since that would pass a part off as the whole.
   */
  private async *upload(start: Buffer, awaitsContinue: boolean): AsyncGenerator<Buffer> {
    const { receiver } = this;
    const { socket } = receiver;
    // A request that is refused before its body is wanted need never send it.
    if (awaitsContinue && !this.isOver && !this.hasResponse) this.inform(100, new HeaderList());
    if (start.length > 0) yield start;
    for (let piece; (piece = this.readPiece()) !== 'end';) {
      if (piece) {
        // A long write that is making progress is not idle.
        if (socket.timeout) socket.setTimeout(socket.timeout);
        yield piece;
      } else {
        await new Promise<void>(resolve => {
          this.wake = resolve;
          receiver.releaseWriteSoon();
        });
      }
    }
    this.isUploading = false;
    receiver.releaseWriteSoon();
  }

  private readPiece(): Buffer | 'end' | undefined {
    try {
      return this.isOver ? undefined : this.receiver.parser.readBody();
    } catch (error) {
      return void this.receiver.fail(asRefusal(error));
    }
  }
}

function toRequest(head: RequestHead, dialled: string): HttpRequest {
  const { method, headers } = head;
  if (method === 'CONNECT') throw invalid('is a CONNECT, which the mesh does not route');
  let { target } = head;
  let authority = headers.get('host') || dialled;
  if (!target.startsWith('/')) {
    const [, scheme, host = '', rest] = ABSOLUTE.exec(target) ?? [];
    if (!scheme) throw invalid('has a target that is neither a path nor an http: URL');
    if (scheme.length > 4) throw invalid('is for an https: URL, which might be sent unencrypted');
    [authority, target] = [host, `/${rest}`];
  }
  if (authority !== dialled && !AUTHORITY.test(authority)) {
    throw invalid('has a host that is not valid, or more than one');
  }
  const te = headers.get('te');
  removeHopByHop(headers);
  headers.removeWhere(name => name === 'host' || name === 'expect' || name === 'http2-settings');
  if (te && tokensOf(te).includes('trailers')) headers.add('te', 'trailers');
  const request = new HttpRequest(method, authority, target, headers, null);
  request.hideFromTracers();
  if (authority !== dialled) request.dialled = dialled;
  if (head.isHttp10) request.protocol = 'HTTP/1.0';
  return request;
}

/**
 * A server may ignore an offer, and must in HTTP/1.0 (RFC 9110, section 7.8). One of h2c is ignored too,
 * since its tunnel would carry requests that no route sees.
 */
function offerOf({ headers, isHttp10, length }: RequestHead): string | undefined {
  const offer = headers.get('upgrade');
  return !offer || isHttp10 || length !== 0 || tokensOf(offer).includes('h2c') ? undefined : offer;
}

/** A sidecar keeps the sender's spelling, and some WebSocket libraries know only `Upgrade`. */
function upgradeOptionOf(headers: HeaderList): string {
  return /\bupgrade\b/i.exec(headers.get('connection') ?? '')?.[0] ?? 'upgrade';
}

const cutShort = (): XdsError => invalid('was cut short by the end of its connection');

const asRefusal = (error: unknown): XdsError =>
  error instanceof XdsError ? error : invalid(`could not be read: ${messageOf(error)}`);
