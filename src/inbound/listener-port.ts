// A port that takes its filter chains from an xDS Listener, and follows that Listener as it changes.
import { formatAddress } from '../resources/address';
import type { Listener } from '../resources/model/routes';
import { ListenerType } from '../resources/types';
import { fillTemplate } from '../resources/xdstp';
import { keepTcpAlive } from '../security/tcp';
import { messageOf, XdsError } from '../util/errors';
import { quote } from '../util/text';
import { Dependency } from '../watchers/graph/dependency';
import type { Ends } from './caller';
import { type ListenerServices, ListenerVersion, type LiveChain } from './chains';
import type { Connection } from './connection';
import { type Application, Port } from './port';
import { NOT_SERVED } from './request';

/** Peers can make a reason differ each time, so only so many are logged in a minute. */
const WARNINGS_PER_MINUTE = 20;
const DRAIN_TIMEOUT_MS = 5000;

/** What a port uses of its client, which calls `close` on whatever is still open when it closes. */
interface Client extends ListenerServices {
  opened(watch: { close(): void }): void;
  closed(watch: { close(): void }): void;
}

interface ListenerPortOptions {
  readonly host: string;
  readonly port: number;
  /** The name of the Listener, with `%s` for the port's address. */
  readonly template: string;
  readonly drainGraceMs: number;
  /** The application's own limit on a connection's streams, which a Listener cannot raise. */
  readonly maxStreams: number;
  /** Whether the application's own TLS requires one, which a Listener's may then not waive. */
  readonly requiresClientCertificate: () => boolean;
  /** It is given no error when the port starts to serve. */
  readonly stateChanged: (error: XdsError | undefined) => void;
}

/** While it is not serving, it closes each connection at once (gRFC A36). */
export class ListenerPort {
  /** Resolves once the port is closed and its last connection has gone. */
  readonly finished: Promise<void>;
  /** A zero is replaced once the port listens. */
  number: number;
  isServing = false;
  private readonly port: Port;
  /** The chain that judges each connection's requests. */
  private readonly chains = new Map<Connection, LiveChain>();
  private listener: Dependency<Listener> | undefined;
  private serving: ListenerVersion | undefined;
  /** A newer Listener, which serves once its routes and certificates have come. */
  private warming: ListenerVersion | undefined;
  private isUpdateDue = false;
  /** What was last said of why the port does not serve, and of why its calls will fail. */
  private failure: string | undefined;
  private fault: string | undefined;
  private warnings = { count: 0, since: -Infinity };
  private readonly watch = {
    close: (): void => {
      this.stopWatching();
      this.report(new XdsError('CLIENT_CLOSED', 'The XdsClient is closed'));
      this.drain(this.options.drainGraceMs);
    },
  };

  constructor(
    private readonly client: Client,
    private readonly application: Application,
    private readonly options: ListenerPortOptions,
  ) {
    this.number = options.port;
    this.port = new Port(client.env, this);
    this.finished = this.port.finished.then(() => application.release());
  }

  get address(): string {
    return formatAddress(this.options.host, this.number);
  }

  async listen(): Promise<void> {
    const { host, port, template } = this.options;
    this.number = (await this.port.listen({ host, port }, this.application.listener)).port;
    if (this.port.isClosed) return;
    const owner = { resources: this.client.resources, changed: this.changed };
    const name = fillTemplate(template, this.address);
    this.listener = new Dependency(ListenerType, name, undefined, owner);
    this.changed();
    this.client.opened(this.watch);
  }

  drain(graceMs: number): void {
    for (const connection of this.port.connections) connection.drain(graceMs);
  }

  close(graceMs: number): void {
    this.isServing = false;
    this.stopWatching();
    void this.port.close(graceMs);
  }

