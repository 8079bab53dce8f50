import type { Server as GrpcServer } from '@grpc/grpc-js';
import { Server as NetServer } from 'node:net';
import type { MeshClient } from '../client/base-client';
import { meshOrDefault } from '../client/default-client';
import type { ServedPort, ServeOptions } from '../inbound/served-port';

export type { ServedPort, ServeOptions };

/**
 * Makes a server of grpc-js, node:http, node:http2 or node:net listen as part of the mesh, in place
 * of its `bindAsync` or `listen`. The control plane then decides its TLS and who may call it. With
 * no `client`, it takes the process's default one.
 *
 * For a framework that makes its own grpc-js server, `server` is a function that has it listen.
 */
export async function serve(
  client: MeshClient | undefined,
  server: GrpcServer | NetServer | (() => Promise<unknown>),
  options: ServeOptions,
): Promise<ServedPort> {
  const { port } = (options as Partial<ServeOptions> | undefined) ?? {};
  if (!Number.isInteger(port)) throw new TypeError('`port` must be a whole number');
  if (server instanceof NetServer && server.listening) {
    throw new TypeError('`server` is listening already: `serve` makes it listen');
  }
  const { provider } = meshOrDefault(client);
  if (typeof server !== 'function') return provider.serve(server, options);
  const { grpcServerOf } =
    require('../inbound/grpc-framework') as typeof import('../inbound/grpc-framework');
  return provider.serve(await grpcServerOf(server, options.port), options);
}
