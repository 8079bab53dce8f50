import type { AsyncResource } from 'node:async_hooks';
import type { Duplex } from 'node:stream';
import type { Dispatcher } from 'undici';
import { LeanSocket } from '../../security/dial/lean-socket';
import { quote } from '../../util/text';
import { type ClientPool, type Errand, isFromSocket, type Line } from './client-pool';
import { MalformedResponse, tooManyHeaders } from './failures';
import type { HeaderDecoder } from './header-decoder';
import type { Controller, Outgoing, ResponseHandler } from './sender';
import { DISGUISED_CONTINUE, MAX_STATUS_TEXT } from './socket-guard';

const CHUNKED = /^chunked\s*$/i;

/** What the requests to one endpoint share. */
export interface Http1Context {
  readonly pool: ClientPool;
  readonly decoder: HeaderDecoder;
  readonly maxHeadersCount: number;
}

/** A handler of undici's old kind. For the new kind, undici parses headers into an object. */
export class RawHandler implements Errand, Controller {
  line: Line | undefined = undefined;
  reusesLine = false;
  private paused = false;
  private over = false;
  /** How much of the body is to come. NaN if it is chunked, and Infinity if nothing says. */
  private bytesLeft = Infinity;
  private endsWithClose = false;
  private stop: ((reason: Error) => void) | undefined = undefined;
  private proceed: (() => void) | undefined = undefined;

  constructor(
    readonly options: Dispatcher.DispatchOptions,
    private readonly request: Outgoing,
    private readonly handler: ResponseHandler,
    private readonly context: Http1Context,
  ) {}

  get scope(): AsyncResource | undefined {
    return this.request.scope;
  }

  pause(): void {
    this.paused = true;
  }

  resume(): void {
    if (!this.paused) return;
    this.paused = false;
    this.proceed?.();
  }

  abort(reason: Error): void {
    this.stop?.(reason);
  }

  onConnect(abort: (reason: Error) => void): void {
    this.stop = abort;
    this.line?.guard?.requestStarted();
    this.handler.onRequestStart(this);
  }

  /** undici calls it just before it writes the end of a streamed body. */
  onRequestSent(): void {
    const trailers = this.request.trailers?.();
    if (trailers?.length) this.line?.guard?.sendTrailers(trailers);
  }

  onHeaders(status: number, raw: Buffer[], resume: () => void): boolean {
    if (status === DISGUISED_CONTINUE) return true;
    const text = this.line?.guard?.statusText ?? '';
    const headers = this.context.decoder.decode(raw);
    const problem = this.checkCount(raw) ?? this.readFraming(status, text, headers);
    if (problem) {
      this.abort(problem);
      return true;
    }
    this.proceed = resume;
    this.handler.onResponseStart(status, headers, text);
    // Paused with no body to come, undici would take a close that follows for a response cut short.
    if (status !== 304) return !this.paused || status === 204 || this.bytesLeft === 0;
    if (this.bytesLeft === 0 || this.bytesLeft === Infinity) return true;
    // A 304 may describe the body that it lacks (RFC 9110, 8.6), and undici would miss that body.
    // The connection goes, in case the server does send it.
    this.over = true;
    this.abort(new Error('the response is complete'));
    this.handler.onResponseEnd(undefined);
    return true;
  }

  onUpgrade(status: number, raw: Buffer[] | string[] | null, socket: Duplex): void {
    this.line?.guard?.upgraded();
    this.discardLine();
    if (socket instanceof LeanSocket) socket.isDrained = false;
    const headers = this.context.decoder.decode((raw ?? []) as Buffer[]);
    this.handler.onRequestUpgrade(status, headers, socket);
  }

  onData(chunk: Buffer): boolean {
    this.bytesLeft -= chunk.length;
    this.handler.onResponseData(chunk);
    // Paused on the last byte, undici would take a close that follows for a body cut short.
    return !this.paused || this.bytesLeft === 0;
  }

  /** Trailers are Buffers, whatever undici's types say. */
  onComplete(raw: readonly unknown[] | null): void {
    const { line, context } = this;
    if (!line) return;
    const problem =
      this.endsWithClose && !line.guard?.endedCleanly() ? cutShort() : this.checkCount(raw);
    if (problem) return this.onError(problem);
    // The next request must not wait behind an upload that the server has no use for.
    if (line.guard?.socket.writableNeedDrain) context.pool.discard(line);
    else context.pool.release(line);
    this.line = undefined;
    this.handler.onResponseEnd(raw?.length ? context.decoder.decode(raw as Buffer[]) : undefined);
  }

  onError(error: Error): void {
    this.discardLine();
    if (this.over) return;
    // A server may reset a connection, or send it rubbish, between one request and the next.
    const isStale = this.reusesLine && !this.stop && isFromSocket(error);
    if (!isStale || !this.context.pool.resend(this)) this.handler.onResponseError(error);
  }

  private checkCount(raw: readonly unknown[] | null): Error | undefined {
    const { maxHeadersCount } = this.context;
    return raw && raw.length > 2 * maxHeadersCount ? tooManyHeaders(maxHeadersCount) : undefined;
  }

  /** Notes how the body ends, or gives what is wrong with a response that undici has let through. */
  private readFraming(status: number, text: string, headers: string[]): Error | undefined {
    if (status < 100 || status === 101) return malformed(`the status ${status} is out of place`);
    if (status < 200) return undefined;
    if (text.length > MAX_STATUS_TEXT) return malformed('its status text is too long');
    for (let i = 0; i < headers.length; i += 2) {
      const name = headers[i];
      const value = headers[i + 1] as string;
      if (name === 'content-length') this.bytesLeft = Number(value);
      if (name !== 'transfer-encoding') continue;
      // Any other coding would reach the caller undecoded, and without the header that names it.
      if (!CHUNKED.test(value)) return malformed(`its transfer-encoding is ${quote(value)}`);
      this.bytesLeft = NaN;
    }
    const isFramed = this.bytesLeft !== Infinity;
    if (status === 204 && isFramed && this.bytesLeft !== 0) return malformed('a 204 has no body');
    this.endsWithClose =
      !isFramed && this.options.method !== 'HEAD' && status !== 204 && status !== 304;
    return undefined;
  }

  private discardLine(): void {
    if (this.line) this.context.pool.discard(this.line);
    this.line = undefined;
  }
}

function malformed(problem: string): Error {
  return new MalformedResponse(`the response is malformed: ${problem}`);
}

function cutShort(): Error {
  return new Error('the connection was reset before the response was whole');
}