  accepted(connection: Connection): void {
    const { serving } = this;
    const { ends, socket } = connection;
    if (!serving) return connection.destroy();
    const chain = serving.chainFor(ends);
    if (!chain) {
      this.warn(`has no filter chain for a connection from ${ends.remoteAddress}`);
      return connection.destroy();
    }
    const problem = this.tlsProblem(chain, ends);
    if (problem) {
      this.warn(`refused a connection: ${problem}`);
      return connection.destroy();
    }
    const { tcpKeepalive } = serving.listener;
    if (tcpKeepalive) keepTcpAlive(socket, tcpKeepalive);
    const { http, handshakeTimeoutMs } = chain.config;
    const settings = http?.settings?.gateway;
    const { keepalive, maxConcurrentStreams: streams = Infinity } = settings?.http2 ?? {};
    const maxConcurrentStreams = streams < this.options.maxStreams ? streams : undefined;
    connection.limits = { ...settings, keepalive, maxConcurrentStreams };
    this.assign(connection, chain);
    connection.onClose(() => this.assign(connection, undefined));

    const failed = (reason: string): void => this.warn(`refused a TLS handshake: ${reason}`);
    const serve = (): void => {
      try {
        this.application.serve(connection, 'http2');
      } catch (error) {
        connection.destroy();
        failed(messageOf(error));
      }
    };
    if (handshakeTimeoutMs > 0) {
      connection.openWithin(handshakeTimeoutMs, () =>
        failed(`it took over ${handshakeTimeoutMs} ms`),
      );
    }
    if (chain.acceptor) connection.secure(chain.acceptor, { secured: serve, failed });
    else serve();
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

  /** A connection holds its chain's Listener, whose routes are followed until it lets go. */
  private assign(connection: Connection, chain: LiveChain | undefined): void {
    chain?.version.hold();
    this.chains.get(connection)?.version.release();
    if (!chain) return void this.chains.delete(connection);
    this.chains.set(connection, chain);
    connection.guard = {
      judge: request => (chain.router ? chain.router.judge(request) : NOT_SERVED),
    };
  }

  /** Says why `chain` would give a connection less security than has been asked for, if it would. */
  private tlsProblem({ config: { tls } }: LiveChain, ends: Ends): string | undefined {
    if (!tls) {
      const isComing = this.warming?.chainFor(ends)?.config.tls;
      return isComing && 'its newest Listener asks for TLS, and awaits certificates or routes';
    }
    return !tls.requiresClientCertificate && this.options.requiresClientCertificate()
      ? "its credentials require a client certificate, and its Listener's TLS does not"
      : undefined;
  }

  /** All the changes of one response are taken together. */
  private readonly changed = (): void => {
    if (this.isUpdateDue) return;
    this.isUpdateDue = true;
    queueMicrotask(() => {
      this.isUpdateDue = false;
      if (this.listener) this.update(this.listener);
    });
  };

  private update({ value, error, name }: Dependency<Listener>): void {
    if (!value) return error && this.fail(error);
    const listener = value.socket;
    const address = listener?.address;
    if (!address || ![this.address, this.address.replace(/\d+$/, '0')].includes(address)) {
      const problem = address ? `has the address ${address}` : 'is not for a server';
      return this.fail(new XdsError('LISTENER_MISMATCH', `Listener ${quote(name)} ${problem}`));
    }
    if (listener !== (this.warming ?? this.serving)?.listener) {
      const { warming } = this;
      this.warming = new ListenerVersion(listener, this.client, this.changed);
      warming?.release();
      if (this.serving) this.serving.superseded = true;
      if (!this.warming.warm) this.drainInsecure();
    }
    if (this.warming?.warm) this.replace(this.warming, undefined);
    this.reportFault();
  }

  private drainInsecure(): void {
    for (const [connection, chain] of this.chains) {
      if (this.tlsProblem(chain, connection.ends)) connection.drain(this.options.drainGraceMs);
    }
  }

  private fail(error: XdsError): void {
    this.warming?.release();
    this.warming = undefined;
    if (error.message !== this.failure) this.replace(undefined, error);
  }

  /** Every connection drains. Meanwhile its new chain judges its requests, if their TLS is the same. */
  private replace(next: ListenerVersion | undefined, error: XdsError | undefined): void {
    const { drainGraceMs } = this.options;
    const old = this.serving;
    this.serving = next;
    this.warming = undefined;
    this.failure = error?.message;
    for (const [connection, { config }] of this.chains) {
      const chain = next?.chainFor(connection.ends);
      if (chain && chain.config.tlsId === config.tlsId) {
        this.assign(connection, chain);
        const { drainTimeoutMs = DRAIN_TIMEOUT_MS } = chain.config.http?.settings?.gateway ?? {};
        connection.drainSoon(drainTimeoutMs, drainGraceMs);
      } else connection.drain(drainGraceMs);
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
    this.options.stateChanged(error);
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
