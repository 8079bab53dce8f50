import type { Duplex } from 'node:stream';
import type { Dispatcher } from 'undici';
import { HeaderList } from '../../../routing/http-headers';
import { quote } from '../../../util/text';
import {
  checkHeaderCount,
  isFromSocket,
  MalformedResponse,
  type Outgoing,
  type RequestController,
  type ResponseHandler,
} from '../sender';
import type { Http1Sender, PooledConnection } from './sender';
import { DISGUISED_CONTINUE, MAX_STATUS_TEXT, type SocketGuard } from './socket-guard';

const CHUNKED = /^chunked\s*$/i;
/** So many names and values are remembered. Longer text is cheaper to decode than to compare. */
const REMEMBERED = 32;
const MAX_REMEMBERED_BYTES = 64;

/**
 * One request, which holds a pooled connection until its response ends. It is a handler of undici's
 * old kind, since for the new kind undici parses headers into an object.
 */
export class Http1Exchange implements Dispatcher.DispatchHandler, RequestController {
  private connection: PooledConnection | undefined = undefined;
  /** undici reports a disconnect before an upgrade, so the connection has none by then. */
  private guard: SocketGuard | undefined = undefined;
  /** Whether its connection was open before it came. */
  private isReused = false;
  private paused = false;
  private over = false;
  /** How much of the body is to come. It is NaN if chunked, and Infinity if nothing says. */
  private bytesLeft = Infinity;
  private endsWithClose = false;
  private stop: ((reason: Error) => void) | undefined = undefined;
  private proceed: (() => void) | undefined = undefined;

  constructor(
    private readonly request: Outgoing,
    private readonly handler: ResponseHandler,
    private readonly pool: Http1Sender,
  ) {}

  get unflushedBytes(): number {
    const socket = this.guard?.socket;
    return !socket || socket.destroyed ? Infinity : socket.writableLength;
  }

  private get keepsCase(): boolean {
    return this.pool.to.settings.http1?.headerCase === 'preserve';
  }

  send(connection: PooledConnection, isReused: boolean): void {
    this.connection = connection;
    this.isReused = isReused;
    const { method, path, headers, body, upgrade, scope } = this.request;
    const { settings, scheme } = this.pool.to;
    const isAbsolute = settings.http1?.sendFullyQualifiedUrl && path.startsWith('/');
    const options = {
      method,
      path: isAbsolute ? `${scheme}://${new HeaderList(headers).get('host')}${path}` : path,
      headers,
      body,
      upgrade,
      // Undefined leaves it to undici, which closes after a HEAD in case the server sends a body.
      reset: settings.maxRequestsPerConnection === 1 || undefined,
      // The name is never used, but without one undici works one out for every request.
      servername: 'unused',
      // Nothing is pipelined, so it would only have undici look at its queue once more.
      blocking: false,
    };
    if (scope) scope.runInAsyncScope(() => connection.client.dispatch(options, this));
    else connection.client.dispatch(options, this);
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
    this.guard = this.connection?.guard;
    const { upgradeOption, spellings } = this.request;
    this.guard?.requestStarted(upgradeOption, this.keepsCase ? spellings : undefined);
    this.handler.onRequestStart(this);
  }

  /** undici calls it just before it writes the end of a streamed body. */
  onRequestSent(): void {
    const trailers = this.request.trailers?.();
    if (trailers?.length) this.guard?.sendTrailers(trailers);
  }

  onHeaders(status: number, raw: Buffer[], resume: () => void): boolean {
    if (status === DISGUISED_CONTINUE) return true;
    const text = this.guard?.statusText ?? '';
    const headers = this.pool.decoder.decode(raw);
    const problem =
      checkHeaderCount(raw, this.pool.to.settings) ?? this.readFraming(status, text, headers);
    if (problem) {
      this.abort(problem);
      return true;
    }
    this.proceed = resume;
    const spellings = this.keepsCase ? raw.filter((_, i) => i % 2 === 0).map(String) : undefined;
    this.handler.onResponseStart(status, headers, text, spellings);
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
    this.guard?.upgraded();
    this.discardConnection();
    this.handler.onRequestUpgrade(status, this.pool.decoder.decode(raw ?? []), socket);
  }

  onData(chunk: Buffer): boolean {
    this.bytesLeft -= chunk.length;
    this.handler.onResponseData(chunk);
    // Paused on the last byte, undici would take a close that follows for a body cut short.
    return !this.paused || this.bytesLeft === 0;
  }

  onComplete(raw: readonly unknown[] | null): void {
    const { connection, pool } = this;
    if (!connection) return;
    const problem =
      this.endsWithClose && !this.guard?.endedCleanly()
        ? new Error('the connection was reset before the response was whole')
        : checkHeaderCount(raw, this.pool.to.settings);
    if (problem) return this.onError(problem);
    // The next request must not wait behind an upload that the server has no use for.
    if (this.guard?.socket.writableNeedDrain) pool.discard(connection);
    else pool.release(connection);
    this.connection = undefined;
    this.handler.onResponseEnd(raw?.length ? pool.decoder.decode(raw) : undefined);
  }

  onError(error: Error): void {
    this.discardConnection();
    if (this.over) return;
    // A server may reset a connection, or send it rubbish, between one request and the next.
    const isStale = this.isReused && !this.stop && isFromSocket(error);
    this.isReused = false;
    if (isStale) this.pool.sendOnNew(this);
    else this.handler.onResponseError(error);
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
      !isFramed && this.request.method !== 'HEAD' && status !== 204 && status !== 304;
    return undefined;
  }

  private discardConnection(): void {
    if (this.connection) this.pool.discard(this.connection);
    this.connection = undefined;
  }
}

function malformed(problem: string): Error {
  return new MalformedResponse(`the response is malformed: ${problem}`);
}

/** Decodes one endpoint's headers, most of which are the same from one response to the next. */
export class HeaderDecoder {
  private readonly last: { readonly sent: string; readonly text: string }[] = [];

  /** Names and values come in turn, and are Buffers whatever undici's types say. */
  decode(raw: readonly unknown[]): string[] {
    return raw.map((bytes, i) => this.textOf(bytes as Buffer, i));
  }

  private textOf(bytes: Buffer, i: number): string {
    const last = this.last[i];
    if (last && spells(bytes, last.sent)) return last.text;
    const sent = bytes.toString('latin1');
    const text = i % 2 === 0 ? sent.toLowerCase() : sent;
    if (i < REMEMBERED && sent.length < MAX_REMEMBERED_BYTES) this.last[i] = { sent, text };
    return text;
  }
}

function spells(bytes: Buffer, text: string): boolean {
  if (bytes.length !== text.length) return false;
  for (let i = 0; i < text.length; i++) if (bytes[i] !== text.charCodeAt(i)) return false;
  return true;
}
