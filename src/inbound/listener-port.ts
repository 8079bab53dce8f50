// A port that takes its filter chains from an xDS Listener, and follows that Listener as it changes.
import { prepareFilters } from '../filters/runner';
import { formatAddress } from '../resources/address';
import type { Inspected } from '../resources/model/listener';
import { keepTcpAlive } from '../security/tcp';
import { XdsError } from '../util/errors';
import { listSome, quote } from '../util/text';
import { ChainGuard } from './chain-guard';
import { chainsForPort } from '../resources/listener/chain-match';
import { type ListenerServices, ListenerVersion, type LiveChain } from './chains';
import type { Connection } from './connection';
import { type FoundListener, type ListenerWatch, watchListener } from './find-listener';
import type { ClientHello } from './inspectors';
import { runListenerFilters } from './listener-filters';
import { type Application, type ApplicationEvents, Port } from './port';
import { isOverLoopback, serveUnjudged } from './unjudged';

/** Peers can make a reason differ each time, so only so many are logged in a minute. */
const WARNINGS_PER_MINUTE = 20;
export const DRAIN_GRACE_MS = 600_000;

/** What a port uses of its client, which calls `close` on whatever is still open when it closes. */
export interface PortClient extends ListenerServices {
  opened(watch: { close(): void }): void;
  closed(watch: { close(): void }): void;
}

interface ListenerPortOptions {
  /** With none, it listens on every address, which its Listener knows as 0.0.0.0. */
  readonly host: string | undefined;
  readonly port: number;
  /** Gives the name of the Listener for the port's address, or undefined if it is to be found. */
  readonly listenerName: (address: string) => string | undefined;
  readonly drainGraceMs: number;
  /** The application's own limit on a connection's streams, which a Listener cannot raise. */
  readonly maxStreams?: number | undefined;
  /** Whether a Listener's TLS may ask for less than the application's own does. */
  readonly overridesOwnTls?: boolean;
  /** Whether callers on 127.0.0.1 and ::1 go unjudged. */
  readonly allowsLoopback?: boolean;
  /**
   * It is set where the port stands in for Istio's sidecar before an unchanged application. It says
   * whether that is at one of a Cluster's endpoints or, given none, at this port itself.
   */
  readonly reaches?: ((endpoints: string[] | undefined) => boolean) | undefined;
  /** It is given no error when the port starts to serve. */
  readonly stateChanged?: (error: XdsError | undefined) => void;
  /** It is called whenever `readiness` may have changed. */
  readonly updated?: () => void;
}

export function checkGrace(name: string, ms: unknown): number {
  if (typeof ms === 'number' && ms >= 0) return ms;
  throw new TypeError(`\`${name}\` must be a number of milliseconds, zero or more`);
}

/** While it is not serving, it closes each connection at once (gRFC A36). */
export class ListenerPort {
  /** Resolves once the port is closed and its last connection has gone. */
  readonly finished: Promise<void>;
  readonly application: Application;
  readonly maxStreams: number;
  readonly masksCallers: boolean;
  /** A zero is replaced once the port listens. */
  number: number;
  isServing = false;
  private host: string;
  private readonly port: Port;
  private readonly guards = new Set<ChainGuard>();
  private listener: ListenerWatch | undefined;
  private serving: ListenerVersion | undefined;
  /** A newer Listener, which serves once its routes and certificates have come. */
  private warming: ListenerVersion | undefined;
  private isUpdateDue = false;
  /** What was last said of why the port does not serve, and of why its calls will fail. */
  private failure: XdsError | undefined;
  private fault: string | undefined;
  private warnings = { count: 0, since: -Infinity };
  private readonly watch = {
    close: (): void => {
      this.stopWatching();
      this.failure = new XdsError('CLIENT_CLOSED', 'The XdsClient is closed');
      this.report(this.failure);
      this.drain(this.options.drainGraceMs);
      this.options.updated?.();
    },
  };

