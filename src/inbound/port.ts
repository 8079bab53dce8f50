// A listening socket and its connections. What becomes of each connection is up to a mesh.
import { once } from 'node:events';
import { type AddressInfo, createServer, type Server, type Socket } from 'node:net';
import type { Environment } from '../util/environment';
import { type Ends, endsOf } from './caller';
import { Connection, type Protocol } from './connection';
import { OWN_LISTEN } from './served-port';

/** The user's server, which gets a request only if the guard of its connection lets it. */
export interface Application {
  readonly kind: 'grpc' | 'http' | 'http2' | 'tcp';
  /** It is set if the server listens for itself. Its sockets then come to `ApplicationEvents`. */
  readonly listener?: Server;
  /** It is set if the server has TLS of its own, which it uses on a connection that `needsOwnTls`. */
  readonly ownTls?: { requiresClientCertificate(): boolean } | undefined;
  /**
   * Throws if the server cannot take the connection. 'tls' is for a server that has `ownTls`, and
   * 'tcp' is for one of that kind.
   */
  serve(connection: Connection, protocol: Protocol): void;
  /** Leaves the server as it was found. */
  release(): void;
}

export interface ApplicationEvents {
  accept(socket: Socket): void;
  /** The server has been told to stop by its own methods. */
  stopped(): void;
  /** It is set if some connections come by another port, so that the server does not wait for them. */
  whenDrained?(done: () => void): void;
}

interface PortOwner {
  /** Inspects, secures and serves a new connection, or destroys it. */
  accepted(connection: Connection): void;
  warn(problem: string): void;
}

export class Port {
  readonly connections = new Set<Connection>();
  /** Resolves once the port is closed and its last connection has gone. */
  readonly finished: Promise<void>;
  isClosed = false;
  private listener: Server | undefined;
  private finish: (() => void) | undefined;

  constructor(
    private readonly env: Environment,
    private readonly owner: PortOwner,
  ) {
    this.finished = new Promise(resolve => (this.finish = resolve));
  }

  /** A server that `xds-mesh/auto` has found listening is taken as it is, and keeps its errors. */
  async listen(
    address: { port: number; host?: string | undefined },
    listener = createServer({ noDelay: true }, socket => this.accept(socket)),
  ): Promise<AddressInfo> {
    this.listener = listener;
    if (listener.listening) return listener.address() as AddressInfo;
    await once(listener.listen({ ...address, [OWN_LISTEN]: true }), 'listening');
    listener.on('error', error =>
      this.owner.warn(`could not accept a connection: ${error.message}`),
    );
    const bound = listener.address() as AddressInfo;
    if (this.isClosed) listener.close();
    return bound;
  }

  accept(socket: Socket, ends: Ends | undefined = endsOf(socket)): void {
    socket.on('error', () => socket.destroy());
    if (!ends) return void socket.destroy();
    const connection = new Connection(socket, ends, this.env);
    if (this.adopt(connection)) this.owner.accepted(connection);
  }

  /** Counts a connection among its own, or destroys it and gives false if the port is closed. */
  adopt(connection: Connection): boolean {
    if (this.isClosed) {
      connection.destroy();
      return false;
    }
    this.connections.add(connection);
    connection.onClose(() => this.forget(connection));
    return true;
  }

  forget(connection: Connection): void {
    this.connections.delete(connection);
    if (this.isClosed && this.connections.size === 0) this.finish?.();
  }

  /** Stops listening, and gives the requests in flight `graceMs` to finish. */
  close(graceMs: number): Promise<void> {
    // Once it has closed, the application's server may be listening again, for another port.
    const listener = this.isClosed ? undefined : this.listener;
    this.isClosed = true;
    if (listener?.listening) listener.close();
    for (const connection of this.connections) {
      if (graceMs > 0 && !connection.awaited) connection.drain(graceMs);
      else connection.destroy();
    }
    if (this.connections.size === 0) this.finish?.();
    return this.finished;
  }
}
