import { createHash } from 'node:crypto';
import { type ClientHttp2Stream, constants, type IncomingHttpHeaders } from 'node:http2';
import { Readable } from 'node:stream';
import { HeaderList } from '../../../routing/http-headers';
import { onEndStream } from '../../../util/http2';
import {
  asError,
  bytesOf,
  checkHeaderCount,
  MalformedResponse,
  type Outgoing,
  type PoolSettings,
  type RequestController,
  type ResponseHandler,
  UnprocessedRequest,
} from '../sender';
import { errors } from '../undici';
import { type Fields, toFields } from './fields';
import type { PooledSession } from './session';

/** One request on one stream. */
export class StreamExchange implements RequestController {
  private paused = false;
  private stream: ClientHttp2Stream | undefined;
  /** Unlike `close`, it resets the stream without first ending the body as if that were whole. */
  private cancel: AbortController | undefined;
  private upload: Readable | undefined;
  /** Whether the handler has heard the last of it. */
  private over = false;
  /** Whether the server has sent any headers, and so has read the request, whatever it says later. */
  private heard = false;
  private hasResponse = false;
  /** Whether the server has sent END_STREAM, after which nothing that it does matters. */
  private isWhole = false;
  /** After END_STREAM, it holds what the handler has yet to be given. */
  private rest: Buffer[] | undefined;
  private trailers: string[] | undefined;

  constructor(
    private readonly request: Outgoing,
    private readonly handler: ResponseHandler,
    private readonly owner: PooledSession,
  ) {}

  /** Whether its headers are still waiting in nghttp2's queue. */
  get isUnsent(): boolean {
    const { heard, stream } = this;
    return !heard && !stream?.closed && stream?.state.state === constants.NGHTTP2_STREAM_STATE_IDLE;
  }

  get unflushedBytes(): number {
    const { stream, upload } = this;
    if (!stream || !upload || stream.closed || stream.destroyed) return Infinity;
    return upload.readableLength + stream.writableLength;
  }

  start(): void {
    this.guard(() => this.handler.onRequestStart(this));
    try {
      if (!this.over) this.open();
    } catch (cause) {
      this.abort(
        cause instanceof TypeError
          ? new errors.InvalidArgumentError(cause.message)
          : asError(cause),
      );
    }
  }

  pause(): void {
    this.paused = true;
    if (!this.over && this.hasResponse) this.stream?.pause();
  }

  resume(): void {
    if (!this.paused) return;
    this.paused = false;
    // The handler may be inside `onResponseData`, or about to return from it.
    if (this.rest) process.nextTick(() => this.guard(() => this.deliverRest()));
    else if (!this.over && this.hasResponse) this.stream?.resume();
  }

  abort(reason: Error): void {
    if (this.over) return;
    this.over = true;
    this.leaveStream();
    this.handler.onResponseError(reason);
  }

  private open(): void {
    const { upgrade, body, trailers } = this.request;
    const { session, to } = this.owner;
    if (upgrade && !session.http2.remoteSettings.enableConnectProtocol) {
      throw new Error('the cluster asks for HTTP/2, and the server takes no upgrades over it');
    }
    const fields = requestFields(this.request, this.request.scheme ?? to.scheme);
    const isTunnel = fields[':method'] === 'CONNECT';
    const payload = isTunnel ? undefined : payloadOf(body, fields);
    const endStream = !payload && !isTunnel;
    this.cancel = endStream ? undefined : new AbortController();
    const signal = this.cancel?.signal;
    const options = signal ? { endStream, signal, waitForTrailers: !!trailers } : { endStream };
    const stream = session.http2.request(fields, options);
    if (trailers) stream.once('wantTrailers', () => this.sendTrailers(stream, trailers()));
    this.stream = stream;
    onEndStream(stream, () => {
      if (this.isWhole) return;
      this.isWhole = true;
      // This runs after the event for the headers or trailers that carried it.
      process.nextTick(() => this.guard(() => this.takeRest(stream)));
    });
    const fieldCounts: number[] = [];
    const { id } = stream;
    session.fieldCounts.set(id, fieldCounts);
    stream.on('error', (error: Error) => this.lost(stream, error));
    stream.on('close', () => {
      session.fieldCounts.delete(id);
      this.lost(stream, undefined);
      this.owner.release(this);
    });
    // Node's types leave out the last argument of these events.
    const onFields = (headers: IncomingHttpHeaders, _flags: number, raw: string[] = []): void =>
      this.guard(() => {
        this.heard = true;
        const status = Number(headers[':status']);
        // nghttp2 removes a `content-length` where it can mean nothing.
        const mayLack = status === 204 || (isTunnel && status < 300) ? 1 : 0;
        const flat = receivedFields(raw, (fieldCounts.shift() ?? 0) - mayLack, to.settings);
        if (this.hasResponse) this.trailers = flat;
        else if (status < 200) this.handler.onResponseStart(status, flat, '');
        else this.respond(stream, status, flat, fields);
      });
    stream.on('headers', onFields).on('response', onFields).on('trailers', onFields);
    if (payload instanceof Uint8Array) stream.end(payload);
    else if (payload) this.pipe(payload, stream);
  }

