import {
  type ClientHttp2Session,
  type ClientHttp2Stream,
  constants,
  type IncomingHttpHeaders,
} from 'node:http2';
import { Readable } from 'node:stream';
import { errors } from 'undici';
import { messageOf } from '../../../util/errors';
import type { Controller, Outgoing, ResponseHandler } from '../sender';
import { TurnedAway } from '../turned-away';
import {
  addUpgradeFields,
  type Fields,
  flatten,
  type Payload,
  payloadOf,
  requestFields,
} from './message';

/** One request on one stream. */
export class StreamExchange implements Controller {
  private paused = false;
  private reason: Error | null = null;
  private stream: ClientHttp2Stream | undefined;
  /** Unlike `close`, it resets the stream without first ending the body as if that were whole. */
  private cancel: AbortController | undefined;
  private upload: Readable | undefined;
  /** Whether the handler has heard the last of it. */
  private over = false;
  /** Whether the server has sent any headers, and so has read the request, whatever it says later. */
  private heard = false;
  /** Set once the response has begun: how much of its body is to come, or NaN. */
  private bytesLeft: number | undefined;
  private trailers: string[] | undefined;

  constructor(
    private readonly request: Outgoing,
    private readonly handler: ResponseHandler,
  ) {}

  /** Calls `closed` once the stream has closed, or if there will be none. */
  start(session: ClientHttp2Session, scheme: string, closed: () => void): void {
    this.guard(() => this.handler.onRequestStart(this));
    try {
      if (!this.over) this.open(session, scheme);
    } catch (cause) {
      this.abort(
        cause instanceof TypeError
          ? new errors.InvalidArgumentError(cause.message)
          : asError(cause),
      );
    }
    if (this.stream) this.stream.once('close', closed);
    else closed();
  }

  pause(): void {
    this.paused = true;
    if (!this.over && this.bytesLeft !== undefined) this.stream?.pause();
  }

  resume(): void {
    this.paused = false;
    if (!this.over && this.bytesLeft !== undefined) this.stream?.resume();
  }

  abort(reason: Error): void {
    if (this.over) return;
    this.reason = reason;
    this.finish();
    this.handler.onResponseError(reason);
  }

  private open(session: ClientHttp2Session, scheme: string): void {
    const { upgrade, body } = this.request;
    if (upgrade && !session.remoteSettings.enableConnectProtocol) {
      throw new Error('the cluster asks for HTTP/2, and the server takes no upgrades over it');
    }
    const fields = requestFields(this.request, scheme);
    const isTunnel = fields[':method'] === 'CONNECT';
    const payload = isTunnel ? undefined : payloadOf(body, fields);
    const endStream = !payload && !isTunnel;
    this.cancel = endStream ? undefined : new AbortController();
    const signal = this.cancel?.signal;
    const stream = session.request(fields, signal ? { endStream, signal } : { endStream });
    this.stream = stream;
    stream.on('error', (error: Error) => {
      const crossed = session.closed && stream.rstCode === constants.NGHTTP2_REFUSED_STREAM;
      this.abort(crossed && !this.heard ? new TurnedAway(error) : error);
    });
    stream.on('close', () => {
      if (!this.over) this.abort(cutShort());
    });
    stream.on('headers', (headers: IncomingHttpHeaders) => this.guard(() => this.begin(headers)));
    stream.on('trailers', (trailers: IncomingHttpHeaders) => (this.trailers = flatten(trailers)));
    stream.on('response', headers => this.guard(() => this.respond(stream, headers, fields)));
    if (payload) this.write(stream, payload);
  }

  private write(stream: ClientHttp2Stream, payload: NonNullable<Payload>): void {
    if (payload instanceof Uint8Array) return void stream.end(payload);
    this.upload =
      payload instanceof Readable ? payload : Readable.from(payload, { objectMode: false });
    const { upload } = this;
    upload.on('error', error => this.abort(error));
    upload.once('close', () => {
      if (!upload.readableEnded) this.abort(new errors.RequestAbortedError());
    });
    upload.pipe(stream);
  }

  private begin(headers: IncomingHttpHeaders): void {
    this.heard = true;
    this.handler.onResponseStart(Number(headers[':status']), flatten(headers), '');
  }

  private respond(stream: ClientHttp2Stream, headers: IncomingHttpHeaders, sent: Fields): void {
    const status = Number(headers[':status']);
    if (sent[':method'] === 'CONNECT' && status >= 200 && status < 300) {
      const answer = { ...headers };
      if (this.request.upgrade) addUpgradeFields(answer, sent);
      this.over = true;
      this.handler.onRequestUpgrade(this.request.upgrade ? 101 : status, flatten(answer), stream);
      return;
    }
    const hasBody = sent[':method'] !== 'HEAD' && status !== 204 && status !== 304;
    this.bytesLeft = hasBody ? Number(headers['content-length']) : NaN;
    stream.on('data', (chunk: Buffer) => {
      this.bytesLeft = (this.bytesLeft ?? NaN) - chunk.length;
      this.guard(() => this.handler.onResponseData(chunk));
    });
    stream.on('end', () => this.guard(() => this.end(stream)));
    if (this.paused) stream.pause();
    this.begin(headers);
  }

  /** Node also ends the body of a stream that was reset, or whose connection was lost. */
  private end(stream: ClientHttp2Stream): void {
    if (stream.rstCode || (this.bytesLeft ?? 0) > 0) return this.abort(cutShort());
    this.finish();
    this.handler.onResponseEnd(this.trailers);
  }

  /** A response may be whole before the request is, and then the rest of that is not wanted. */
  private finish(): void {
    const { stream, upload, cancel } = this;
    this.over = true;
    upload?.unpipe().destroy();
    if (!stream || stream.destroyed || (!this.reason && stream.writableFinished)) return;
    if (cancel) return cancel.abort();
    stream.close(constants.NGHTTP2_CANCEL);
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

function asError(error: unknown): Error {
  return error instanceof Error ? error : new Error(messageOf(error));
}