  constructor(
    private readonly client: PortClient,
    guard: (events: ApplicationEvents) => Application,
    private readonly options: ListenerPortOptions,
  ) {
    this.host = options.host ?? '0.0.0.0';
    this.number = options.port;
    this.maxStreams = options.maxStreams ?? Infinity;
    this.masksCallers = options.reaches !== undefined;
    const port = (this.port = new Port(client.env, this));
    this.finished = port.finished;
    this.application = guard({
      accept: socket => port.accept(socket),
      stopped: () => void (port.isClosed || this.close(Infinity)),
    });
  }

  get address(): string {
    return formatAddress(this.host, this.number);
  }

  get isClosed(): boolean {
    return this.port.isClosed;
  }

  /** It is true if some caller can be served, and undefined until that is known. */
  get readiness(): true | XdsError | undefined {
    if (!this.serving) return this.failure;
    const { failure } = this.serving;
    const problem = `The server on ${this.address} can serve no caller: ${failure}`;
    return failure === undefined || new XdsError('RESOURCE_INVALID', problem);
  }

  async listen(): Promise<void> {
    const { host, port, listenerName, reaches } = this.options;
    const isCaptured = reaches ?? this.application.listener?.listening;
    const bound = await this.port.listen({ host, port }, this.application.listener);
    this.number = bound.port;
    if (host !== undefined) this.host = bound.address;
    if (this.port.isClosed) return;
    const address = { host: this.host, port: this.number };
    const name = listenerName(this.address);
    this.listener = watchListener(this.client.resources, name, address, this.changed);
    this.changed();
    // That would hold the process even after `unref()`, and the client of `auto` never closes.
    if (!isCaptured) this.client.opened(this.watch);
  }

  drain(graceMs: number): void {
    for (const connection of this.port.connections) connection.drain(graceMs);
  }

  close(graceMs: number): Promise<void> {
    this.isServing = false;
    this.stopWatching();
    const finished = this.port.close(graceMs);
    this.options.updated?.();
    return finished;
  }

  accepted(connection: Connection): void {
    if (this.options.allowsLoopback && isOverLoopback(connection.socket)) {
      return serveUnjudged(connection, this.application);
    }
    const listener = this.serving?.listener;
    if (!listener) return connection.destroy();
    if (listener.tcpKeepalive) keepTcpAlive(connection.socket, listener.tcpKeepalive);
    runListenerFilters(connection, listener, {
      done: (inspected, hello) => this.inspected(connection, inspected, hello),
      failed: reason => this.warn(`refused a connection: ${reason}`),
    });
  }

  warn(problem: string): void {
    const { log, clock } = this.client.env;
    const message = `The server on ${this.address} ${problem}`;
    const now = clock.now();
    if (now - this.warnings.since >= 60_000) this.warnings = { count: 0, since: now };
    log.trace?.(message);
    if (this.warnings.count >= WARNINGS_PER_MINUTE || !log.isNew(`${message} seen`)) return;
    this.warnings.count++;
    log.warn(message);
  }

  private inspected(
    connection: Connection,
    inspected: Inspected,
    hello: ClientHello | undefined,
  ): void {
    if (!this.serving) return connection.destroy();
    const chain = this.serving.chainFor(connection, inspected);
    const problem =
      chain &&
      (chain.problem ?? chain.cluster?.problem ?? this.tlsProblem(chain, connection, inspected));
    if (!chain || problem) {
      const caller = describe(connection.peer.remoteAddress, inspected, this.serving);
      this.warn(problem ? `refused a connection: ${problem}` : `has no filter chain for ${caller}`);
      return connection.destroy();
    }
    const guard = new ChainGuard(connection, inspected, chain, this);
    this.guards.add(guard);
    connection.onClose(() => this.guards.delete(guard));
    guard.open(hello);
  }

  /** Says why `chain` would give a connection less security than has been asked for, if it would. */
  private tlsProblem(
    { served }: LiveChain,
    connection: Connection,
    inspected: Inspected,
  ): string | undefined {
    const { warming, options, application } = this;
    if (!served?.tls) {
      const coming = warming?.chainFor(connection, inspected)?.config;
      const isShutOut = warming && (!coming?.served || coming.served.tls);
      return (
        isShutOut &&
        'its newest Listener awaits certificates or routes, and takes no such connection in plaintext'
      );
    }
    const isWeaker = !served.tls.requiresClientCertificate && !options.overridesOwnTls;
    return isWeaker && application.ownTls?.requiresClientCertificate()
      ? "its credentials require a client certificate, and its Listener's TLS does not"
      : undefined;
  }

