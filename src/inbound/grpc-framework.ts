// Finds the grpc-js server of a framework, such as NestJS or nice-grpc, that makes and binds its own.
import { Server, type ServerCredentials } from '@grpc/grpc-js';
import { AsyncLocalStorage } from 'node:async_hooks';
import { hasServerTls } from '../rpc/grpc-internals';

/** The TLS that a framework was given for its server, which serving it must not drop. */
export const ownCredentials = new WeakMap<Server, ServerCredentials>();

/** Other servers may be binding at the same time, so only those that a `start` leads to are taken. */
const starting = new AsyncLocalStorage<{ port: number; server?: Server }>();
let bindAsync: Server['bindAsync'];
let pending = 0;

const bindOrTake: Server['bindAsync'] = function (this: Server, address, credentials, callback) {
  const found = starting.getStore();
  if (!found) return bindAsync.call(this, address, credentials, callback);
  if (found.server) {
    const error = new TypeError('The function given to `serve` must bind only one gRPC server');
    return process.nextTick(callback, error, 0);
  }
  found.server = this;
  if (hasServerTls(credentials)) ownCredentials.set(this, credentials);
  process.nextTick(callback, null, found.port);
};

/**
 * Runs `start`, and gives the server that it tries to bind. That binds nothing, and is told that it
 * has `port`. Frameworks have no hook for this, so `bindAsync` is replaced for as long as it takes.
 */
export async function grpcServerOf(start: () => unknown, port: number): Promise<Server> {
  // An Express or Koa application is a function too.
  if (start.length > 0) {
    throw new TypeError('`server` must be a Server, and not a handler: pass `createServer(app)`');
  }
  const found: { port: number; server?: Server } = { port };
  if (pending++ === 0) {
    bindAsync = Reflect.get(Server.prototype, 'bindAsync');
    Server.prototype.bindAsync = bindOrTake;
  }
  try {
    await starting.run(found, start);
  } finally {
    if (--pending === 0) {
      Server.prototype.bindAsync = bindAsync;
      // Before Node 24, every promise of the process would go on paying for it.
      starting.disable();
    }
  }
  if (found.server) return found.server;
  throw new TypeError(
    '`server` must be a Server, or a function that binds one of @grpc/grpc-js. If this one did, ' +
      'it has another copy of that package, and the port that it opened is outside the mesh',
  );
}
