// Serves HTTP/2 streams from a node:http server. Frameworks such as Express replace the prototypes
// of a request and its response, so they need real ones: each stream is replayed as HTTP/1.1 over a
// connection in memory.
import {
  Agent,
  type ClientRequest,
  type IncomingHttpHeaders,
  type IncomingMessage,
  type OutgoingHttpHeaders,
  request,
} from 'node:http';
import type { ServerHttp2Stream } from 'node:http2';
import type { Duplex } from 'node:stream';
import { CONNECTION_HEADERS } from '../../routing/http-headers';
import type { Peer } from '../../routing/request';
import { onEndStream } from '../../util/http2';
import { Pipe } from './pipe';
import { CLIENT_ID, type InboundRequest } from './request';

const MAX_IDLE_PIPES = 64;
/** Generous, since it is the application that writes them. */
const MAX_RESPONSE_HEADER_BYTES = 2 ** 20;
/** For any other method, Node announces a chunked body unless it is given a length. */
const BODILESS = new Set(['GET', 'HEAD', 'DELETE', 'OPTIONS', 'TRACE']);
const HOP_BY_HOP = new Set([...CONNECTION_HEADERS, 'http2-settings', 'te']);
const WRITTEN_APART = new Set([...HOP_BY_HOP, 'host', 'cookie', 'content-length']);

/** The pipes of one HTTP/2 connection, so all of one caller. */
export class Bridge extends Agent {
  constructor(
    private readonly peer: Peer,
    private readonly connect: (pipe: Pipe) => void,
  ) {
    super({ keepAlive: true, maxFreeSockets: MAX_IDLE_PIPES });
  }

  override createConnection(): Duplex {
    // Only a request's head is written as text, and each of its characters stands for a byte.
    const [near, far] = [new Pipe({ allowHalfOpen: false, defaultEncoding: 'latin1' }), new Pipe()];
    near.other = far;
    far.other = near;
    const { remoteAddress, remotePort, localAddress, localPort } = this.peer;
    const address = (): object => ({ address: localAddress, port: localPort });
    this.connect(
      Object.assign(far, { remoteAddress, remotePort, localAddress, localPort, address }),
    );
    return near;
  }

  /** What a handler writes past the length that it announced must not answer the next request. */
  override keepSocketAlive(near: Pipe): boolean {
    const { response, writableLength } = near.other;
    near.isPooled = !!response?.writableEnded && writableLength + near.readableLength === 0;
    return near.isPooled;
  }

  override reuseSocket(near: Pipe, next: ClientRequest): void {
    near.isPooled = false;
    super.reuseSocket(near, next);
  }

  /** Throws if HTTP/1.1 can't express the request. */
  carry(stream: ServerHttp2Stream, inbound: InboundRequest, path: string): void {
    const headers = requestHeaders(inbound, !stream.endAfterHeaders);
    const { method } = inbound;
    const maxHeaderSize = MAX_RESPONSE_HEADER_BYTES;
    const sent = request({ agent: this, method, path, headers, maxHeaderSize });
    sent.maxHeadersCount = 0;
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
      attempt(() => respond(response, stream, attempt));
    });
    if (!stream.endAfterHeaders) return sendBody(stream, sent);
    stream.resume();
    sent.end();
  }
}

function sendBody(stream: ServerHttp2Stream, sent: ClientRequest): void {
  let isWhole = !stream.closed && stream.state.remoteClose === 1;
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
    const pairs = raw.flatMap((name, i): [string, string][] =>
      i % 2 === 0 && name !== CLIENT_ID && !WRITTEN_APART.has(name)
        ? [[name, raw[i + 1] ?? '']]
        : [],
    );
    try {
      sent.addTrailers(pairs);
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

function requestHeaders(inbound: InboundRequest, hasBody: boolean): string[] {
  const { raw, authority } = inbound;
  const headers = ['host', authority];
  for (let i = 0; i < raw.length; i += 2) {
    const name = raw[i] ?? '';
    if (!name.startsWith(':') && !WRITTEN_APART.has(name)) headers.push(name, raw[i + 1] ?? '');
  }
  const cookies = inbound.all('cookie');
  if (cookies.length > 0) headers.push('cookie', cookies.join('; '));
  // It comes last because Node re-encodes a `content-disposition` that follows it.
  const length = inbound.header('content-length');
  if (length !== undefined) headers.push('content-length', length);
  else if (hasBody) headers.push('transfer-encoding', 'chunked');
  else if (!BODILESS.has(inbound.method)) headers.push('content-length', '0');
  return headers;
}

function endToEnd(headers: IncomingHttpHeaders): OutgoingHttpHeaders {
  const named = headers.connection?.toLowerCase().split(/\s*,\s*/) ?? [];
  return Object.fromEntries(
    Object.entries(headers).filter(([name]) => !HOP_BY_HOP.has(name) && !named.includes(name)),
  );
}
