// Serves HTTP/2 streams from a node:http server. Frameworks such as Express replace the prototypes
// of a request and its response, so they need real ones: each stream is replayed as HTTP/1.1 over a
// connection in memory.
import { Agent, type IncomingHttpHeaders, type OutgoingHttpHeaders, request } from 'node:http';
import type { ServerHttp2Stream } from 'node:http2';
import { Duplex } from 'node:stream';
import { CONNECTION_HEADERS } from '../../http/headers';
import type { Peer } from '../../routing/request';
import type { InboundRequest } from './request';

const MAX_IDLE_PIPES = 64;
/** Generous, since it is the application that writes them. */
const MAX_RESPONSE_HEADER_BYTES = 2 ** 20;
/** For any other method, Node announces a chunked body unless it is given a length. */
const BODILESS = new Set(['GET', 'HEAD', 'DELETE', 'OPTIONS', 'TRACE']);
const HOP_BY_HOP = new Set([...CONNECTION_HEADERS, 'http2-settings', 'te']);

/** One end of a connection in memory, with as much of a socket as HTTP and frameworks use. */
class Pipe extends Duplex {
  other: Pipe = this;
  private written: (() => void) | undefined;
  private idle: NodeJS.Timeout | undefined;

  override _read(): void {
    const { written } = this.other;
    this.other.written = undefined;
    written?.();
  }

  override _write(chunk: Buffer, _: unknown, done: () => void): void {
    this.idle?.refresh();
    this.other.idle?.refresh();
    // Neither parser may be entered from inside itself.
    process.nextTick(() => {
      if (chunk.length === 0 || this.other.destroyed || this.other.push(chunk)) done();
      else this.written = done;
    });
  }

  override _final(done: () => void): void {
    this.other.push(null);
    done();
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    clearTimeout(this.idle);
    process.nextTick(() => {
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

  setNoDelay = (): this => this;
  setKeepAlive = (): this => this;
  ref = (): this => this;
  unref = (): this => this;
}

/** The pipes of one HTTP/2 connection, so all of one caller. */
export class Bridge extends Agent {
  constructor(
    private readonly peer: Peer,
    private readonly connect: (pipe: Duplex) => void,
  ) {
    super({ keepAlive: true, maxFreeSockets: MAX_IDLE_PIPES });
  }

  override createConnection(): Duplex {
    const [near, far] = [new Pipe({ allowHalfOpen: false }), new Pipe()];
    near.other = far;
    far.other = near;
    const { remoteAddress, remotePort, localAddress, localPort } = this.peer;
    const address = (): object => ({ address: localAddress, port: localPort });
    this.connect(
      Object.assign(far, { remoteAddress, remotePort, localAddress, localPort, address }),
    );
    return near;
  }

  /** Throws if HTTP/1.1 can't express the request. */
  carry(stream: ServerHttp2Stream, inbound: InboundRequest, path: string): void {
    const headers = requestHeaders(inbound, !stream.endAfterHeaders);
    const { method } = inbound;
    const maxHeaderSize = MAX_RESPONSE_HEADER_BYTES;
    const sent = request({ agent: this, method, path, headers, maxHeaderSize });
    let isAnswered = false;
    // `close()` would end the body first, and the caller would take it for whole.
    const fail = (error: unknown): void => void stream.destroy(error as Error);
    stream.once('close', () => {
      if (!isAnswered || !sent.writableEnded) sent.destroy();
    });
    sent.on('error', error => isAnswered || fail(error));
    sent.on('continue', () => stream.closed || stream.additionalHeaders({ ':status': 100 }));
    sent.on('response', response => {
      response.on('error', fail).on('end', () => (isAnswered = true));
      try {
        const head = { ...endToEnd(response.headers), ':status': response.statusCode };
        const waitForTrailers = response.headers['transfer-encoding'] !== undefined;
        stream.respond(head, { waitForTrailers });
      } catch (error) {
        return fail(error);
      }
      stream.once('wantTrailers', () => {
        try {
          stream.sendTrailers(endToEnd(response.trailers));
        } catch (error) {
          fail(error);
        }
      });
      // Node has ended the stream already if the method or the status allows no body.
      if (stream.writableEnded) response.resume();
      else response.pipe(stream);
      // The rest of a body that the handler did not wait for.
      stream.once('finish', () => sent.writableEnded || stream.unpipe(sent).resume());
    });
    if (stream.endAfterHeaders) {
      stream.resume();
      return void sent.end();
    }
    sent.flushHeaders();
    stream.pipe(sent, { end: false });
    // Node ends a stream that was reset, too, and half a body must not pass for all of it.
    stream.once('end', () => {
      if (stream.aborted || stream.rstCode) sent.destroy();
      else sent.end();
    });
  }
}

function requestHeaders(inbound: InboundRequest, hasBody: boolean): string[] {
  const { raw, authority } = inbound;
  const headers = ['host', authority];
  for (let i = 0; i < raw.length; i += 2) {
    const name = raw[i] ?? '';
    if (name.startsWith(':') || name === 'host' || name === 'cookie' || HOP_BY_HOP.has(name))
      continue;
    headers.push(name, raw[i + 1] ?? '');
  }
  const cookies = inbound.all('cookie');
  if (cookies.length > 0) headers.push('cookie', cookies.join('; '));
  if (inbound.header('content-length') !== undefined) return headers;
  if (hasBody) headers.push('transfer-encoding', 'chunked');
  else if (!BODILESS.has(inbound.method)) headers.push('content-length', '0');
  return headers;
}

function endToEnd(headers: IncomingHttpHeaders): OutgoingHttpHeaders {
  const named = headers.connection?.toLowerCase().split(/\s*,\s*/) ?? [];
  return Object.fromEntries(
    Object.entries(headers).filter(([name]) => !HOP_BY_HOP.has(name) && !named.includes(name)),
  );
}
