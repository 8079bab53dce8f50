// The one port on which sidecars reach all of a pod's application ports.
import { once } from 'node:events';
import { type AddressInfo, createServer, type Server, type Socket } from 'node:net';
import { messageOf } from '../../util/errors';
import { quote } from '../../util/text';
import type { HostPort } from '../config';
import type { LinkerdContext } from '../context';
import type { Identity } from '../identity';
import { HEADER_ALPN, readHeader } from '../transport-header';
import { TlsAcceptor } from './accept';
import { Connection } from './connection';

export class SharedPort {
  /** Resolves to its number. */
  readonly listening: Promise<number>;
  private readonly listener: Server;
  private readonly acceptor: TlsAcceptor;
  /** Those that have not yet named their port. */
  private readonly opening = new Set<Connection>();

  constructor(
    private readonly context: LinkerdContext,
    identity: Identity,
    address: HostPort,
    private readonly find: (port: number) => { take(connection: Connection): void } | undefined,
  ) {
    this.acceptor = new TlsAcceptor(identity, { requiresCertificate: true, alpn: HEADER_ALPN });
    const listener = createServer({ noDelay: true }, socket => this.accept(socket));
    this.listener = listener;
    this.listening = once(listener.listen(address), 'listening').then(() => {
      listener.on('error', error => context.env.log.warn(`The inbound port: ${error.message}`));
      return (listener.address() as AddressInfo).port;
    });
  }

  close(): void {
    this.listener.close();
    for (const connection of this.opening) connection.destroy();
  }

  private accept(raw: Socket): void {
    const { env } = this.context;
    const connection = Connection.of(raw, env);
    if (!connection) return;
    this.opening.add(connection);
    raw.once('close', () => this.opening.delete(connection));
    connection.secure(this.acceptor, socket => {
      if (socket.alpnProtocol !== HEADER_ALPN) {
        return connection.refuse(`it did not offer the protocol ${HEADER_ALPN}`);
      }
      connection.awaited = 'send its transport header';
      readHeader(socket, env.clock)
        .then(({ port, name }) => {
          if (name) throw new Error(`it asked for ${quote(name)}, and this is not a gateway`);
          const served = this.find(port);
          if (!served) throw new Error(`it asked for port ${port}, which is not served`);
          this.opening.delete(connection);
          if (!socket.destroyed) served.take(connection);
        })
        .catch((error: unknown) => connection.refuse(messageOf(error)));
    });
  }
}