  private pipe(payload: AsyncIterable<Uint8Array>, stream: ClientHttp2Stream): void {
    this.upload = Readable.from(payload, { objectMode: false });
    this.upload.on('error', error => this.lost(stream, error)).pipe(stream);
  }

  private sendTrailers(stream: ClientHttp2Stream, flat: readonly string[]): void {
    try {
      stream.sendTrailers(toFields(withinLimit(flat)));
    } catch (error) {
      this.abort(asError(error));
      this.cancel?.abort();
    }
  }

  private respond(stream: ClientHttp2Stream, status: number, flat: string[], sent: Fields): void {
    const { upgrade } = this.request;
    if (sent[':method'] === 'CONNECT' && status >= 200 && status < 300) {
      if (upgrade) addUpgradeFields(flat, upgrade, sent);
      this.over = true;
      return this.handler.onRequestUpgrade(upgrade ? 101 : status, flat, stream);
    }
    this.hasResponse = true;
    stream.on('data', (chunk: Buffer) => this.guard(() => this.handler.onResponseData(chunk)));
    stream.on('end', () => this.lost(stream, undefined));
    if (this.paused) stream.pause();
    this.handler.onResponseStart(status, flat, '');
  }

  /** Node would drop what a slow reader has not read, if the stream were reset or its session lost. */
  private takeRest(stream: ClientHttp2Stream): void {
    const rest: Buffer[] = [];
    stream.removeAllListeners('data');
    for (let chunk: unknown; (chunk = stream.read());) rest.push(chunk as Buffer);
    if (!this.hasResponse || stream.readableLength > 0) throw cutShort();
    this.rest = rest;
    this.leaveStream();
    this.deliverRest();
  }

  private deliverRest(): void {
    for (let chunk; !this.paused && !this.over && (chunk = this.rest?.shift());) {
      this.handler.onResponseData(chunk);
    }
    if (this.over || this.rest?.length) return;
    this.over = true;
    this.handler.onResponseEnd(this.trailers);
  }

  private lost(stream: ClientHttp2Stream, cause: Error | undefined): void {
    if (this.over || this.isWhole) return;
    const { session } = this.owner;
    const error = cause ?? cutShort();
    const isRefused = !session.isOpen && stream.rstCode === constants.NGHTTP2_REFUSED_STREAM;
    const crossed = isRefused || (stream.id ?? 0) > session.lastStreamId;
    this.abort(crossed && !this.heard ? new UnprocessedRequest(error) : error);
  }

  /**
   * A response may be whole before the request is, and then the rest of that is not wanted. The
   * stream's `close` is not waited for, since a server that reads no more can hold that back.
   */
  private leaveStream(): void {
    const { stream, upload, cancel } = this;
    upload?.unpipe().destroy();
    this.owner.release(this);
    if (!stream || stream.destroyed) return;
    if (!this.isWhole || !stream.writableFinished) {
      if (cancel) cancel.abort();
      else if (!this.isWhole) stream.close(constants.NGHTTP2_CANCEL);
    }
    // It is not destroyed until what has arrived has been read.
    stream.resume();
  }

