// Serves HTTP/2 streams from a node:http server. Frameworks such as Express replace the prototypes
// of a request and its response, so they need real ones: each stream is replayed as HTTP/1.1 over a
// connection in memory.
import { randomBytes } from 'node:crypto';
import {
  Agent,
  ClientRequest,
  type IncomingHttpHeaders,
  type IncomingMessage,
  type ServerResponse,
} from 'node:http';
import type { ServerHttp2Stream } from 'node:http2';
import { Duplex, type DuplexOptions } from 'node:stream';
import { HOP_BY_HOP, tokensOf } from '../routing/hop-by-hop';
import { HeaderList } from '../routing/http-headers';
import { onEndStream } from '../util/http2';
import type { Ends } from './caller';
import type { Http2Request } from './http2';

const MAX_IDLE_PIPES = 64;
const WEBSOCKET_KEY = 'sec-websocket-key';
/** The limit is generous, since it is the application that writes these headers. */
const MAX_RESPONSE_HEADER_BYTES = 2 ** 20;
/** For any other method, Node announces a chunked body unless it is given a length. */
const BODILESS = new Set(['GET', 'HEAD', 'DELETE', 'OPTIONS', 'TRACE']);
const NOT_BRIDGED = new Set([...HOP_BY_HOP, 'http2-settings']);
const WRITTEN_APART = new Set([...NOT_BRIDGED, 'host', 'cookie', 'content-length']);

/** Pools the pipes of one HTTP/2 connection, so that no two callers ever share one. */
export class Bridge extends Agent {
  constructor(
    private readonly ends: Ends,
    private readonly connect: (pipe: Pipe) => void,
  ) {
    super({ keepAlive: true, maxFreeSockets: MAX_IDLE_PIPES });
  }

  override createConnection(): Duplex {
    const [near, far] = Pipe.pair(callback => process.nextTick(callback));
    const { remoteAddress, remotePort, localAddress, localPort } = this.ends;
    const address = (): object => ({ address: localAddress, port: localPort });
    this.connect(
      Object.assign(far, { remoteAddress, remotePort, localAddress, localPort, address }),
    );
    return near;
  }

  /** What a handler writes past the length that it announced must not answer the next request. */
  override keepSocketAlive(near: Pipe): boolean {
    const { response, writableLength } = near.other;
    const isDone = !!response?.writableEnded && !near.other.request?.upgrade;
    near.isPooled = isDone && writableLength + near.readableLength === 0;
    near.other.request = near.other.response = undefined;
    return near.isPooled;
  }

  override reuseSocket(near: Pipe, next: ClientRequest): void {
    near.isPooled = false;
    super.reuseSocket(near, next);
  }

  /** Throws if HTTP/1.1 can't express the request. */
  carry(inbound: Http2Request): void {
    const { stream, method, target: path } = inbound;
    const { upgrade } = inbound;
    // No body would follow, and the server would take the next request for it.
    if (upgrade && inbound.header('content-length')) throw new Error('an upgrade has no length');
    const headers = requestHeaders(inbound, !stream.endAfterHeaders && !upgrade);
    // A WebSocket over HTTP/2 has no key, unless a proxy has passed on that of its own caller.
    const needsKey = upgrade?.toLowerCase() === 'websocket' && !inbound.header(WEBSOCKET_KEY);
    if (upgrade) headers.push('connection', 'upgrade', 'upgrade', upgrade);
    if (needsKey) headers.push(WEBSOCKET_KEY, randomBytes(16).toString('base64'));
    const maxHeaderSize = MAX_RESPONSE_HEADER_BYTES;
    // Tracing wraps `http.request`, and would give this hop a span and put that in the headers.
    const sent = new ClientRequest({ agent: this, method, path, headers, maxHeaderSize });
    sent.maxHeadersCount = 0;
    sent.once('socket', (near: Duplex) => ((near as Pipe).other.request = inbound));
    let answer: IncomingMessage | undefined;
    // `close()` would end the body first, and the caller would take it for whole.
    const fail = (error: unknown): void => void stream.destroy(error as Error);
    const attempt = (step: () => void): void => {
      try {
        step();
      } catch (error) {
        fail(error);
      }
    };
    stream.once('close', () => {
      if (!answer?.readableEnded || !sent.writableEnded) sent.destroy();
    });
    sent.on('error', error => answer?.complete || fail(error));
    sent.on('close', () => answer ?? fail(new Error('the handler gave no response')));
    sent.on('information', ({ statusCode, headers }) =>
      attempt(() => stream.additionalHeaders({ ...endToEnd(headers), ':status': statusCode })),
    );
    sent.on('response', response => {
      answer = response.on('error', fail);
      // The caller would take any success for the acceptance of its upgrade.
      if (upgrade && (response.statusCode ?? 0) < 300) response.statusCode = 502;
      attempt(() => respond(response, stream, attempt));
    });
    if (upgrade) {
      sent.on('upgrade', (response, near: Duplex, head: Buffer) => {
        answer = response;
        if (needsKey) delete response.headers['sec-websocket-accept'];
        near.on('error', fail);
        stream.once('close', () => near.destroy());
        attempt(() => tunnel(stream, response, near, head));
      });
      return void sent.end();
    }
    if (!stream.endAfterHeaders) return sendBody(inbound, sent);
    stream.resume();
    sent.end();
  }
}

function tunnel(
  stream: ServerHttp2Stream,
  { headers }: IncomingMessage,
  near: Duplex,
  head: Buffer,
): void {
  stream.respond({ ...endToEnd(headers), ':status': 200 });
  if (head.length > 0) stream.write(head);
  near.allowHalfOpen = true;
  near.pipe(stream).pipe(near);
  // A pipe ends in the same way whether the application has ended its half or destroyed it.
  const far = (near as Pipe).other;
  const close = (): void => void setImmediate(() => stream.close());
  stream.once('finish', () => (far.destroyed ? close() : far.once('close', close)));
}