  /** All the changes of one response are taken together. */
  private readonly changed = (): void => {
    if (this.isUpdateDue) return;
    this.isUpdateDue = true;
    queueMicrotask(() => {
      this.isUpdateDue = false;
      const current = this.listener?.current();
      if (current instanceof XdsError) this.fail(current);
      else if (current) this.update(current);
      this.options.updated?.();
    });
  };

  private update({ socket }: FoundListener): void {
    if (socket !== (this.warming ?? this.serving)?.listener) {
      const { warming, number, application, client, changed } = this;
      const { reaches } = this.options;
      this.warming = new ListenerVersion(
        socket,
        number,
        application.kind,
        client,
        changed,
        reaches,
      );
      for (const { http } of chainsForPort(socket, number)) {
        if (http) prepareFilters(http.filters, client.env);
      }
      warming?.release();
      if (this.serving) this.serving.superseded = true;
      else this.failure = undefined;
      if (!this.warming.warm) this.drainInsecure();
    }
    if (this.warming?.warm) this.replace(this.warming, undefined);
    this.reportFault();
  }

  private drainInsecure(): void {
    for (const guard of this.guards) {
      const { chain, connection, inspected } = guard;
      if (this.tlsProblem(chain, connection, inspected)) guard.revoke(this.options.drainGraceMs);
    }
  }

  private fail(error: XdsError): void {
    this.warming?.release();
    this.warming = undefined;
    if (error.message !== this.failure?.message) this.replace(undefined, error);
  }

  private replace(next: ListenerVersion | undefined, error: XdsError | undefined): void {
    const old = this.serving;
    this.serving = next;
    this.warming = undefined;
    this.failure = error;
    if (next?.inspectionId !== old?.inspectionId) {
      // These are in listener filters that no longer hold, which might believe a PROXY header.
      for (const connection of this.port.connections) if (!connection.guard) connection.destroy();
    }
    for (const guard of this.guards) {
      guard.follow(next?.chainFor(guard.connection, guard.inspected), this.options.drainGraceMs);
    }
    if (error ?? !this.isServing) this.report(error);
    old?.release();
  }

  private stopWatching(): void {
    this.listener?.cancel();
    this.warming?.release();
    this.serving?.release();
    this.listener = this.warming = this.serving = undefined;
    this.client.closed(this.watch);
  }

  private report(error: XdsError | undefined): void {
    this.isServing = !error;
    if (error) this.announce(`The server on ${this.address} is not serving: ${error.message}`);
    else this.client.env.log.trace?.(`The server on ${this.address} is serving`);
    this.options.stateChanged?.(error);
  }

  /** gRFC A36 asks for a warning when calls are sure to fail, and another when that is over. */
  private reportFault(): void {
    const fault = this.serving?.fault;
    if (!this.serving || fault === this.fault) return;
    this.fault = fault;
    if (fault) this.announce(`The server on ${this.address} will fail calls: ${fault}`);
    else this.announce(`The routes of the server on ${this.address} are in order again`);
  }

  /** A change of state is logged even if the same change has been logged before. */
  private announce(message: string): void {
    const { log } = this.client.env;
    log.forget(message);
    log.warn(message);
  }
}

function describe(address: string, inspected: Inspected, { listener }: ListenerVersion): string {
  const { transportProtocol, serverName, applicationProtocols: protocols } = inspected;
  if (!listener.inspection) return `a connection from ${address}`;
  return [
    `a ${transportProtocol === 'tls' ? 'TLS' : 'plaintext'} connection from ${address}`,
    serverName && ` for ${quote(serverName)}`,
    protocols.length > 0 ? ` that speaks ${listSome(protocols, quote)}` : '',
  ].join('');
}
