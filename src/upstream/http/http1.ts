import type { Socket } from 'node:net';
import type { Client } from 'undici';
import { HeaderList } from '../../routing/http-headers';
import { LeanSocket } from '../../security/dial/lean-socket';
import { MAX_TIMEOUT_MS } from '../../util/clock';
import { ClientPool } from './client-pool';
import { HeaderDecoder } from './header-decoder';
import { type Http1Context, RawHandler } from './raw-handler';
import type { Destination, Outgoing, ResponseHandler, Sender } from './sender';

/** HTTP/1.1, on undici's clients. */
export class Http1Sender implements Sender {
  readonly multiplexes = false;
  private readonly context: Http1Context;
  /** Unset leaves it to undici, which closes after a HEAD in case the server sends a body. */
  private readonly reset: true | undefined;

  constructor(private readonly to: Destination) {
    const { address, settings, env } = to;
    const { maxRequestsPerConnection, idleTimeoutMs, maxHeadersCount = Infinity } = settings;
    this.reset = maxRequestsPerConnection === 1 || undefined;
    const idleMs = Math.min(Math.ceil(idleTimeoutMs || Infinity), MAX_TIMEOUT_MS);
    const client: Client.Options = {
      // undici refuses headers of this very size.
      maxHeaderSize: settings.maxResponseHeadersBytes + 1,
      // The route's timeouts are the only ones.
      headersTimeout: 0,
      bodyTimeout: 0,
      // undici sends one more than it is told, and takes zero for no limit.
      ...(maxRequestsPerConnection && { maxRequestsPerClient: maxRequestsPerConnection - 1 }),
      // Otherwise undici's few seconds, which seldom race with a server that closes unannounced.
      ...(idleTimeoutMs !== undefined && { keepAliveTimeout: idleMs, keepAliveMaxTimeout: idleMs }),
    };
    const options = {
      // The origin is only a label. With `https`, undici would reconnect whenever `host` changes.
      origin: `http://${/^[\d.:]+$/.test(address) ? address : 'localhost'}`,
      client,
      connect: () => this.connect(),
      capitalizesHeaders: settings.http1?.headerCase === 'proper',
      maxConnections: settings.maxConnectionsPerHost,
      maxDurationMs: settings.maxConnectionDurationMs,
    };
    const pool = new ClientPool(options, env.clock);
    this.context = { pool, decoder: new HeaderDecoder(), maxHeadersCount };
  }

  dispatch(request: Outgoing, handler: ResponseHandler): void {
    const { method, path, headers, body, upgrade } = request;
    const { context, reset, to } = this;
    const isAbsolute = to.settings.http1?.sendFullyQualifiedUrl && path.startsWith('/');
    // The server name is never used, but without one undici works one out for every request.
    // Nothing is pipelined, so `blocking` would only have it look at its queue once more.
    const options = {
      method,
      path: isAbsolute ? `${to.scheme}://${new HeaderList(headers).get('host')}${path}` : path,
      headers,
      body,
      upgrade,
      reset,
      servername: 'unused',
      blocking: false,
    };
    const withdraw = context.pool.dispatch(new RawHandler(options, request, handler, context));
    if (withdraw) handler.onRequestQueued?.(withdraw);
  }

  close(): Promise<void> {
    return this.context.pool.close();
  }

  destroy(error: Error): void {
    this.context.pool.destroy(error);
  }

  private async connect(): Promise<Socket> {
    const socket = await this.to.connect('http1');
    if (socket instanceof LeanSocket) socket.isDrained = true;
    return socket.ref();
  }
}
