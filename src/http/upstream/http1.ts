import type { Socket } from 'node:net';
import type { Client } from 'undici';
import { LeanSocket } from '../../security/dial/lean-socket';
import { MAX_TIMEOUT_MS } from '../../util/clock';
import { ClientPool } from './client-pool';
import { HeaderDecoder } from './header-decoder';
import type { PoolSettings } from './leaf';
import { RawHandler } from './raw-handler';
import type { Outgoing, ResponseHandler, Sender } from './sender';

/** Envoy's limit on a response's headers. */
export const MAX_HEADER_BYTES = 60 * 1024;

/** HTTP/1.1, on undici's clients. */
export class Http1Sender implements Sender {
  readonly multiplexes = false;
  private readonly pool: ClientPool;
  private readonly decoder = new HeaderDecoder();
  private readonly neverReuses: boolean;

  constructor(address: string, settings: PoolSettings, connect: () => Promise<Socket>) {
    const { maxConnections, maxRequestsPerConnection, idleTimeoutMs } = settings;
    this.neverReuses = maxRequestsPerConnection === 1;
    const idleMs = Math.min(Math.ceil(idleTimeoutMs || Infinity), MAX_TIMEOUT_MS);
    // The origin is only a label. With `https`, undici would reconnect whenever `host` changes.
    const origin = `http://${/^[\d.:]+$/.test(address) ? address : 'localhost'}`;
    const options: Client.Options = {
      connect: (_, callback) => {
        connect().then(
          socket => {
            if (socket instanceof LeanSocket) socket.isDrained = true;
            callback(null, socket.ref());
          },
          (error: Error) => callback(error, null),
        );
      },
      maxHeaderSize: MAX_HEADER_BYTES,
      // The route's timeouts are the only ones.
      headersTimeout: 0,
      bodyTimeout: 0,
      // undici sends one more than it is told, and takes zero for no limit.
      ...(maxRequestsPerConnection && { maxRequestsPerClient: maxRequestsPerConnection - 1 }),
      // Otherwise undici's few seconds, which seldom race with a server that closes unannounced.
      ...(idleTimeoutMs !== undefined && { keepAliveTimeout: idleMs, keepAliveMaxTimeout: idleMs }),
    };
    this.pool = new ClientPool(origin, options, maxConnections);
  }

  dispatch(request: Outgoing, handler: ResponseHandler): void {
    const { method, path, headers, body, upgrade } = request;
    // Left to itself, undici closes the connection after a HEAD.
    const reset = this.neverReuses || (method === 'HEAD' && !upgrade ? false : undefined);
    // The server name is never used, but without one undici works one out for every request.
    // Nothing is pipelined, so `blocking` would only have it look at its queue once more.
    const options = {
      method,
      path,
      headers,
      body,
      upgrade,
      reset,
      servername: 'unused',
      blocking: false,
    };
    this.pool.dispatch(new RawHandler(options, request.scope, handler, this.decoder, this.pool));
  }

  close(): Promise<void> {
    return this.pool.close();
  }

  destroy(error: Error): void {
    this.pool.destroy(error);
  }
}
