import { type Server, ServerCredentials, status } from '@grpc/grpc-js';
import { createServer } from 'node:net';
import { takeStreams } from '../../rpc/grpc-internals';
import { NOT_POST } from '../../server/gate';
import type { Application, Gatekeeper } from './application';
import type { Answer } from './policy';
import { judgeStreams } from './streams';

const WRONG_METHOD: Answer = { ...NOT_POST, httpStatus: 405, grpcStatus: status.INTERNAL };

export function grpcApplication(server: Server, port: Gatekeeper): Application {
  const { injector, http2, serve } = takeStreams(server, ServerCredentials.createInsecure());
  const listener = createServer({ noDelay: true }, socket => port.accept(socket));
  // Both `tryShutdown` and `forceShutdown` come to this.
  http2.once('close', () => port.stopped());
  const inject = judgeStreams(http2, port, (stream, headers, request) => {
    if (request.method !== 'POST') return WRONG_METHOD;
    request.writeTo(headers);
    serve(stream, headers);
    return undefined;
  });
  return {
    listener,
    serve(connection, protocol) {
      if (protocol === 'http2') inject(connection);
      else connection.refuse('it spoke HTTP/1 to a gRPC server');
    },
    // grpc-js goes on knowing of the sessions, so that its own shutdown waits for them or ends
    // them.
    close: () => void listener.close(),
    release: () => injector.destroy(),
  };
}
