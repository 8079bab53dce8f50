// The ports on which a pod is called: each application's own, and the one that sidecars use for all.
import { createServer, type Socket } from 'node:net';
import type { TLSSocket } from 'node:tls';
import { DenialLog } from '../../filters/rbac/denial-log';
import { guardServer } from '../../inbound/application';
import { type Connection, KEEPALIVE, type Protocol } from '../../inbound/connection';
import { type Application, type ApplicationEvents, Port } from '../../inbound/port';
import type { ServedPort, ServeOptions } from '../../inbound/served-port';
import type { HostPort } from '../../resources/address';
import { addressBits } from '../../routing/address-bits';
import type { TlsAcceptor } from '../../security/acceptor';
import type { Environment } from '../../util/environment';
import { messageOf, XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { LinkerdContext } from '../context';
import type { Identity } from '../identity';
import { HEADER_ALPN, readHeader, type TransportHeader } from '../transport-header';
import { detectHttp, detectMeshTls, type Payload } from './detect';
import { PolicyGuard } from './guard';
import { meshAcceptor, meshPeerOf } from './identity';
import { defaultPolicyOf, PENDING, type PortPolicy } from './policy';
import { PolicyWatch } from './watch';

export { identityBehind } from './identity';

/** How long requests in flight may take once the port is closed. */
const GRACE_MS = 30_000;
/** How long the handshake, the transport header and the first bytes of HTTP may take together. */
const OPENING_TIMEOUT_MS = 10_000;
/** A pod that vanishes sends no FIN, and nothing else would close its idle connections. */
const KEEPALIVE_MS = 10_000;
const LIMITS = { keepalive: { ...KEEPALIVE, intervalMs: KEEPALIVE_MS } };

const refusals = new DenialLog('The Linkerd server closed');

const all = new WeakMap<LinkerdContext, Ports>();

export function portsOf(context: LinkerdContext): Ports {
  let ports = all.get(context);
  if (!ports) all.set(context, (ports = new Ports(context)));
  return ports;
}

/** These are all the ports that one client serves. */
class Ports {
  private readonly ports = new Map<number, ApplicationPort>();
  private shared: SharedPort | undefined;

  constructor(private readonly context: LinkerdContext) {
    context.addDump('inbound', () => [...this.ports.values()].map(port => port.describe()));
  }

  async serve(server: unknown, options: ServeOptions): Promise<ServedPort> {
    const { context } = this;
    const { host, allowLoopback = true, holdMs } = options;
    if (typeof allowLoopback !== 'boolean')
      throw new TypeError('`allowLoopback` must be a boolean');
    this.checkOpen();
    const port: ApplicationPort = new ApplicationPort(context, server, holdMs, () =>
      this.remove(port),
    );
    let inboundPort;
    try {
      await port.listen(options.port, host, allowLoopback);
      this.checkOpen();
      // The transport header names a port, and no address.
      if (this.ports.has(port.number)) throw new Error(`Port ${port.number} is served already`);
      this.ports.set(port.number, port);
      inboundPort = await this.openShared()?.listening;
      this.checkOpen();
    } catch (error) {
      await port.abandon();
      throw error;
    }
    const forget = context.onClose(() => port.close());
    return {
      port: port.number,
      inboundPort,
      async ready({ signal } = {}) {
        await port.watch?.ready(signal);
        await context.identity?.whenReady(signal);
      },
      close: ({ graceMs } = {}) => port.close(graceMs).then(forget),
    };
  }

  private checkOpen(): void {
    if (this.context.closed) throw new XdsError('CLIENT_CLOSED', 'The LinkerdClient is closed');
  }

  private openShared(): SharedPort | undefined {
    const { context, ports } = this;
    const { identity, config } = context;
    const address = config.inbound.listenAddress;
    if (!identity || !address) return undefined;
    return (this.shared ??= new SharedPort(context.env, identity, address, ports));
  }

  private remove(port: ApplicationPort): void {
    if (this.ports.get(port.number) === port) this.ports.delete(port.number);
    if (this.ports.size > 0) return;
    this.shared?.close();
    this.shared = undefined;
  }
}

class ApplicationPort implements ApplicationEvents {
  watch: PolicyWatch | undefined;
  private readonly port: Port;
  private readonly guard: PolicyGuard;
  private readonly application: Application;
  private readonly acceptor: TlsAcceptor | undefined;
  /** The address that it listens on, as `addressBits` gives it, unless it listens on every one. */
  private address: string | undefined;

  constructor(
    private readonly context: LinkerdContext,
    server: unknown,
    /** It is set under `xds-mesh/auto`, where early callers wait and are not refused. */
    readonly holdMs: number | undefined,
    private readonly onClose: () => void,
  ) {
    const { config, env, identity, taps } = context;
    const policy = config.controllers.policy ? PENDING : defaultPolicyOf(config.inbound);
    this.port = new Port(env, this);
    this.guard = new PolicyGuard(policy, env, taps);
    this.acceptor = identity && meshAcceptor(identity, { requiresClientCertificate: false });
    this.application = guardServer(server, this);
  }

  get number(): number {
    return this.guard.port;
  }

  /** Whether the server takes bytes that we cannot read as requests: TCP, or TLS of its own. */
  private get takesBytes(): boolean {
    return this.application.kind === 'tcp' || this.application.ownTls !== undefined;
  }

  async listen(port: number, host: string | undefined, allowsLoopback: boolean): Promise<void> {
    const { address, port: number } = await this.port.listen(
      { port, host },
      this.application.listener,
    );
    this.guard.port = number;
    this.address = address === '::' || address === '0.0.0.0' ? undefined : addressBits(address);
    const watch = new PolicyWatch(this.context, number, allowsLoopback, this.apply);
    this.watch = watch;
    // Until its last connection has gone, a change of policy can still revoke one.
    void this.port.finished.then(() => watch.cancel());
  }

  accept(socket: Socket): void {
    this.port.accept(socket);
  }

  accepted(connection: Connection): void {
    open(connection);
    if (this.takesBytes) return this.detectTls(connection);
    connection.inspect(protocol => {
      if (protocol !== 'tls') return this.serve(connection, protocol);
      if (!this.acceptor) return refuse(connection, 'it began TLS, and no identity is configured');
      secure(connection, this.acceptor, () =>
        connection.inspect(inner => this.serve(connection, inner)),
      );
    });
  }

  /** Takes a connection that came by the shared port. */
  take(connection: Connection, header: TransportHeader, acceptedAt: number): void {
    // A server that listens on loopback alone is not for other pods, by this way either.
    if (this.address !== undefined && this.address !== addressBits(connection.ends.localAddress)) {
      return refuse(connection, `port ${this.number} is not served on the address that it called`);
    }
    if (!this.port.adopt(connection)) return;
    const { watch, guard, holdMs } = this;
    const next = (): void => {
      if (this.takesBytes) return this.forward(connection, header.protocol ? 'http' : 'opaque');
      connection.socket.allowHalfOpen = false;
      connection.inspect(inner => this.serve(connection, inner));
    };
    if (holdMs === undefined || !watch || guard.policy !== PENDING) next();
    else hold(connection, { acceptedAt, holdMs }, signal => watch.ready(signal), next);
  }

  warn(problem: string): void {
    this.context.env.log.warn(`Port ${this.number} ${problem}`);
  }

  stopped(): void {
    if (!this.port.isClosed) void this.close(Infinity);
  }

  whenDrained(done: () => void): void {
    if (!this.port.isClosed || this.port.connections.size === 0) done();
    else void this.port.finished.then(() => process.nextTick(done));
  }

  describe(): object {
    const { name, protocol } = this.guard.policy;
    const connections = this.port.connections.size;
    return { port: this.number, policy: name, protocol, ...this.watch?.describe(), connections };
  }

  close(graceMs = GRACE_MS): Promise<void> {
    if (!this.port.isClosed) this.onClose();
    return this.port.close(graceMs);
  }

  /** Closes, and leaves the server fit to be served again. */
  async abandon(): Promise<void> {
    await this.close(0);
    this.application.release();
  }

  private readonly apply = (policy: PortPolicy): void => {
    this.guard.update(policy);
    for (const connection of this.port.connections) {
      if (connection.guard && !this.guard.admits(connection)) connection.destroy();
    }
  };

  /** As a sidecar does, it reads nothing on an opaque port, and looks for no HTTP on a TLS one. */
  private detectTls(connection: Connection): void {
    const { acceptor, guard, context } = this;
    if (guard.policy.protocol === 'opaque') return this.forward(connection, 'opaque');
    const next = (): void => {
      const { protocol, detectTimeoutMs } = guard.policy;
      if (protocol !== 'detect' || this.application.ownTls) this.forward(connection, 'opaque');
      else {
        detectHttp(connection, detectTimeoutMs, isHttp =>
          this.forward(connection, isHttp ? 'http' : 'opaque'),
        );
      }
    };
    if (!acceptor || !context.identity) return next();
    detectMeshTls(connection, context.identity.name, guard.policy.detectTimeoutMs, isMesh => {
      open(connection);
      if (isMesh) secure(connection, acceptor, () => soon(connection, next));
      // A caller that has been silent for all that time is not waited for again.
      else if (connection.socket.readableLength === 0) this.forward(connection, 'opaque');
      else next();
    });
  }

  private forward(connection: Connection, payload: Payload): void {
    const { ownTls } = this.application;
    this.guard.forward(connection, payload);
    if (ownTls) connection.passTlsThrough();
    open(connection);
    this.handOver(connection, ownTls ? 'tls' : 'tcp');
  }

  private serve(connection: Connection, protocol: Protocol): void {
    if (protocol === 'tls') refuse(connection, 'it began TLS inside the TLS of the mesh');
    else this.handOver(connection, protocol);
  }

  private handOver(connection: Connection, protocol: Protocol): void {
    if (!this.guard.admits(connection)) return connection.destroy();
    connection.guard = this.guard;
    try {
      this.application.serve(connection, protocol);
    } catch (error) {
      // The application has thrown this itself, once it had the connection.
      if (protocol === 'tcp' && !connection.awaited) throw error;
      refuse(connection, `the server could not take it: ${messageOf(error)}`);
    }
  }
}

/** It reads the transport header of each connection, and passes it to the port that this names. */
class SharedPort {
  /** Resolves to the port's number. */
  readonly listening: Promise<number>;
  private readonly port: Port;
  private readonly acceptor: TlsAcceptor;

  constructor(
    private readonly env: Environment,
    private readonly identity: Identity,
    address: HostPort,
    private readonly ports: ReadonlyMap<number, ApplicationPort>,
  ) {
    this.acceptor = meshAcceptor(identity, {
      requiresClientCertificate: true,
      protocol: HEADER_ALPN,
    });
    this.port = new Port(env, this);
    // It lasts as long as the application's ports do, which hold the process or not as they please.
    const listener = createServer({ noDelay: true }, socket => this.port.accept(socket)).unref();
    this.listening = this.port.listen(address, listener).then(({ port }) => port);
  }

  accepted(connection: Connection): void {
    const { identity, ports, env } = this;
    const acceptedAt = env.clock.now();
    const route = (): void => this.route(connection, acceptedAt);
    open(connection);
    if (!(identity.current() instanceof XdsError)) return route();
    const holdMs = [...ports.values()].find(port => port.holdMs !== undefined)?.holdMs;
    if (holdMs === undefined) route();
    else hold(connection, { acceptedAt, holdMs }, signal => identity.whenReady(signal), route);
  }

  private route(connection: Connection, acceptedAt: number): void {
    secure(connection, this.acceptor, socket => {
      connection.awaited = 'send its transport header';
      // The caller of a server that speaks first may end its half right after the header.
      socket.allowHalfOpen = true;
      readHeader(socket, this.env.clock).then(
        header => soon(connection, () => this.pass(connection, header, acceptedAt)),
        (error: unknown) => refuse(connection, messageOf(error)),
      );
    });
  }

  private pass(connection: Connection, header: TransportHeader, acceptedAt: number): void {
    const { port, name } = header;
    if (name) return refuse(connection, `it asked for ${quote(name)}, and this is not a gateway`);
    const served = this.ports.get(port);
    if (!served) return refuse(connection, `it asked for port ${port}, which is not served`);
    this.port.forget(connection);
    served.take(connection, header, acceptedAt);
  }

  warn(problem: string): void {
    this.env.log.warn(`The inbound port ${problem}`);
  }

  close(): void {
    void this.port.close(0);
  }
}

function open(connection: Connection): void {
  connection.limits = LIMITS;
  connection.socket.setKeepAlive(true, KEEPALIVE_MS);
  connection.openWithin(OPENING_TIMEOUT_MS, () =>
    report(connection, `it did not ${connection.awaited} within ${OPENING_TIMEOUT_MS / 1000} s`),
  );
}

/** Goes on once `ready` has settled. All of one connection's waits have `holdMs` between them. */
function hold(
  connection: Connection,
  { acceptedAt, holdMs }: { acceptedAt: number; holdMs: number },
  ready: (signal: AbortSignal) => Promise<void>,
  next: () => void,
): void {
  const closed = new AbortController();
  connection.awaited = 'find our certificate and policy ready';
  connection.onClose(() => closed.abort());
  connection.clearOpening();
  connection.openWithin(Math.max(0, acceptedAt + holdMs - connection.env.clock.now()), () =>
    report(connection, `we had no certificate or policy within ${holdMs} ms (XDS_MESH_WAIT_MS)`),
  );
  const settled = (): void =>
    soon(connection, () => {
      connection.clearOpening();
      open(connection);
      next();
    });
  ready(closed.signal).then(settled, settled);
}

/**
 * The server may take over the socket's handle, which must not be in the middle of a read, and what
 * it throws must not be caught by a promise of ours.
 */
function soon(connection: Connection, next: () => void): void {
  setImmediate(() => connection.socket.destroyed || next());
}

function secure(
  connection: Connection,
  acceptor: TlsAcceptor,
  secured: (socket: TLSSocket) => void,
): void {
  const failed = (reason: string): void =>
    report(connection, `its TLS handshake failed: ${reason}`);
  connection.secure(acceptor, { secured, failed }, meshPeerOf);
}

function refuse(connection: Connection, why: string): void {
  report(connection, why);
  connection.destroy();
}

function report({ env, peer }: Connection, why: string): void {
  refusals.add(env, peer, `port ${peer.localPort}`, why);
}
