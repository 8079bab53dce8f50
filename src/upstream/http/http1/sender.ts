import type * as undici from 'undici';
import { MAX_TIMEOUT_MS, type Timer } from '../../../util/clock';
import {
  type Destination,
  isFromSocket,
  type Outgoing,
  type ResponseHandler,
  type Sender,
} from '../sender';
import { Client, errors } from '../undici';
import { HeaderDecoder, Http1Exchange } from './exchange';
import { SocketGuard } from './socket-guard';

/** One connection, which carries one request at a time. */
export interface PooledConnection {
  readonly client: Client;
  /** Unset while it is not connected. */
  guard?: SocketGuard | undefined;
  responses: number;
  expiry?: Timer;
  isExpired: boolean;
}

/**
 * The HTTP/1.1 connections to one endpoint. undici's `Pool` is as fast, but it keeps an abandoned
 * request in its queue and then spends a connection on it, and it dials while another connection is
 * idle. Nor does it say which connection a request has, which an exchange needs in order to read
 * its guard, to discard it, and to know that it was stale.
 */
export class Http1Sender implements Sender {
  readonly multiplexes = false;
  readonly decoder = new HeaderDecoder();
  private readonly connections = new Set<PooledConnection>();
  /** The last used goes first, so that those left over from a burst time out. */
  private readonly idle: PooledConnection[] = [];
  /** These were freed in this turn of the event loop, and may be used again at once. */
  private readonly freed: PooledConnection[] = [];
  /** These rest until the turn ends, since some servers close after a response without saying so. */
  private readonly unproven: PooledConnection[] = [];
  /** These requests have been given an open connection, and are sent when the turn ends. */
  private readonly held: [Http1Exchange, PooledConnection][] = [];
  /** These wait because there are as many connections as the limit allows. */
  private readonly waiting = new Set<Http1Exchange>();
  /** Set for good once the server has broken a connection that was not idle. */
  private closesUnannounced = false;
  private isTurnEnding = false;
  private closingClients = 0;
  /** Set once it is closing. */
  private onClosed: (() => void) | undefined;
  private destroyed: Error | undefined;

  constructor(readonly to: Destination) {}

  dispatch(outgoing: Outgoing, handler: ResponseHandler): void {
    const request = new Http1Exchange(outgoing, handler, this);
    const refusal = this.destroyed ?? (this.onClosed && new errors.ClientClosedError());
    if (refusal) return request.onError(refusal);
    if (this.waiting.size === 0 && this.hasRoom) return this.assign(request);
    this.waiting.add(request);
    handler.onRequestQueued(() => void this.waiting.delete(request));
  }

  /** Takes back a connection whose response is complete. */
  release(connection: PooledConnection): void {
    if (connection.isExpired) return this.discard(connection);
    const isProven = ++connection.responses > 1 && !this.closesUnannounced;
    (isProven ? this.freed : this.unproven).push(connection);
    this.expectTurnEnd();
  }

  /** Lets go of a connection that has failed, been upgraded, or is no longer wanted. */
  discard(connection: PooledConnection): void {
    if (!this.connections.delete(connection)) return;
    connection.expiry?.cancel();
    this.closingClients++;
    connection.client.close(() => {
      this.closingClients--;
      this.settle();
    });
    if (this.waiting.size > 0) this.expectTurnEnd();
  }

  /** Sends a request on a new connection, unless the pool has been destroyed. */
  sendOnNew(request: Http1Exchange): void {
    if (this.destroyed) return request.onError(this.destroyed);
    const { address } = this.to;
    // The origin is only a label. With `https`, undici would reconnect whenever `host` changes.
    const client = new Client(`http://${/^[\d.:]+$/.test(address) ? address : 'localhost'}`, {
      ...clientOptions(this.to),
      connect: (_, callback) => this.connect(connection, callback),
    });
    const connection: PooledConnection = { client, responses: 0, isExpired: false };
    client.on('disconnect', (_origin, _targets, error) => {
      connection.guard = undefined;
      connection.responses = 0;
      connection.expiry?.cancel();
      if (!this.discardIfIdle(connection)) this.closesUnannounced ||= isFromSocket(error);
    });
    this.connections.add(connection);
    request.send(connection, false);
  }

