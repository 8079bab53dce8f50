import { setMaxListeners } from 'node:events';
import { Socket } from 'node:net';
import { isDeepStrictEqual } from 'node:util';
import type { Connection, ConnectionListener } from '../../lb/transport';
import type { Cluster, Endpoint, HttpProtocol, Locality } from '../../resources/model/clusters';
import type { AlpnOverrides } from '../../resources/model/tls';
import { type Dialer, endpointDialer } from '../../security/dialer';
import type { Principals } from '../../security/peer-certificate';
import { Backoff } from '../../util/backoff';
import { holdProcess, type Timer } from '../../util/clock';
import { messageOf, XdsError } from '../../util/errors';
import type { UpstreamContext } from '../cluster';
import { Http1Sender } from './http1/sender';
import { Http2Sender } from './http2/sender';
import { NotHttp2, Session } from './http2/session';
import {
  cannotConnect,
  type Destination,
  type DrainingSenders,
  isOurFault,
  NO_ANSWER,
  type Outgoing,
  type PoolSettings,
  type ResponseHandler,
  type Sender,
  callersFailures,
} from './sender';

const ALPN = { http1: ['http/1.1'], http2: ['h2'], auto: ['h2', 'http/1.1'] };
/** This is Envoy's default. */
const MAX_HEADER_BYTES = 60 * 1024;
/** A caller chooses its request's server name, so only those used last keep their connections. */
const MAX_SERVER_NAMES = 64;
/** It is short, because an endpoint that is back gets no request until we have reconnected. */
const RECONNECT_BACKOFF = { initialMs: 100, maxMs: 2000, multiplier: 1.6 };
/** An endpoint that fails again sooner than this has not really been back. */
const STEADY_MS = 10_000;

/** These were down when the engine let go of them, and must not come back as usable. */
const leftDown = new WeakSet<Endpoint>();

/** What the connections of a cluster with endpoints share. They outlast changes to it. */
export class LeafCluster {
  /** It stays the same object until a setting changes. */
  settings: PoolSettings;
  /** Counts the requests that hold an HTTP/1.1 connection, while `max_connections` is set. */
  busy = 0;

  constructor(public cluster: Cluster) {
    this.settings = settingsOf(cluster);
  }

  get isSaturated(): boolean {
    return this.busy >= (this.settings.maxConnections ?? Infinity);
  }

  update(cluster: Cluster): this {
    const settings = settingsOf((this.cluster = cluster));
    if (!isDeepStrictEqual(settings, this.settings)) this.settings = settings;
    return this;
  }
}

function settingsOf({ http, connection }: Cluster): PoolSettings {
  const { maxConnections, maxConnectionsPerHost = Infinity } = http ?? {};
  // Envoy allows one connection whatever the limit, or no request could ever be sent.
  const limit = maxConnections === 0 ? 1 : maxConnections;
  return {
    version: 'http1',
    ...http?.protocol,
    ...connection,
    maxConnections: limit,
    maxConnectionsPerHost: Math.min(maxConnectionsPerHost || 1, limit ?? Infinity),
    maxResponseHeadersBytes: connection?.maxResponseHeadersBytes ?? MAX_HEADER_BYTES,
  };
}

/** What a request asks of the handshake of its connection. */
interface Offer {
  readonly requestName: string | undefined;
  readonly overrides: AlpnOverrides | undefined;
}

/** A sender, and what it was made under. */
interface ActiveSender {
  readonly sender: Sender;
  readonly settings: PoolSettings;
  readonly credentials: object | undefined;
  readonly abort: AbortController;
}

/**
 * An endpoint's connections, which are made as requests need them. It counts as ready until one
 * cannot be made, and is then dialled at growing intervals until one can.
 */
export class HttpConnection implements Connection {
  private dialer: Dialer | undefined;
  /**
   * The key is the server name that the handshakes carry, if any, after any version of HTTP or ALPN
   * values that are not the cluster's. The last used is at the end.
   */
  private readonly senders = new Map<string | undefined, ActiveSender>();
  private last: Sender | undefined;
  private drained: Promise<unknown> | undefined;
  /** Set while the endpoint is down. */
  private reconnecting: AbortController | undefined;
  private backoff: Backoff | undefined;
  private timer: Timer | undefined;
  private recoveredAt = -Infinity;
  private closed = false;

