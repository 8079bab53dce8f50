// One request through a gateway, from its arrival until nothing is held for it.
import type { IncomingMessage, ServerResponse } from 'node:http';
import type { Duplex } from 'node:stream';
import { callerOf, signResponse } from '../../inbound/caller';
import { hasBody } from '../../inbound/request';
import { unsupportedBy } from '../../resources/listener/listener';
import { matchesString } from '../../resources/matchers';
import type {
  GatewaySettings,
  HttpSettings,
  LocalReplies,
} from '../../resources/model/http-settings';
import type { ConnectionManager } from '../../resources/model/routes';
import { removeHopByHop, tokensOf } from '../../routing/hop-by-hop';
import type { HeaderList } from '../../routing/http-headers';
import { HttpRequest } from '../../routing/http-request';
import type { Failure, Flow, ResponseSink } from '../../routing/http-response';
import type { Peer } from '../../routing/request';
import { OPERATION } from '../../upstream/forward/envoy-headers';
import { STREAM_IDLE_MS } from '../../upstream/forward/timeouts';
import type { Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { messageOf, XdsError } from '../../util/errors';
import type { HttpRouter } from '../router';
import type { ChainId, GatewayChains } from './chains';
import { CallerConnection } from './connection';
import { checkTrailers, IncomingBody, invalid, readRequest } from './incoming';
import { answerTo, ResponseWriter } from './response';
import { type Offer, offerOf, splice } from './upgrade';

const NO_SETTINGS: HttpSettings = {};
const DEFAULTS: GatewaySettings = {};
const CONSUMED =
  'has a body that was read before it reached the gateway; put the handler ahead of any body parser';

export interface Gateway {
  readonly router: HttpRouter;
  readonly env: Environment;
  /** The callers' ends of upgraded connections. It is unset once the gateway is closed. */
  readonly tunnels: Set<Duplex> | undefined;
  readonly chains: GatewayChains;
  /** Gives false if the gateway is itself the `request` listener of the request's server. */
  hasMiddleware(req: IncomingMessage): boolean;
  /** Adds the Listener's name and the node's. */
  explain(error: XdsError): XdsError;
  report(error: XdsError, req: IncomingMessage): void;
}

export class ProxyExchange implements ResponseSink {
  private readonly connection: CallerConnection;
  private readonly writer: ResponseWriter;
  private chain: ChainId;
  private settings = DEFAULTS;
  private idleMs = STREAM_IDLE_MS;
  private localReplies: LocalReplies | undefined;
  private requestId: string | undefined;
  private offer: Offer | undefined;
  private stopWaiting: (() => void) | undefined;
  private flow: Flow | undefined;
  private body: IncomingBody | undefined;
  private timer: Timer | undefined;
  private traces = false;
  private paused = false;
  private over = false;

  constructor(
    private readonly gateway: Gateway,
    private readonly req: IncomingMessage,
    private readonly res: ServerResponse,
  ) {
    this.connection = CallerConnection.of(req.socket);
    this.writer = new ResponseWriter(req, res, cause => this.unusable(cause));
  }

  run(): void {
    const { socket } = this.req;
    const peer = socket.destroyed ? undefined : callerOf(socket);
    if (!peer) return void socket.destroy();
    this.connection.unfinished.add(this);
    this.connection.inTurn(this.res, () => this.findListener(peer));
  }

  inform(status: number, headers: HeaderList): void {
    // We answer `Expect` ourselves.
    if (this.over || status === 100) return;
    removeHopByHop(headers);
    try {
      this.writer.inform(status, headers);
    } catch (cause) {
      this.unusable(cause);
    }
  }

  start(status: number, headers: HeaderList, statusText?: string): void {
    if (this.over || status < 200) return;
    this.timer?.cancel();
    removeHopByHop(headers);
    this.sign(headers);
    try {
      this.writer.start(status, headers, statusText);
    } catch (cause) {
      this.unusable(cause);
    }
  }

  data(chunk: Buffer): void {
    try {
      if (this.over || this.writer.write(chunk) || this.paused) return;
    } catch (cause) {
      return this.unusable(cause);
    }
    this.paused = true;
    this.flow?.pause();
    this.res.once('drain', () => {
      this.paused = false;
      this.flow?.resume();
    });
  }

  end(trailers: HeaderList | undefined): void {
    if (this.over) return;
    try {
      this.writer.end(trailers);
    } catch (cause) {
      return this.unusable(cause);
    }
    this.release();
  }

  upgrade(status: number, headers: HeaderList, backend: Duplex): void {
    const { req, res, offer, writer } = this;
    const { socket } = req;
    const { tunnels, env } = this.gateway;
    const abandon = (): void => void backend.destroy();
    backend.on('error', abandon).pause();
    let early: Buffer;
    try {
      if (this.over || !offer?.accept || !tunnels) throw new Error('nothing waits for an upgrade');
      const protocol = headers.get('upgrade') ?? offer.protocol;
      // In a protocol that the Listener has not allowed, the caller could get around its rules.
      const offered = tokensOf(offer.protocol);
      if (!tokensOf(protocol).every(name => offered.includes(name))) {
        throw new Error('it switches to a protocol that was not asked for');
      }
      removeHopByHop(headers);
      headers.flat.push('connection', 'upgrade', 'upgrade', protocol);
      this.sign(headers);
      writer.start(status, headers);
      writer.end();
      early = offer.accept();
    } catch (cause) {
      abandon();
      return this.unusable(cause);
    }
    this.release();
    tunnels.add(socket);
    socket.once('close', () => tunnels.delete(socket)).once('close', abandon);
    // Middleware may hold the response back, as to save a session, and nothing must overtake it.
    res.once('finish', () => {
      socket.off('close', abandon);
      if (early.length > 0) backend.write(early);
      splice(socket, backend, this.idleMs, env.clock);
    });
  }

  fail(failure: Failure): void {
    if (this.over) return;
    const { req, res, writer } = this;
    const { error, status: cause } = failure;
    this.abort(error.message);
    this.gateway.report(error, req);
    if (res.headersSent) return writer.cut();
    if (cause === 400 || cause === 408 || cause === 431) res.shouldKeepAlive = false;
    const { status, headers, body } = answerTo(failure, req, this.localReplies);
    removeHopByHop(headers);
    this.sign(headers);
    try {
      writer.start(status, headers);
      writer.write(body);
      writer.end();
    } catch {
      writer.discard();
      res.destroy();
    }
  }

  abort(reason: string): void {
    this.stopWaiting?.();
    this.over = true;
    this.writer.discard();
    this.flow?.abort(new Error(reason));
    this.release();
  }

  private findListener(peer: Peer): void {
    const { router, tunnels, chains } = this.gateway;
    const { socket } = this.req;
    if (this.over) return;
    if (!tunnels) {
      const error = new XdsError('CLIENT_CLOSED', 'The gateway is closed');
      return this.fail({ status: 503, error });
    }
    const chain = chains.choose(socket);
    if (chain instanceof XdsError) {
      // Envoy closes such a connection before it has read a request.
      this.gateway.report(this.gateway.explain(chain), this.req);
      return void socket.destroy();
    }
    this.chain = chain;
    this.stopWaiting = router.targets.manager(chain, http => {
      this.stopWaiting = undefined;
      if (chains.choose(socket) !== chain) process.nextTick(() => this.findListener(peer));
      else if (http instanceof XdsError) this.fail({ status: 503, error: http });
      else this.admit(http, peer);
    });
  }

  private admit(http: ConnectionManager, peer: Peer): void {
    const { settings = NO_SETTINGS } = http;
    const { req, res, gateway } = this;
    this.settings = settings.gateway ?? DEFAULTS;
    this.traces = http.traces === true;
    this.idleMs = settings.streamIdleMs ?? STREAM_IDLE_MS;
    this.localReplies = settings.localReplies;
    this.writer.capitalizes = this.settings.http1?.headerCase === 'proper';
    const tls = settings.connection?.tls;
    const refusal =
      whyUnservable(http) ?? (tls && gateway.chains.checkTls(this.chain, req.socket, tls));
    // The Listener may have changed by the time that its roots have come.
    if (refusal instanceof Promise) return void refusal.then(() => this.findListener(peer));
    if (refusal) return this.fail({ ...refusal, error: gateway.explain(refusal.error) });
    if (!this.connection.admit(settings, gateway, gateway.env)) res.shouldKeepAlive = false;
    this.route(peer);
  }

  private route(peer: Peer): void {
    const { req, res, gateway, settings } = this;
    this.offer = unlessIgnored(offerOf(req), settings);
    if (hasBody(req)) {
      if (this.offer) return this.fail(invalid('asks for an upgrade, and has a body'));
      if (req.readableDidRead || req.readableEncoding) return this.fail(invalid(CONSUMED, 500));
      if (!req.readableEnded) this.body = new IncomingBody(req, res, () => this.checkTrailers());
    }
    const request = readRequest(req, this.body ?? null, peer, settings, () =>
      gateway.hasMiddleware(req),
    );
    if (!(request instanceof HttpRequest)) return this.fail(request);
    request.chain = this.chain;
    request.upgrade = this.offer?.protocol;
    request.localReplies = this.localReplies;
    const isTraced = request.internal && request.headers.get('x-envoy-force-trace') !== undefined;
    if (settings.echoesRequestId || isTraced) this.requestId = request.headers.get('x-request-id');
    this.limitUpload();
    this.flow = gateway.router.send(request, this);
    if (this.over) this.flow.abort(new Error('The request is over'));
    else if (this.paused) this.flow.pause();
  }

  private limitUpload(): void {
    const { requestTimeoutMs: limit } = this.settings;
    if (!limit || !this.body) return;
    this.timer = this.gateway.env.clock.after(limit, () => {
      if (this.req.complete) return;
      this.fail(invalid(`did not all arrive within its request_timeout of ${limit} ms`, 408));
    });
  }

  private checkTrailers(): void {
    const failure = checkTrailers(this.req, this.settings);
    if (failure) this.fail(failure);
  }

  private sign(headers: HeaderList): void {
    // An endpoint's sidecar names its Service there, for the gateway alone.
    if (this.traces) headers.remove(OPERATION);
    signResponse(headers, this.settings, this.requestId, 'xds-mesh');
  }

  private unusable(cause: unknown): void {
    // Node may be left believing that the response has no body.
    this.res.shouldKeepAlive = false;
    const problem = `The response cannot be passed on (${messageOf(cause)})`;
    this.fail({ status: 502, error: new XdsError('UPSTREAM_FAILED', problem, { cause }) });
  }

  private release(): void {
    this.over = true;
    this.connection.unfinished.delete(this);
    this.timer?.cancel();
    this.body?.destroy();
  }
}

/** Gives what is left of an offer without the protocols in `ignore_http_11_upgrade`. */
function unlessIgnored(offer: Offer | undefined, { http1 }: GatewaySettings): Offer | undefined {
  if (!offer || !http1?.ignoredUpgrades.length) return offer;
  const protocol = offer.protocol
    .split(',')
    .map(name => name.trim())
    .filter(name => name && !http1.ignoredUpgrades.some(matcher => matchesString(matcher, name)))
    .join();
  return protocol ? { ...offer, protocol } : undefined;
}

/** Says why no gateway can serve this Listener, if none can. */
function whyUnservable(http: ConnectionManager): Failure | undefined {
  const problem = unsupportedBy('gateway', { http });
  if (!problem) return undefined;
  const error = new XdsError('RESOURCE_INVALID', `A gateway cannot serve the Listener: ${problem}`);
  return { status: 503, error };
}
