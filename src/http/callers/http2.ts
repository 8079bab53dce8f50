// Serves the cleartext HTTP/2 session that a client in this process speaks on a MeshSocket.
import { errorMonitor } from 'node:events';
import {
  createServer,
  type Http2Server,
  type IncomingHttpHeaders,
  type ServerHttp2Session,
  type ServerHttp2Stream,
} from 'node:http2';
import { Duplex } from 'node:stream';
import { watchForFailure } from '../../upstream/http/http2/frame-tap';
import {
  bufferOf,
  type Chunk,
  type MeshSocket,
  type Receiver,
  socketError,
} from '../../upstream/mesh-socket';
import { lazy } from '../../util/descriptors';
import { clientStreamOf, outliveStreams, ROOMY_SESSION } from '../../util/http2';
import type { HttpRouter } from '../router';
import { type ExplainReset, Http2Exchange } from './http2-exchange';

const STREAM_WINDOW_BYTES = 256 * 1024;
const SESSION_WINDOW_BYTES = 16 * 1024 * 1024;
const OPTIONS = {
  ...ROOMY_SESSION,
  // The limits of the Listener and the endpoint apply later, with errors that name them.
  settings: { initialWindowSize: STREAM_WINDOW_BYTES, maxHeaderListSize: 2 ** 20 },
  // The caller is our own process, which may cancel as many calls as it likes. Node 20 lacks these.
  streamResetBurst: 2 ** 32 - 1,
  streamResetRate: 2 ** 32 - 1,
};

/** It never listens, and only makes sessions. */
const sessionServer = lazy((): Http2Server => createServer(OPTIONS));

/** `dialled` names the Listener, and each request's authority picks the virtual host. */
export function receiveHttp2(socket: MeshSocket, router: HttpRouter, dialled: string): Receiver {
  const transport = new SessionTransport(socket);
  const server = sessionServer();
  server.once('session', (session: ServerHttp2Session) => {
    serveSession(session, socket, router, dialled);
    // Node 20.18 would wait for ever to reset the streams that were writing.
    transport.once('close', () => setImmediate(() => session.destroy()));
  });
  server.emit('connection', transport);
  return transport.receiver;
}

function serveSession(
  session: ServerHttp2Session,
  socket: MeshSocket,
  router: HttpRouter,
  dialled: string,
): void {
  outliveStreams(session);
  session.setLocalWindowSize(SESSION_WINDOW_BYTES);
  // The session tells its client with a GOAWAY, and then closes.
  session.on('error', () => undefined);

  // A client's `session.unref()` never reaches a socket that has no descriptor, and an idle gRPC
  // channel would keep the process alive for ever. So only open streams do.
  let streams = 0;
  const streamClosed = (): void => void (--streams === 0 && socket.unref());
  socket.unref();

  // A reset has only a code, so the cause is put on the error that the client's Node makes of it.
  const explainReset: ExplainReset = (streamId, cause) => {
    const stream = clientStreamOf(socket, streamId);
    // A refusal would tell the client that no endpoint has seen the request, and it is safe to repeat.
    const explained = socketError(cause, 'read');
    const { message, stack } = explained;
    stream?.once(errorMonitor, (error: Error) =>
      Object.assign(error, explained, { message, stack, cause }),
    );
    return stream !== undefined;
  };

  // Node's types leave out the last argument.
  type Arrival = [ServerHttp2Stream, IncomingHttpHeaders, flags: number, raw?: string[]];
  session.on('stream', (...[stream, fields, , raw = []]: Arrival) => {
    const exchange = new Http2Exchange(
      stream,
      fields,
      raw,
      router.answersFailures ? undefined : explainReset,
    );
    if (stream.destroyed) return;
    if (streams++ === 0) socket.ref();
    stream.on('close', streamClosed);
    if (exchange.request.authority !== dialled) exchange.request.dialled = dialled;
    // Whoever traces the call has done so by now, and this context is only that of the session.
    exchange.request.hideFromTracers();
    exchange.run(router);
  });
}

/**
 * Our session's end of the socket. Bytes cross it in an immediate, because each session writes from
 * inside nghttp2, which must not be entered again by the other's answer.
 */
class SessionTransport extends Duplex {
  /** The callback of a write of ours that the application has no room for. */
  private written: (() => void) | undefined;
  /** The callback of a write of the application's that we have no room for. */
  private taken: (() => void) | undefined;
  /** Some versions of Node leave a session open that nghttp2 has given up. */
  private readonly sent = watchForFailure('server', () => this.destroySoon());

  readonly receiver: Receiver = {
    write: (chunks, done) =>
      void setImmediate(() => {
        if (this.destroyed || this.push(bytesOf(chunks))) done();
        else this.taken = done;
      }),
    end: done => {
      done();
      this.destroySoon();
    },
    resume: () => {
      const { written } = this;
      this.written = undefined;
      written?.();
    },
    closed: () => this.destroySoon(),
  };

  constructor(private readonly socket: MeshSocket) {
    // Node reads nothing while it is writing, so two sessions that each waited for the other to read
    // would wait for ever. Flow control keeps a client well within this.
    super({ readableHighWaterMark: 2 * SESSION_WINDOW_BYTES });
  }

  override _read(): void {
    const { taken } = this;
    this.taken = undefined;
    taken?.();
  }

  override _writev(chunks: Chunk[], done: () => void): void {
    setImmediate(() => {
      if (this.destroyed || this.socket.destroyed) return done();
      const bytes = bytesOf(chunks);
      this.sent.read(bytes);
      if (this.socket.push(bytes)) done();
      else this.written = done;
    });
  }

  override _final(done: () => void): void {
    done();
    this.destroy();
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    this._read();
    setImmediate(() => this.socket.destroyed || this.socket.push(null));
    done(error);
  }

  private destroySoon(): void {
    setImmediate(() => this.destroy());
  }
}

function bytesOf(chunks: readonly Chunk[]): Buffer {
  return Buffer.concat(chunks.map(bufferOf));
}