  constructor(
    private readonly endpoint: Endpoint,
    private readonly locality: Locality,
    readonly leaf: LeafCluster,
    private readonly listener: ConnectionListener,
    private readonly context: UpstreamContext,
    private readonly draining: DrainingSenders,
  ) {}

  get principals(): Principals | undefined {
    return this.dialer?.principals;
  }

  multiplexes(version: Outgoing['version']): boolean {
    if (version) return version === 'http2';
    return this.last?.multiplexes ?? this.leaf.settings.version === 'http2';
  }

  dispatch(request: Outgoing, handler: ResponseHandler): void {
    const dialer = (this.dialer ??= this.newDialer());
    const name = dialer.requestName?.(request.headersAsRouted ?? request.headers);
    const sender = this.senderFor(dialer, name, request);
    if (!request.version) this.last = sender;
    sender.dispatch(request, handler);
    // The endpoint went between the pick and now.
    if (this.closed) this.release();
  }

  connect(): void {
    if (this.reconnecting) return;
    if (leftDown.delete(this.endpoint)) void this.reconnect(this.goDown());
    else this.listener.report('ready');
  }

  close(): void {
    this.closed = true;
    if (this.reconnecting) leftDown.add(this.endpoint);
    this.timer?.cancel();
    this.reconnecting?.abort();
    this.reconnecting = undefined;
    this.release();
  }

  private release(): void {
    const { dialer } = this;
    this.drainAll();
    this.dialer = undefined;
    // A request in flight may still be waiting for its connection.
    if (dialer) void Promise.resolve(this.drained).then(() => dialer.close());
  }

  private drainAll(): void {
    for (const name of this.senders.keys()) this.drain(name);
  }

  private drain(name: string | undefined): void {
    const active = this.senders.get(name);
    if (!active) return;
    const drained = this.draining.add(active.sender, active.abort);
    this.drained = Promise.all([this.drained, drained]).then(() => undefined);
    this.senders.delete(name);
    this.last = undefined;
  }

  private senderFor(
    dialer: Dialer,
    name: string | undefined,
    { version: wanted, alpn }: Outgoing,
  ): Sender {
    const { senders } = this;
    const { settings } = this.leaf;
    const version = wanted ?? settings.version;
    const overrides = dialer.scheme === 'https' ? alpn : undefined;
    const offer =
      overrides && name !== undefined ? `${overrides.key}\n${name}` : (overrides?.key ?? name);
    const key = version === settings.version ? offer : `${version}\n${offer}`;
    const found = senders.get(key);
    if (found?.settings === settings && found.credentials === dialer.credentials) {
      if (senders.size > 1 && senders.delete(key)) senders.set(key, found);
      return found.sender;
    }
    // What has changed for this name has changed for the others.
    if (found) this.drainAll();
    else if (senders.size >= MAX_SERVER_NAMES) this.drain(senders.keys().next().value);
    const active = this.newSender(dialer, { requestName: name, overrides }, version);
    senders.set(key, active);
    return active.sender;
  }

  private newSender(dialer: Dialer, offer: Offer, version: HttpProtocol['version']): ActiveSender {
    const { settings } = this.leaf;
    const abort = new AbortController();
    setMaxListeners(0, abort.signal);
    const connect = (offered: HttpProtocol['version']): Promise<Socket | Session> =>
      this.openForRequests(dialer, offered, abort.signal, offer);
    const { address, http2Keepalive = settings.http2Keepalive } = this.endpoint;
    const sender = new (version === 'http1' ? Http1Sender : Http2Sender)({
      address,
      scheme: dialer.scheme,
      settings: { ...settings, version, http2Keepalive },
      connect: connect as Destination['connect'],
      env: this.context.env,
    });
    return { sender, settings, credentials: dialer.credentials, abort };
  }

  private newDialer(): Dialer {
    return endpointDialer(this.leaf.cluster, this.endpoint, this.locality, this.context);
  }