  private guard(call: () => void): void {
    try {
      if (!this.over) call();
    } catch (error) {
      this.abort(asError(error));
    }
  }
}

function cutShort(): Error {
  return new errors.SocketError('the HTTP/2 stream closed before the response was whole');
}

type Payload = Uint8Array | AsyncIterable<Uint8Array> | undefined;

/** A WebSocket's accept value is a hash of its key and this (RFC 6455, 1.3). */
const WEBSOCKET_GUID = '258EAFA5-E914-47DA-95CA-C5AB0DC85B11';
/** nghttp2 sends no more than 64 KiB, and Node then closes a connection that others are using. */
const MAX_REQUEST_HEADER_BYTES = 63 * 1024;
/** What nghttp2 reckons for each header, besides its name and value. */
const HEADER_OVERHEAD_BYTES = 12;

function requestFields({ method, path, headers, upgrade }: Outgoing, scheme: string): Fields {
  const fields = Object.create(null) as Fields;
  // An upgrade becomes an extended CONNECT (RFC 8441).
  fields[':method'] = upgrade ? 'CONNECT' : method;
  if (upgrade) fields[':protocol'] = upgrade;
  if (upgrade || method !== 'CONNECT') {
    fields[':scheme'] = scheme;
    fields[':path'] = path;
  }
  return toFields(withinLimit(headers, method.length + path.length), fields);
}

/** Throws if a request's headers or trailers, with `bytes` more, are too large to send. */
function withinLimit(flat: readonly string[], bytes = 0): readonly string[] {
  for (const text of flat) bytes += text.length + HEADER_OVERHEAD_BYTES / 2;
  if (bytes <= MAX_REQUEST_HEADER_BYTES) return flat;
  throw new errors.InvalidArgumentError(
    `its path and headers are over the ${MAX_REQUEST_HEADER_BYTES} bytes that HTTP/2 can send`,
  );
}

/** Gives `fields` the length of a body that is at hand, and keeps undici's rules for a wrong one. */
function payloadOf(body: Outgoing['body'], fields: Fields): Payload {
  const bytes = bytesOf(body ?? '');
  if (!bytes) return body as Payload;
  const declared = fields['content-length'];
  if (bytes.length > 0 && declared !== undefined && Number(declared) !== bytes.length) {
    throw new errors.RequestContentLengthMismatchError();
  }
  if (bytes.length > 0 || declared !== undefined) fields['content-length'] = String(bytes.length);
  return bytes.length > 0 ? bytes : undefined;
}

/**
 * A response's headers or trailers as they came, without the status. Node's object would join some
 * repeated ones and drop others. Throws if they are over a limit, or fewer than were `sent`.
 */
function receivedFields(raw: readonly string[], sent: number, settings: PoolSettings): string[] {
  const { maxResponseHeadersBytes } = settings;
  if (raw.length < 2 * sent) {
    throw new MalformedResponse('the response has a header that HTTP/2 forbids');
  }
  const flat = raw.slice(raw[0] === ':status' ? 2 : 0);
  const tooMany = checkHeaderCount(flat, settings);
  if (tooMany) throw tooMany;
  if (flat.reduce((bytes, text) => bytes + text.length, 0) > maxResponseHeadersBytes) {
    throw new MalformedResponse(`the response's headers exceed ${maxResponseHeadersBytes} bytes`);
  }
  return flat;
}

/** Makes the answer to an extended CONNECT into the one that HTTP/1.1 would have given. */
function addUpgradeFields(flat: string[], protocol: string, request: Fields): void {
  const key = request['sec-websocket-key']?.toString();
  flat.push('connection', 'upgrade', 'upgrade', protocol);
  if (key === undefined || new HeaderList(flat).get('sec-websocket-accept') !== undefined) return;
  const hash = createHash('sha1').update(key + WEBSOCKET_GUID);
  flat.push('sec-websocket-accept', hash.digest('base64'));
}
