// One request through a gateway, from its arrival until nothing is held for it.
import { type IncomingMessage, type ServerResponse, STATUS_CODES } from 'node:http';
import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import type { GatewaySettings } from '../../resources/model/http-settings';
import type { ConnectionManager } from '../../resources/model/routes';
import type { Peer } from '../../routing/request';
import type { Clock, Timer } from '../../util/clock';
import { messageOf, XdsError } from '../../util/errors';
import { STREAM_IDLE_MS } from '../forward/timeouts';
import { HeaderList } from '../headers';
import { HttpRequest } from '../request';
import type { Failure, Flow, ResponseSink } from '../response';
import type { HttpRouter } from '../router';
import { hasBody, IncomingBody } from './body';
import { callerOf } from './caller';
import { removeHopByHop } from './hop-by-hop';
import { appendVia, readRequest } from './incoming';
import { invalid, refusalOf } from './rejection';
import { splice } from './tunnel';
import { switchingProtocols } from './upgrade';

const DEFAULTS: GatewaySettings = {};
const CONSUMED =
  'has a body that was read before it reached the gateway; put the handler ahead of any body parser';

export interface Gateway {
  readonly router: HttpRouter;
  readonly clock: Clock;
  /** The callers' ends of upgraded connections. Unset once the gateway is closed. */
  readonly tunnels: Set<Duplex> | undefined;
  /** Adds the Listener's name and the node's. */
  explain(error: XdsError): XdsError;
  report(error: XdsError, req: IncomingMessage): void;
}

/** Node tells a response that its connection has closed only once it is that response's turn. */
const unfinished = new WeakMap<Socket, Set<ProxyExchange>>();

export class ProxyExchange implements ResponseSink {
  private readonly siblings: Set<ProxyExchange>;
  private settings = DEFAULTS;
  private idleMs = STREAM_IDLE_MS;
  private requestId: string | undefined;
  private stopWaiting: (() => void) | undefined;
  private flow: Flow | undefined;
  private body: IncomingBody | undefined;
  private timer: Timer | undefined;
  private paused = false;
  private over = false;

  /** `head` is set for an upgrade, and gives what was read after the request. */
  constructor(
    private readonly gateway: Gateway,
    private readonly req: IncomingMessage,
    private readonly res: ServerResponse,
    private readonly head?: () => Buffer,
  ) {
    this.siblings = unfinished.get(req.socket) ?? ProxyExchange.watch(req.socket);
  }

  private static watch(socket: Socket): Set<ProxyExchange> {
    const exchanges = new Set<ProxyExchange>();
    unfinished.set(socket, exchanges);
    socket.once('close', () => exchanges.forEach(each => each.abort('The caller disconnected')));
    return exchanges;
  }

  run(): void {
    const { req, gateway } = this;
    const peer = req.socket.destroyed ? undefined : callerOf(req.socket);
    if (!peer) return void req.socket.destroy();
    this.siblings.add(this);
    if (!gateway.tunnels) {
      return this.fail({
        status: 503,
        error: new XdsError('CLIENT_CLOSED', 'The gateway is closed'),
      });
    }
    this.stopWaiting = gateway.router.targets.manager(http => {
      this.stopWaiting = undefined;
      if (http instanceof XdsError) this.fail({ status: 503, error: http });
      else this.route(http, peer);
    });
  }

  start(status: number, headers: HeaderList): void {
    if (this.over || status < 200) return;
    this.timer?.cancel();
    const { req, res } = this;
    removeHopByHop(headers);
    const isSized = headers.get('content-length') !== undefined;
    const isEmpty = req.method === 'HEAD' || status === 204 || status === 304;
    // Node throws if trailers are announced where there can be none.
    if (isSized || isEmpty || req.httpVersionMinor === 0) headers.remove('trailer');
    try {
      this.writeHead(status, headers);
      // A stream of events may say nothing for a long time.
      if (!isSized) res.flushHeaders();
    } catch (cause) {
      this.unusable(cause);
    }
  }