  /** Dials, and begins HTTP/2 if that is to be spoken. The result keeps no process alive. */
  private async open(
    dialer: Dialer,
    version: HttpProtocol['version'],
    wanted: AbortSignal,
    offer?: Offer,
  ): Promise<Socket | Session> {
    wanted.throwIfAborted();
    const { settings, cluster } = this.leaf;
    const abort = new AbortController();
    const { signal } = abort;
    const unwanted = (): void => abort.abort(wanted.reason);
    const timer = this.context.env.clock.after(cluster.connectTimeoutMs, () =>
      abort.abort(new Error(`${NO_ANSWER} ${cluster.connectTimeoutMs / 1000} s`)),
    );
    wanted.addEventListener('abort', unwanted);
    try {
      const socket = await dialer.dial({ versions: ALPN[version], ...offer, signal });
      const agreesOnHttp2 = 'alpnProtocol' in socket && socket.alpnProtocol === 'h2';
      if (version !== 'http2' && !agreesOnHttp2) return socket;
      const session = new Session(socket, settings);
      await session.handshake(dialer, signal);
      return session;
    } finally {
      timer.cancel();
      wanted.removeEventListener('abort', unwanted);
    }
  }

  private async openForRequests(
    dialer: Dialer,
    version: HttpProtocol['version'],
    wanted: AbortSignal,
    offer: Offer,
  ): Promise<Socket | Session> {
    const fail = (error: unknown): XdsError => {
      const lacksCallersVersion =
        error instanceof NotHttp2 && version !== this.leaf.settings.version;
      if (lacksCallersVersion || isAboutName(dialer, error)) callersFailures.add(error);
      if (!wanted.aborted) this.failed(error);
      return cannotConnect(this.leaf.cluster, this.endpoint.address, error);
    };
    const hold = holdProcess();
    try {
      const opened = await this.open(dialer, version, wanted, offer);
      if (dialer.refusal && opened instanceof Socket) {
        // This comes before undici's own listener, which fails the request.
        opened.once('error', error => {
          const refusal = opened.bytesRead === 0 && dialer.refusal?.(error);
          if (!refusal) return;
          fail(refusal);
          // Otherwise the request would hear only of the hang-up that follows.
          opened.destroy();
        });
      }
      return opened;
    } catch (error) {
      throw fail(error);
    } finally {
      hold.cancel();
    }
  }

  private failed(error: unknown): void {
    if (this.closed || isOurFault(error)) return;
    // There is no other endpoint to turn to, and a scan would leave every address being probed.
    if (this.leaf.cluster.discovery.kind === 'original_dst') return;
    if (!this.reconnecting) this.reconnectLater(this.goDown());
    this.listener.report('failed', error instanceof XdsError ? error : messageOf(error));
  }

  private goDown(): AbortSignal {
    if (this.context.env.clock.now() - this.recoveredAt > STEADY_MS) this.backoff?.reset();
    return (this.reconnecting = new AbortController()).signal;
  }

  private reconnectLater(wanted: AbortSignal): void {
    const { clock, random } = this.context.env;
    this.backoff ??= new Backoff(RECONNECT_BACKOFF, random);
    this.timer = clock.after(this.backoff.next(), () => void this.reconnect(wanted));
  }

  private async reconnect(wanted: AbortSignal): Promise<void> {
    try {
      this.dialer ??= this.newDialer();
      (await this.open(this.dialer, this.leaf.settings.version, wanted)).destroy();
    } catch (error) {
      if (!wanted.aborted && !isAboutName(this.dialer, error)) {
        this.reconnectLater(wanted);
        return this.failed(error);
      }
    }
    if (wanted.aborted) return;
    this.reconnecting = undefined;
    this.recoveredAt = this.context.env.clock.now();
    // It may have come back speaking another version.
    if (this.leaf.settings.version === 'auto') this.drainAll();
    this.listener.report('ready');
  }
}

/** Where callers choose the name, one that the endpoint lacks must not take it out for the others. */
function isAboutName(dialer: Dialer | undefined, error: unknown): error is XdsError {
  return !!dialer?.requestName && error instanceof XdsError && error.code === 'HANDSHAKE_FAILED';
}