function sendBody({ stream, endedEarly }: Http2Request, sent: ClientRequest): void {
  let isWhole = endedEarly || (!stream.closed && stream.state.remoteClose === 1);
  onEndStream(stream, () => (isWhole = true));
  sent.flushHeaders();
  // A handler may read on after it has answered, and by then Node's client emits no `drain`.
  const resume = (): void => void stream.resume();
  sent.once('close', resume);
  stream.on('data', (chunk: Buffer) => {
    if (sent.destroyed) return;
    stream.pause();
    sent.write(chunk, resume);
  });
  stream.once('trailers', (_: unknown, __: unknown, raw: string[] = []) => {
    try {
      sent.addTrailers(new HeaderList(raw).pairs());
    } catch (error) {
      sent.destroy(error as Error);
    }
  });
  stream.once('end', () => (isWhole ? sent.end() : sent.destroy()));
}

/** Throws if HTTP/2 can't express the response. `attempt` fails the stream if a later step does. */
function respond(
  response: IncomingMessage,
  stream: ServerHttp2Stream,
  attempt: (step: () => void) => void,
): void {
  const { headers, statusCode } = response;
  const coding = headers['transfer-encoding'];
  if (coding && coding.toLowerCase() !== 'chunked') {
    throw new Error('HTTP/2 has no transfer codings');
  }
  stream.respond({ ...endToEnd(headers), ':status': statusCode }, { waitForTrailers: !!coding });
  // Node has ended the stream already if the method or the status allows no body.
  if (stream.writableEnded) return void response.resume();
  stream.once('wantTrailers', () =>
    attempt(() => stream.sendTrailers(endToEnd(response.trailers))),
  );
  const far = (response.socket as Duplex as Pipe).other;
  const endsWithPipe = !coding && headers['content-length'] === undefined;
  response.pipe(stream, { end: false });
  response.once('end', () => {
    if (!endsWithPipe || far.writableFinished) stream.end();
    else stream.destroy(new Error('the handler broke off its response'));
  });
}

function requestHeaders(inbound: Http2Request, hasBody: boolean): string[] {
  const passed = inbound.headers.copy();
  passed.removeWhere(name => name.startsWith(':') || WRITTEN_APART.has(name));
  const headers = ['host', inbound.authority, ...passed.flat];
  const cookies = inbound.headers.all('cookie');
  if (cookies.length > 0) headers.push('cookie', cookies.join('; '));
  // It comes last because Node re-encodes a `content-disposition` that follows it.
  const length = inbound.header('content-length');
  if (length !== undefined) headers.push('content-length', length);
  else if (hasBody) headers.push('transfer-encoding', 'chunked');
  else if (!BODILESS.has(inbound.method)) headers.push('content-length', '0');
  return headers;
}

export function endToEnd(headers: IncomingHttpHeaders): IncomingHttpHeaders {
  const named = tokensOf(headers.connection);
  return Object.fromEntries(
    Object.entries(headers).filter(([name]) => !NOT_BRIDGED.has(name) && !named.includes(name)),
  );
}

/** One end of a connection in memory, with as much of a socket as HTTP and frameworks use. */
export class Pipe extends Duplex {
  other: Pipe = this;
  /** On the server's end, the request that was last sent, and its response. */
  request: Http2Request | undefined;
  response: ServerResponse | undefined;
  /** Set while the pipe waits in a pool, where any byte that comes is nobody's answer. */
  isPooled = false;
  private written: (() => void) | undefined;
  private idle: NodeJS.Timeout | undefined;

  /** Gives a client's end and a server's. `defer` runs each delivery of bytes. */
  static pair(defer: Pipe['defer'], options?: DuplexOptions): [Pipe, Pipe] {
    // Only a request's head is written as text, and each of its characters stands for a byte.
    const near = new Pipe(defer, { ...options, allowHalfOpen: false, defaultEncoding: 'latin1' });
    const far = new Pipe(defer, options);
    near.other = far;
    far.other = near;
    return [near, far];
  }

  private constructor(
    private readonly defer: (callback: () => void) => unknown,
    options?: DuplexOptions,
  ) {
    super(options);
  }

  override _read(): void {
    const { written } = this.other;
    this.other.written = undefined;
    written?.();
  }

  override _write(chunk: Buffer, _: unknown, done: () => void): void {
    this.idle?.refresh();
    this.other.idle?.refresh();
    // The writer may fill its buffer again once it is called back, before the reader has read it.
    const copy = Buffer.from(chunk);
    // Neither parser may be entered from inside itself.
    this.defer(() => {
      if (this.other.isPooled && copy.length > 0) this.other.destroy();
      if (copy.length === 0 || this.other.destroyed || this.other.push(copy)) done();
      else this.written = done;
    });
  }

  override _final(done: () => void): void {
    this.other.push(null);
    done();
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    clearTimeout(this.idle);
    this.defer(() => {
      this.other.push(null);
      this.other.read(0);
      this._read();
    });
    done(error);
  }

  setTimeout(ms: number, listener?: () => void): this {
    clearTimeout(this.idle);
    this.idle = ms > 0 ? setTimeout(() => this.emit('timeout'), ms).unref() : undefined;
    if (listener) this.once('timeout', listener);
    return this;
  }

  /** Handlers call this to be sure that a cut response is not taken for whole. */
  resetAndDestroy = (): this => this.destroy();
  setNoDelay = (): this => this;
  setKeepAlive = (): this => this;
  ref = (): this => this;
  unref = (): this => this;
}
