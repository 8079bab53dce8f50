import type { Server, Socket } from 'node:net';
import type { TappedExchange } from '../tap/registry';
import type { Connection } from './connection';
import type { Answer } from './policy';
import type { InboundRequest } from './request';

/** A port, as the server behind it sees it. */
export interface Gatekeeper {
  /** A socket has reached the listener. */
  accept(socket: Socket): void;
  judge(request: InboundRequest, connection: Connection): Answer | undefined;
  /** Undefined unless someone is tapping the request. */
  tap(request: InboundRequest, connection: Connection): TappedExchange | undefined;
  /** The server has been told to stop by its own methods. */
  stopped(): void;
}

/** The user's server, as its port sees it. */
export interface Application {
  readonly listener: Server;
  serve(connection: Connection, protocol: 'http1' | 'http2'): void;
  /** Stops listening. */
  close(): void;
  /** Leaves the server as it was found, after a failure to listen. */
  release(): void;
}
