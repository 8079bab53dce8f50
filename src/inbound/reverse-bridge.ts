// Serves HTTP/1 callers from a server that speaks only HTTP/2, as a sidecar does: each request is
// replayed as a stream, over a connection in memory.
import type { IncomingMessage, OutgoingHttpHeaders, ServerResponse } from 'node:http';
import { type ClientHttp2Session, connect, constants } from 'node:http2';
import { onEndStream, outliveStreams, resetStream, ROOMY_SESSION } from '../util/http2';
import { endToEnd, Pipe } from './bridge';
import { hasBody } from './request';

/** It belongs to one HTTP/1 connection, whose requests come one at a time. */
export class ReverseBridge {
  /** The request that was last sent. */
  request: IncomingMessage | undefined;
  private session: ClientHttp2Session | undefined;

  constructor(private readonly deliver: (pipe: Pipe) => void) {}

  /** As when an HTTP/1 server fails, a stream that fails closes the caller's connection. */
  carry(request: IncomingMessage, response: ServerResponse): void {
    this.request = request;
    const fail = (): void => void response.destroy();
    // The caller has had its `100 Continue` already.
    const { host, expect, ...others } = endToEnd(request.headers);
    const head = { ':method': request.method, ':path': request.url, ':authority': host, ...others };
    const endStream = !hasBody(request);
    let stream;
    try {
      stream = this.open().request(head, { endStream });
    } catch {
      return fail();
    }
    let isWhole = false;
    onEndStream(stream, () => (isWhole = true));
    stream.on('error', () => undefined).once('close', () => isWhole || fail());
    stream.once('response', ({ ':status': status = 200, ...headers }, flags) => {
      isWhole ||= (flags & constants.NGHTTP2_FLAG_END_STREAM) !== 0;
      try {
        response.writeHead(status, headers as OutgoingHttpHeaders);
      } catch {
        return fail();
      }
      stream.once('end', () => (isWhole ? response.end() : fail())).pipe(response, { end: false });
    });
    response.once('close', () => {
      request.unpipe(stream).resume();
      if (!stream.closed) resetStream(stream, constants.NGHTTP2_CANCEL);
    });
    if (!endStream) request.pipe(stream);
  }

  destroy(): void {
    this.session?.destroy();
  }

  private open(): ClientHttp2Session {
    if (this.session && !this.session.closed && !this.session.destroyed) return this.session;
    // nghttp2 must not be entered from inside itself, which it still is on the next tick. A session
    // does not read while it writes, so two would wait for each other. Flow control bounds the bytes.
    const [near, far] = Pipe.pair(setImmediate, { readableHighWaterMark: 2 ** 30 });
    this.deliver(far);
    this.session = connect('http://localhost', { ...ROOMY_SESSION, createConnection: () => near });
    outliveStreams(this.session);
    return this.session.on('error', () => undefined);
  }
}