  close(): Promise<void> {
    return new Promise(resolve => {
      this.onClosed = resolve;
      this.settle();
    });
  }

  destroy(error: Error): void {
    this.destroyed ??= error;
    const unsent = [...this.held.splice(0).map(([request]) => request), ...this.waiting];
    this.waiting.clear();
    for (const request of unsent) request.onError(error);
    for (const connection of this.connections) {
      connection.client.destroy(error, () => undefined);
      this.discard(connection);
    }
    this.settle();
  }

  private get hasRoom(): boolean {
    const { freed, idle, connections, to } = this;
    return freed.length + idle.length > 0 || connections.size < to.settings.maxConnectionsPerHost;
  }

  private assign(request: Http1Exchange): void {
    const connection = this.freed.pop() ?? this.idle.pop();
    if (!connection) return this.sendOnNew(request);
    this.held.push([request, connection]);
    this.expectTurnEnd();
  }

  private connect(connection: PooledConnection, callback: undici.buildConnector.Callback): void {
    const { connect, settings, env } = this.to;
    connect('http1').then(
      socket => {
        const capitalizes = settings.http1?.headerCase === 'proper';
        connection.guard = new SocketGuard(socket.ref(), capitalizes, Boolean(env.podAddress));
        connection.isExpired = false;
        if (settings.maxConnectionDurationMs) {
          connection.expiry = env.clock.after(settings.maxConnectionDurationMs, () => {
            connection.isExpired = true;
            this.discardIfIdle(connection);
          });
        }
        callback(null, socket);
      },
      (error: Error) => callback(error, null),
    );
  }

  private discardIfIdle(connection: PooledConnection): boolean {
    const place = this.idle.indexOf(connection);
    if (place < 0) return false;
    this.idle.splice(place, 1);
    this.discard(connection);
    return true;
  }

  private expectTurnEnd(): void {
    if (this.isTurnEnding) return;
    this.isTurnEnding = true;
    setImmediate(() => this.endTurn());
  }

  /**
   * undici writes a request that it is given here after the next poll, which finds out a connection
   * that the server closed while we were busy, and keeps stray bytes from passing for a response.
   */
  private endTurn(): void {
    this.isTurnEnding = false;
    for (const [request, connection] of this.held.splice(0)) request.send(connection, true);
    this.rest(this.unproven);
    this.rest(this.freed);
    for (const request of this.waiting) {
      if (!this.hasRoom) break;
      this.waiting.delete(request);
      this.assign(request);
    }
    this.settle();
  }

  private rest(connections: PooledConnection[]): void {
    for (let connection; (connection = connections.pop());) {
      if (connection.guard && !connection.isExpired) this.idle.push(connection);
      else this.discard(connection);
    }
  }

  private settle(): void {
    if (!this.onClosed) return;
    for (const connection of this.idle.splice(0)) this.discard(connection);
    if (this.connections.size + this.closingClients + this.waiting.size === 0) this.onClosed();
  }
}

function clientOptions({ settings }: Destination): undici.Client.Options {
  const { maxRequestsPerConnection, idleTimeoutMs, maxResponseHeadersBytes } = settings;
  const idleMs = Math.min(Math.ceil(idleTimeoutMs || Infinity), MAX_TIMEOUT_MS);
  return {
    // undici refuses headers of this very size.
    maxHeaderSize: maxResponseHeadersBytes + 1,
    // The route's timeouts are the only ones.
    headersTimeout: 0,
    bodyTimeout: 0,
    // undici sends one more than it is told, and takes zero for no limit.
    ...(maxRequestsPerConnection && { maxRequestsPerClient: maxRequestsPerConnection - 1 }),
    // Otherwise it has undici's few seconds, which seldom race with a server's unannounced close.
    ...(idleTimeoutMs !== undefined && { keepAliveTimeout: idleMs, keepAliveMaxTimeout: idleMs }),
  };
}
