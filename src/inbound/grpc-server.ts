// Guards a grpc-js server: each call is judged before grpc-js sees it.
import { type Server, ServerCredentials } from '@grpc/grpc-js';
import type { ServerHttp2Stream } from 'node:http2';
import type { Refusal } from '../routing/stream';
import { hasServerTls, requestsClientCertificate, takeStreams } from '../rpc/grpc-internals';
import { guardStreams, type Http2Request } from './http2';
import type { Application } from './port';
import { NOT_POST } from './request';

interface Options {
  /** The user's own, which handle every connection that `needsOwnTls`. */
  readonly credentials?: ServerCredentials | undefined;
  /** It is called when the server is shut down by its own methods. */
  readonly stopped?: () => void;
}

/** grpc-js knows of every session, so its own shutdown waits for them or ends them. */
export function guardGrpcServer(server: Server, { credentials, stopped }: Options): Application {
  const plain = takeConnections(server, ServerCredentials.createInsecure());
  const own = credentials ? takeConnections(server, credentials) : undefined;
  // Both `tryShutdown` and `forceShutdown` come to this.
  if (stopped) plain.http2.once('close', stopped);
  return {
    kind: 'grpc',
    ownTls:
      credentials && hasServerTls(credentials)
        ? { requiresClientCertificate: () => requestsClientCertificate(credentials) }
        : undefined,
    serve(connection, protocol) {
      if (protocol === 'http1') throw new Error('it spoke HTTP/1 to a gRPC server');
      connection.isGrpc = true;
      (own && connection.needsOwnTls ? own : plain).inject(connection);
    },
    release() {
      plain.injector.destroy();
      own?.injector.destroy();
    },
  };
}

function takeConnections(server: Server, credentials: ServerCredentials) {
  const { injector, http2, serve } = takeStreams(server, credentials);
  const inject = guardStreams(http2, request =>
    serveCall(request, () => serve(request.stream, request.fields)),
  );
  return { injector, http2, inject };
}

/** Has `serve` give grpc-js a stream that its guard has passed. */
export function serveCall(request: Http2Request, serve: () => void): Refusal | undefined {
  if (request.method !== 'POST') return NOT_POST;
  request.writeHeaders();
  request.stream.on('aborted', hideEnd);
  try {
    serve();
  } catch (error) {
    request.stream.destroy(error as Error);
  }
  return undefined;
}

/** Node also ends the request of a stream that is cut, which a handler would take for the whole. */
function hideEnd(this: ServerHttp2Stream): void {
  this.removeAllListeners('end');
}
