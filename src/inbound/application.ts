// Picks the adapter for a user's server.
import { Server as GrpcServer } from '@grpc/grpc-js';
import { Server as HttpServer } from 'node:http';
import type { Http2Server } from 'node:http2';
import { Server as HttpsServer } from 'node:https';
import { Server as NetServer } from 'node:net';
import { ownCredentials } from './grpc-framework';
import { guardGrpcServer } from './grpc-server';
import { guardHttp2Server, guardHttpServer } from './http-server';
import { guardTcpServer } from './node-server';
import type { Application, ApplicationEvents } from './port';

/** Throws a TypeError if `server` is of no kind that can be guarded, or is in use already. */
export function guardServer(server: unknown, events: ApplicationEvents): Application {
  if (server instanceof HttpServer || server instanceof HttpsServer) {
    return guardHttpServer(server, events);
  }
  if (server instanceof NetServer) {
    // Node does not export the classes of its HTTP/2 servers.
    if ('updateSettings' in server) return guardHttp2Server(server as Http2Server, events);
    return guardTcpServer(server, events);
  }
  if (!(server instanceof GrpcServer)) {
    throw new TypeError(
      '`server` must be a Server of @grpc/grpc-js, node:http, node:https, node:http2, node:net or node:tls',
    );
  }
  if (server.createConnectionInjector !== GrpcServer.prototype.createConnectionInjector) {
    throw new TypeError(
      '`server` must be a plain grpc-js Server: an XdsServer binds its own ports',
    );
  }
  return guardGrpcServer(server, {
    credentials: ownCredentials.get(server),
    stopped: () => events.stopped(),
  });
}
