// Takes over one of Node's own servers, all of which are net.Servers, and guards a plain TCP one.
import { isIPv4, type Server, type Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { Server as TlsServer, type TLSSocket } from 'node:tls';
import { type Marked, SERVED } from '../routing/served-request';
import type { Ends } from './caller';
import type { Connection, Protocol } from './connection';
import { type Emit, intercept } from './intercept';
import type { Application, ApplicationEvents } from './port';

/** What differs between the kinds of server. */
interface Adapter {
  readonly kind: Application['kind'];
  /** `protocol` is 'tls' if the server's own handshake has just ended. It may throw. */
  serve(connection: Connection, protocol: Protocol): void;
  /** Stands in for the server's `emit`. */
  readonly emit?: (event: string | symbol, given: unknown[]) => boolean;
}

/** The server as it was found. */
export interface Original {
  readonly emit: Emit;
  /** Gives it a socket that is past any TLS. */
  deliver(socket: object): void;
}

/** A server's `emit` stays replaced once it has closed, for the connections that it still has. */
const releases = new WeakMap<Server, () => void>();

/** Takes off any guard that a server has. Unless it gets another at once, end its connections. */
export function releaseNodeServer(server: Server): void {
  releases.get(server)?.();
}

/**
 * The server listens for itself, so its timeouts, limits and `address()` work as ever. Its `emit`
 * is replaced, which puts the guard before all listeners, however late they are added.
 */
export function guardNodeServer(
  server: Server,
  events: ApplicationEvents,
  adapt: (original: Original) => Adapter,
): Application {
  if (releases.has(server)) throw new TypeError('`server` has been served before');
  const { next: emit, stop } = intercept(server, take);
  const close = server.close.bind(server);
  const release = (): void => {
    if (releases.get(server) !== release) return;
    releases.delete(server);
    stop();
    server.close = close;
  };
  releases.set(server, release);
  const hasTls = server instanceof TlsServer;
  const adapter = adapt({
    emit,
    deliver(socket) {
      // A socket that the mesh has secured names the server that did so.
      emit(hasTls ? 'secureConnection' : 'connection', Object.assign(socket, { server }));
    },
  });
  /** These are in the server's own handshake, by the socket under it. */
  const securing = new WeakMap<object, Connection>();

  function secured(socket: TLSSocket): void {
    // Node links a TLS socket to the one under it by this field alone.
    const connection = securing.get(Reflect.get(socket, '_parent') as object);
    if (!connection) return void socket.destroy();
    connection.securedByApplication(socket);
    handOver(connection, 'tls');
  }

  function handOver(connection: Connection, protocol: Protocol): void {
    if (connection.mask) {
      connection.mask = asShownBy(server, connection.mask);
      maskSocket(connection.socket, connection.mask, hasTls);
    }
    adapter.serve(connection, protocol);
  }

  function take(event: string | symbol, given: unknown[]): boolean {
    if (event === 'connection') events.accept(given[0] as Socket);
    else if (event === 'secureConnection' && hasTls) secured(given[0] as TLSSocket);
    else if (event === 'close' && events.whenDrained) events.whenDrained(() => emit(event));
    else return adapter.emit ? adapter.emit(event, given) : emit(event, ...given);
    return true;
  }

  server.close = callback => {
    // Node would destroy a connection whose response has been ended, however much of it is unsent.
    Object.assign(server, { closeIdleConnections: () => undefined });
    close(callback);
    Reflect.deleteProperty(server, 'closeIdleConnections');
    events.stopped();
    return server;
  };

  const requiresClientCertificate = (): boolean => Reflect.get(server, 'requestCert') === true;
  return {
    kind: adapter.kind,
    listener: server,
    ownTls: hasTls ? { requiresClientCertificate } : undefined,
    serve(connection, protocol) {
      // A server that has TLS takes no plaintext, whatever the first bytes look like.
      if (!hasTls || !connection.needsOwnTls) {
        if (protocol === 'tls') throw new Error('it began TLS, which the server does not expect');
        return handOver(connection, protocol);
      }
      connection.awaited = 'finish its TLS handshake';
      securing.set(connection.socket, connection);
      emit('connection', connection.socket);
    },
    release,
  };
}

/** A server on an IPv6 address shows those of IPv4 in their mapped form. */
function asShownBy(server: Server, ends: Ends): Ends {
  const own = server.address();
  if (typeof own === 'string' || own?.family !== 'IPv6') return ends;
  const shown = (ip: string): string => (isIPv4(ip) ? `::ffff:${ip}` : ip);
  return {
    ...ends,
    remoteAddress: shown(ends.remoteAddress),
    localAddress: shown(ends.localAddress),
  };
}

/** Applications decide by these whom to take for a proxy, and whether a caller came by HTTPS. */
export function maskSocket(socket: Duplex, ends: Ends, hasTls: boolean): void {
  Object.defineProperties(socket, {
    remoteAddress: { value: ends.remoteAddress, configurable: true },
    localAddress: { value: ends.localAddress, configurable: true },
    localPort: { value: ends.localPort, configurable: true },
  });
  if (!hasTls && 'encrypted' in socket) {
    Object.assign(socket, { encrypted: undefined, authorized: undefined });
  }
}

export function guardTcpServer(server: Server, events: ApplicationEvents): Application {
  return guardNodeServer(server, events, original => ({
    kind: 'tcp',
    serve(connection) {
      const { socket } = connection;
      const options = server as { allowHalfOpen?: boolean; pauseOnConnect?: boolean };
      connection.establishedTcp();
      (socket as Marked)[SERVED] = { connection };
      // A socket that the mesh has secured does not inherit these.
      socket.allowHalfOpen = options.allowHalfOpen === true;
      if (options.pauseOnConnect) socket.pause();
      original.deliver(socket);
      // A caller that sent nothing may have ended its half while the mesh held the connection.
      if (!socket.readableEnded) return;
      socket.emit('end');
      if (!socket.allowHalfOpen) socket.end();
    },
  }));
}