  data(chunk: Buffer): void {
    if (this.over || this.res.write(chunk) || this.paused) return;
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
      if (trailers) this.res.addTrailers(trailers.pairs());
    } catch (cause) {
      return this.unusable(cause);
    }
    this.release();
    this.res.end();
  }

  upgrade(_status: number, headers: HeaderList, backend: Duplex): void {
    const { req, res, gateway, head } = this;
    const { socket } = req;
    const { tunnels } = gateway;
    const protocol = headers.get('upgrade') ?? req.headers.upgrade ?? '';
    removeHopByHop(headers);
    headers.flat.push('connection', 'upgrade', 'upgrade', protocol);
    if (!headers.get('date')) headers.add('date', new Date().toUTCString());
    this.sign(headers);
    try {
      if (this.over || !head || !tunnels) throw new Error('nothing is waiting for an upgrade');
      socket.write(switchingProtocols(headers));
    } catch (cause) {
      backend.on('error', () => undefined).destroy();
      return this.unusable(cause);
    }
    this.release();
    res.detachSocket(socket);
    tunnels.add(socket);
    socket.once('close', () => tunnels.delete(socket));
    const early = head();
    if (early.length > 0) backend.write(early);
    splice(socket, backend, this.idleMs, gateway.clock);
  }

  /** The caller is told the status alone. */
  fail({ error, status, headers = new HeaderList() }: Failure): void {
    if (this.over) return;
    const { req, res } = this;
    this.abort(error.message);
    this.gateway.report(error, req);
    // Ending it cleanly would pass part of a response off as the whole.
    if (res.headersSent) return void res.destroy();
    const isSilent = error.stage === 'route' || error.stage === 'resource';
    const text = isSilent ? '' : (STATUS_CODES[status] ?? '');
    removeHopByHop(headers);
    if (text || req.method !== 'HEAD') headers.set('content-length', String(text.length));
    if (text) headers.set('content-type', 'text/plain');
    if (status === 400 || status === 408) res.shouldKeepAlive = false;
    try {
      this.writeHead(status, headers);
      res.end(text);
    } catch {
      res.destroy();
    }
  }

  private route({ settings }: ConnectionManager, peer: Peer): void {
    const { req, res, gateway } = this;
    this.settings = settings?.gateway ?? DEFAULTS;
    this.idleMs = settings?.streamIdleMs ?? STREAM_IDLE_MS;
    const refusal = settings && refusalOf(settings, peer);
    if (refusal) return this.fail({ ...refusal, error: gateway.explain(refusal.error) });
    if (hasBody(req)) {
      if (this.head) return this.fail(invalid('asks for an upgrade, and has a body'));
      if (req.readableDidRead) return this.fail(invalid(CONSUMED, 500));
      if (!req.readableEnded) this.body = new IncomingBody(req, res);
    }
    const request = readRequest(req, this.body ?? null, peer, this.settings);
    if (!(request instanceof HttpRequest)) return this.fail(request);
    if (this.head) request.upgrade = req.headers.upgrade;
    const isTraced = request.internal && request.headers.get('x-envoy-force-trace') !== undefined;
    if (this.settings.echoesRequestId || isTraced) {
      this.requestId = request.headers.get('x-request-id');
    }
    this.limitUpload();
    this.flow = gateway.router.send(request, this);
    if (this.over) this.flow.abort(new Error('The request is over'));
    else if (this.paused) this.flow.pause();
  }

  private limitUpload(): void {
    const { requestTimeoutMs: limit } = this.settings;
    if (!limit || !this.body) return;
    this.timer = this.gateway.clock.after(limit, () => {
      if (this.req.complete) return;
      this.fail(invalid(`did not all arrive within its request_timeout of ${limit} ms`, 408));
    });
  }

  private writeHead(status: number, headers: HeaderList): void {
    const { res } = this;
    this.sign(headers);
    if (res.getHeaderNames().length === 0) return void res.writeHead(status, headers.flat);
    // Once middleware has set a header, some versions of Node keep only the last of a repeated one.
    const pairs = headers.pairs();
    for (const [name] of pairs)
      if (name !== 'set-cookie' && name !== 'vary') res.removeHeader(name);
    for (const [name, value] of pairs) res.appendHeader(name, value);
    res.writeHead(status);
  }

  private sign(headers: HeaderList): void {
    const { via, serverName, serverHeader = 'overwrite' } = this.settings;
    if (via) appendVia(headers, via);
    if (this.requestId) headers.set('x-request-id', this.requestId);
    if (serverHeader === 'overwrite' || (serverHeader === 'ifAbsent' && !headers.get('server'))) {
      headers.set('server', serverName || 'xds-mesh');
    }
  }

  private unusable(cause: unknown): void {
    const problem = `The response cannot be passed on (${messageOf(cause)})`;
    this.fail({ status: 502, error: new XdsError('UPSTREAM_FAILED', problem, { cause }) });
  }

  private abort(reason: string): void {
    this.stopWaiting?.();
    this.over = true;
    this.flow?.abort(new Error(reason));
    this.release();
  }

  private release(): void {
    this.over = true;
    this.siblings.delete(this);
    this.timer?.cancel();
    this.body?.destroy();
  }
}
