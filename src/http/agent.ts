import http, { Agent, type AgentOptions, ClientRequest, type ClientRequestArgs } from 'node:http';
import { isIP } from 'node:net';
import type { Duplex } from 'node:stream';
import { meshOrDefault } from '../client/default-client';
import type * as sockets from '../upstream/mesh-socket';
import { messageOf, XdsError } from '../util/errors';
import { quote } from '../util/text';
import type * as http1 from './callers/http1';
import { checkOptions, hostIn, MeshHosts, type MeshHttpOptions, requireNode } from './options';
import { HttpRouter } from './router';

/** The rest of an `http.Agent`'s options say how to dial, which is for a cluster to say. */
const POOL_OPTIONS = [
  'keepAlive',
  'maxSockets',
  'maxTotalSockets',
  'maxFreeSockets',
  'scheduling',
  'timeout',
] as const;
/** A URL would take these for the end of its host. */
const NOT_IN_HOST = /[\s/\\?#@]/;

export interface MeshAgentOptions
  extends MeshHttpOptions, Pick<AgentOptions, (typeof POOL_OPTIONS)[number]> {
  /**
   * Takes all other requests, and is not destroyed with this one. By default, `http.globalAgent`, or
   * the agent that was global before this one.
   */
  readonly fallback?: Agent;
}

/** What `ClientRequest` asks of any agent, though Node's types leave it out. */
interface AgentLike {
  addRequest(request: ClientRequest, options: ClientRequestArgs): void;
  readonly options?: { readonly proxyEnv?: unknown };
}

const base = Agent.prototype as unknown as AgentLike;

/** An `http.Agent` that routes each request by xDS: `http.get('http://orders/', { agent })`. */
export class MeshAgent extends Agent {
  private readonly settings: MeshAgentOptions;
  private readonly hosts: MeshHosts;
  private readonly replaced = http.globalAgent;
  /** A request that comes a second time has been handed back by the global agent. */
  private readonly passedOn = new WeakSet<ClientRequest>();
  /** The longest idle comes first. Node bounds them for each host, which a scan of hosts would defeat. */
  private readonly idle = new Set<Duplex>();
  private router: HttpRouter | undefined;

  /** Connects to nothing until the first request. */
  constructor(options: MeshAgentOptions = {}) {
    const given = POOL_OPTIONS.filter(name => options[name] !== undefined);
    super({ keepAlive: true, ...Object.fromEntries(given.map(name => [name, options[name]])) });
    requireNode('MeshAgent', "`http` may ignore an agent's sockets");
    checkOptions(options);
    const fallback = options.fallback as Partial<AgentLike> | undefined;
    if (fallback !== undefined && typeof fallback?.addRequest !== 'function') {
      throw new TypeError('`fallback` must be an http.Agent');
    }
    if ('proxyEnv' in options) throw new TypeError('`proxyEnv` belongs on the `fallback` agent');
    this.settings = { ...options };
    this.hosts = new MeshHosts(options.hosts);
    // For `agent: false`, Node calls the global agent's constructor, which would lose these options.
    Object.defineProperty(this, 'constructor', {
      value: new Proxy(new.target, {
        construct: (target, given) =>
          given.length > 0 ? (Reflect.construct(target, given) as Agent) : this.singleUse(),
      }),
    });
  }

  /** @internal Throws, as `http.request` then does, if the request can go nowhere. */
  addRequest(request: ClientRequest, options: ClientRequestArgs): void {
    this.route(request, options, this.settings.fallback);
  }

  /** @internal */
  override createConnection(options: ClientRequestArgs): Duplex {
    // This and the HTTP/1 server load here, since those who only use `fetch` need neither.
    const { MeshSocket } = require('../upstream/mesh-socket') as typeof sockets;
    const { host, port, timeout } = options;
    const remoteAddress = host && isIP(host) ? host : '0.0.0.0';
    const socket = new MeshSocket().open({ remoteAddress, remotePort: Number(port ?? 80) });
    if (timeout) socket.setTimeout(timeout);
    socket.once('close', () => this.idle.delete(socket));
    // Libraries wait for `connect` once they are given the socket, which is in the next tick.
    setImmediate(() => this.connect(socket, options));
    return socket;
  }

  /** @internal */
  override keepSocketAlive(socket: Duplex): boolean {
    super.keepSocketAlive(socket);
    if (this.idle.add(socket).size > this.maxFreeSockets) {
      const [oldest = socket] = this.idle;
      this.idle.delete(oldest);
      oldest.destroy();
    }
    return true;
  }

  /** @internal */
  override reuseSocket(socket: Duplex, request: ClientRequest): void {
    this.idle.delete(socket);
    super.reuseSocket(socket, request);
  }

  /**
   * Fails its requests, and frees its connections and subscriptions. Like any agent, it starts
   * afresh if it is used again.
   */
  override destroy(): void {
    const { router } = this;
    this.router = undefined;
    // Node would give those that wait for a socket new ones, and they would subscribe again.
    for (const request of Object.values(this.requests).flat()) request?.destroy();
    super.destroy();
    void router?.destroy(new XdsError('CLIENT_CLOSED', 'The agent is destroyed'));
  }

  private route(request: ClientRequest, options: ClientRequestArgs, fallback?: Agent): void {
    // Node checks this too, but not when another agent passes a request on.
    if (request.protocol !== 'http:') {
      const problem = `A MeshAgent takes only http: URLs, since it might send ${request.protocol} unencrypted`;
      throw Object.assign(new TypeError(problem), { code: 'ERR_INVALID_PROTOCOL' });
    }
    const isInMesh = !options.socketPath && this.hosts.hostOf(originOf(options)) !== undefined;
    if (isInMesh) base.addRequest.call(this, request, options);
    else this.passOn(request, options, fallback);
  }

  private connect(socket: sockets.MeshSocket, options: ClientRequestArgs): void {
    if (socket.destroyed) return;
    let receiver;
    try {
      const { receiveHttp1 } = require('./callers/http1') as typeof http1;
      const dialled = hostIn(new URL(originOf(options)));
      this.router ??= new HttpRouter(meshOrDefault(this.settings.client), this.settings);
      receiver = receiveHttp1(socket, this.router, dialled);
    } catch (cause) {
      const isOurs = cause instanceof XdsError;
      return socket.fail(
        isOurs ? cause : new XdsError('TARGET_INVALID', messageOf(cause), { cause }),
      );
    }
    socket.connected();
    socket.attach(receiver);
  }

  /** Its request goes where this agent's would, and asks for its connection to be closed afterwards. */
  private singleUse(): Agent {
    const fallback = this.settings.fallback ?? new (this.replaced.constructor as typeof Agent)();
    const addRequest: AgentLike['addRequest'] = (request, options) =>
      this.route(request, options, fallback);
    return Object.assign(new Agent(), { addRequest });
  }

  private passOn(request: ClientRequest, options: ClientRequestArgs, fallback?: Agent): void {
    const usual = this.passedOn.has(request) ? this.replaced : http.globalAgent;
    const agent = (fallback ?? usual) as unknown as AgentLike;
    this.passedOn.add(request);
    if (agent.options?.proxyEnv) addressToProxy(request, options, agent);
    // Node reads the socket's timeout from here.
    Reflect.set(request, 'agent', agent);
    agent.addRequest(request, options);
  }
}

function originOf({ host, port }: ClientRequestArgs): string {
  const name = host ?? 'localhost';
  if (NOT_IN_HOST.test(name)) {
    throw Object.assign(new TypeError(`${quote(name)} is not a host`), { code: 'ERR_INVALID_URL' });
  }
  // A URL has no place for the zone of an IPv6 address.
  const written = name.includes(':') && isIP(name) ? `[${name.replace(/%.*/, '')}]` : name;
  return `http://${written}:${port ?? 80}`;
}

/**
 * Node rewrites a request for its agent's `proxyEnv` only while it makes that request. So a twin is made
 * with that agent, and never sent, to learn whether the proxy applies and what it needs.
 */
function addressToProxy(
  request: ClientRequest,
  options: ClientRequestArgs,
  agent: AgentLike,
): void {
  if (request.headersSent) return;
  const idle = Object.assign(Object.create(agent) as Agent, { addRequest: () => undefined });
  const twin = new ClientRequest({ ...options, agent: idle });
  request.path = twin.path;
  for (const name of ['proxy-authorization', 'proxy-connection']) {
    const value = twin.getHeader(name);
    if (value !== undefined) request.setHeader(name, value);
  }
}
