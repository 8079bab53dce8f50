import { type ConnectionInjector, type Server, ServerCredentials } from '@grpc/grpc-js';
import { type AddressInfo, createServer, type Socket } from 'node:net';
import type { TLSSocket } from 'node:tls';
import type { Mesh } from '../client/mesh';
import { formatAddress } from '../resources/address';
import { fillTemplate } from '../resources/xdstp';
import { type Ends, endsOf } from '../routing/peer';
import { keepTcpAlive } from '../security/dial/tcp';
import { messageOf, XdsError } from '../util/errors';
import { Connection } from './connection';
import { XdsServerCredentials } from './credentials';
import { openGate } from './gate';
import type { LiveChain } from './generation';
import { type ListenerOwner, ListenerWatch } from './listener-watch';

/** Peers can make a reason differ each time, so only so many are logged in a minute. */
const WARNINGS_PER_MINUTE = 20;

export interface PortOwner {
  readonly server: Server;
  readonly mesh: Mesh;
  readonly template: string;
  readonly drainGraceMs: number;
  readonly maxStreams: number;
  /** With no error, it serves. */
  stateChanged(port: Port, error: XdsError | undefined): void;
}

const keyOf = (ends: Ends): string =>
  `${ends.remoteAddress} ${ends.remotePort} ${ends.localAddress}`;

/** One listening socket. While it is not serving, it closes each connection at once (gRFC A36). */
export class Port implements ListenerOwner {
  readonly mesh: Mesh;
  /** Settles once it is unbound and its last connection has closed. */
  readonly finished: Promise<void>;
  isServing = false;
  private readonly tcp = createServer(socket => this.accept(socket));
  private readonly connections = new Set<Connection>();
  /** TLS wraps a socket in another, which has only its addresses in common with it. */
  private readonly byEnds = new Map<string, Connection>();
  /** For sockets that are secured here, and for those that the user's credentials are to handle. */
  private readonly gates: Readonly<Record<'secured' | 'other', ConnectionInjector>>;
  private watch: ListenerWatch | undefined;
  private unbound = false;
  private finish: (() => void) | undefined;
  private warnings = { count: 0, since: -Infinity };
  private readonly clientHold = {
    close: (): void => {
      this.stopWatching();
      this.report(new XdsError('CLIENT_CLOSED', 'The XdsClient is closed'));
      this.drain(this.owner.drainGraceMs);
    },
  };

  constructor(
    private readonly host: string,
    /** Zero is replaced once it listens. */
    public port: number,
    readonly credentials: ServerCredentials,
    private readonly owner: PortOwner,
  ) {
    this.mesh = owner.mesh;
    const fallback =
      credentials instanceof XdsServerCredentials
        ? credentials.getFallbackCredentials()
        : undefined;
    const find = (socket: Socket): Connection | undefined => {
      const ends = endsOf(socket);
      return ends && this.byEnds.get(keyOf(ends));
    };
    this.gates = {
      secured: openGate(owner, ServerCredentials.createInsecure(), find),
      other: openGate(owner, fallback ?? credentials, find),
    };
    this.finished = new Promise<void>(resolve => (this.finish = resolve)).then(() => {
      this.gates.secured.destroy();
      this.gates.other.destroy();
    });
  }

  get address(): string {
    return formatAddress(this.host, this.port);
  }

  listen(onError: (error: Error) => void): void {
    this.tcp.on('error', error => {
      if (this.tcp.listening) this.warn(`could not accept a connection: ${error.message}`);
      else onError(error);
    });
    this.tcp.listen({ host: this.host, port: this.port }, () => {
      if (this.unbound) return void this.tcp.close();
      this.port = (this.tcp.address() as AddressInfo).port;
      const { address } = this;
      try {
        this.watch = new ListenerWatch(fillTemplate(this.owner.template, address), address, this);
        this.mesh.opened(this.clientHold);
      } catch (error) {
        onError(error as Error);
      }
    });
  }

  drain(graceMs: number): void {
    for (const connection of this.connections) connection.drain(graceMs);
  }

  unbind(graceMs: number): void {
    if (!this.unbound) {
      this.unbound = true;
      this.isServing = false;
      this.tcp.close();
      this.stopWatching();
    }
    for (const connection of this.connections) {
      if (graceMs > 0 && connection.isEstablished) connection.drain(graceMs);
      else connection.destroy();
    }
    if (this.connections.size === 0) this.finish?.();
  }

  replaced(error: XdsError | undefined): void {
    const { drainGraceMs } = this.owner;
    for (const connection of this.connections) {
      const next = this.watch?.serving?.chainFor(connection.ends);
      if (next && next.config.tlsId === connection.chain.config.tlsId)
        connection.handOver(next, drainGraceMs);
      else connection.drain(drainGraceMs);
    }
    if (error ?? !this.isServing) this.report(error);
  }

  startedWarming(): void {
    for (const connection of this.connections) {
      if (this.tlsProblem(connection.chain, connection.ends))
        connection.drain(this.owner.drainGraceMs);
    }
  }

  secured(socket: TLSSocket): void {
    this.gates.secured.injectConnection(socket);
  }

  failed(reason: string): void {
    this.warn(`refused a TLS handshake: ${reason}`);
  }

  private accept(socket: Socket): void {
    socket.on('error', () => socket.destroy());
    const generation = this.watch?.serving;
    const ends = endsOf(socket);
    if (!generation || !ends) return void socket.destroy();
    const chain = generation.chainFor(ends);
    if (!chain) {
      this.warn(`has no filter chain for a connection from ${ends.remoteAddress}`);
      return void socket.destroy();
    }
    const problem = this.tlsProblem(chain, ends);
    if (problem) {
      this.warn(`refused a connection: ${problem}`);
      return void socket.destroy();
    }
    const { tcpKeepalive } = generation.listener;
    if (tcpKeepalive) keepTcpAlive(socket, tcpKeepalive);
    const connection = new Connection(socket, ends, chain, this.mesh.env, () =>
      this.failed(`it took over ${chain.config.handshakeTimeoutMs} ms`),
    );
    const key = keyOf(ends);
    this.connections.add(connection);
    this.byEnds.set(key, connection);
    socket.once('close', () => {
      this.connections.delete(connection);
      if (this.byEnds.get(key) === connection) this.byEnds.delete(key);
      if (this.unbound && this.connections.size === 0) this.finish?.();
    });
    try {
      if (chain.handshaker) chain.handshaker.begin(socket);
      else this.gates.other.injectConnection(socket);
    } catch (error) {
      socket.destroy();
      this.failed(messageOf(error));
    }
  }

  /** Why `chain` would give a connection less security than has been asked for, if it would. */
  private tlsProblem({ config: { tls } }: LiveChain, ends: Ends): string | undefined {
    const { credentials } = this;
    if (!tls) {
      const isComing = this.watch?.warming?.chainFor(ends)?.config.tls;
      return isComing && 'its newest Listener asks for TLS, and awaits certificates or routes';
    }
    if (tls.requiresClientCertificate || credentials instanceof XdsServerCredentials)
      return undefined;
    return credentials._getConstructorOptions()?.requestCert
      ? "its credentials require a client certificate, and its Listener's TLS does not"
      : undefined;
  }

  private stopWatching(): void {
    this.watch?.close();
    this.mesh.closed(this.clientHold);
  }

  private report(error: XdsError | undefined): void {
    const { log } = this.mesh;
    this.isServing = !error;
    if (error) {
      const message = `The server on ${this.address} is not serving: ${error.message}`;
      log.forget(message);
      log.warn(message);
    } else {
      log.trace?.(`The server on ${this.address} is serving`);
    }
    this.owner.stateChanged(this, error);
  }

  private warn(problem: string): void {
    const { log, clock } = this.mesh.env;
    const message = `The server on ${this.address} ${problem}`;
    const now = clock.now();
    if (now - this.warnings.since >= 60_000) this.warnings = { count: 0, since: now };
    log.trace?.(message);
    if (this.warnings.count >= WARNINGS_PER_MINUTE || !log.isNew(`${message} seen`)) return;
    this.warnings.count++;
    log.warn(message);
  }
}
