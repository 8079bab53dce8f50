import { LRUCache } from 'lru-cache';
import { parseTargetName, type TargetName } from '../client/target-name';
import type { ConnectionManager } from '../resources/model/routes';
import type { HttpRequest } from '../routing/http-request';
import type { ClusterRef } from '../upstream/http';
import type { Clock } from '../util/clock';
import { XdsError } from '../util/errors';
import { RouteGraph } from '../watchers/graph/route-graph';
import { type Found, HostRoutes } from './targets/host-routes';
import { ListenerRoutes, type TargetSource } from './targets/listener-routes';
import { NamedClusters } from './targets/named-clusters';
import { Pending, wait } from './targets/waiting';

export type { Found };

const MAX_HOSTS = 10_000;
/** The longest DNS name, and a port. */
const MAX_HOST_LENGTH = 261;

/** `dialled` names the Listener, if the request's `host` header does not. */
type Request = HttpRequest & { readonly dialled?: string | undefined };

/** Throws unless the options make sense. */
export function checkTargetOptions(options: {
  listener?: unknown;
  maxHosts?: number | undefined;
}): void {
  const { listener, maxHosts = MAX_HOSTS } = options;
  if (listener !== undefined && (typeof listener !== 'string' || !listener)) {
    throw new TypeError('`listener` must be a non-empty string');
  }
  if (!Number.isSafeInteger(maxHosts) || maxHosts < 1) {
    throw new TypeError('`maxHosts` must be a positive integer');
  }
}

/** Leads from a request's host to its route table, and remembers a bounded number of hosts. */
export class HttpTargets {
  private readonly only: string | undefined;
  private readonly listeners = new Map<string, ListenerRoutes>();
  private readonly hosts: LRUCache<string, HostRoutes>;
  /** Hosts that have lost their place in `hosts`, and stay until their requests end. */
  private readonly busy = new Map<string, HostRoutes>();
  private readonly named: NamedClusters;
  /** The newest of `hosts`, which the next request most likely wants too. */
  private last: { readonly authority: string; readonly host: HostRoutes } | undefined;
  private closed: XdsError | undefined;

  constructor(
    private readonly source: TargetSource,
    options: { listener?: string | undefined; maxHosts?: number | undefined },
  ) {
    checkTargetOptions(options);
    this.only = options.listener;
    this.named = new NamedClusters(source);
    // `max` would set aside room for all of them at once.
    this.hosts = new LRUCache({
      maxSize: options.maxHosts ?? MAX_HOSTS,
      sizeCalculation: () => 1,
      dispose: (host, key) => this.evict(host, key),
    });
  }

  get clock(): Clock {
    return this.source.env.clock;
  }

  /**
   * Calls back once, at once when it can, when the request has a table or an error. Returns a
   * cancel function if it is waiting.
   */
  find(request: Request, done: (found: Found | XdsError) => void): (() => void) | undefined {
    const found = this.look(request);
    if (!(found instanceof Pending)) return void done(found);
    return wait(this.clock, found, () => this.look(request), done);
  }

  /** The settings of the one Listener, which a gateway needs before it knows the host. */
  manager(done: (http: ConnectionManager | XdsError) => void): (() => void) | undefined {
    const http = this.lookForManager();
    if (!(http instanceof Pending)) return void done(http);
    return wait(this.clock, http, () => this.lookForManager(), done);
  }

  /** Holds a cluster that a request names. */
  cluster(name: string): ClusterRef {
    return this.named.get(name);
  }

  /** Fails the requests that are waiting, and lets go of every subscription. */
  close(): void {
    this.closed ??= new XdsError('CLIENT_CLOSED', 'The dispatcher or gateway is closed');
    this.last = undefined;
    for (const listener of [...this.listeners.values()]) listener.close();
    this.listeners.clear();
    this.hosts.clear();
    this.busy.clear();
    this.named.close();
  }

  private look(request: Request): Found | XdsError | Pending {
    const { last } = this;
    const isSame = last?.authority === request.authority && request.dialled === undefined;
    if (isSame && !last.host.listener.target.scopes) return last.host.current();
    const name = request.authority.toLowerCase();
    if (name.length > MAX_HOST_LENGTH) {
      const problem = `The request's host is longer than ${MAX_HOST_LENGTH} characters`;
      return new XdsError('REQUEST_INVALID', problem);
    }
    const listener = this.listener(this.only ?? request.dialled ?? name);
    if (listener instanceof XdsError) return listener;
    const routing = listener.target.routingFor(request);
    // A request that no scope matches still keeps its Listener subscribed.
    const graph = routing instanceof RouteGraph ? routing : listener.target;
    const isPlain = graph === listener.target && request.dialled === undefined;
    const key = isPlain ? name : `${name}\n${listener.name}\n${listener.idOf(graph)}`;
    const host = this.hosts.get(key) ?? this.admit(key, name, listener, graph);
    this.last = isPlain ? { authority: request.authority, host } : undefined;
    if (graph !== routing && routing.error) return listener.explain(routing.error);
    return host.current();
  }

  private lookForManager(): ConnectionManager | XdsError | Pending {
    if (this.only === undefined) throw new TypeError('There is no `listener` option');
    const listener = this.listener(this.only);
    if (listener instanceof XdsError) return listener;
    const { table, scopes, error } = listener.target;
    return (table ?? scopes)?.http ?? (error ? listener.explain(error) : listener);
  }

  private listener(name: string): ListenerRoutes | XdsError {
    const known = this.closed ?? this.listeners.get(name);
    if (known) return known;
    try {
      const target = this.only === undefined ? this.targetOf(name) : parseTargetName(name);
      const listener = new ListenerRoutes(name, target, this.source);
      this.listeners.set(name, listener);
      return listener;
    } catch (error) {
      if (error instanceof XdsError) return error;
      throw error;
    }
  }

  /** A URL drops port 80, but Istio names every Listener `host:port`. */
  private targetOf(host: string): TargetName {
    const needsPort = this.source.bootstrap.node.metadata?.GENERATOR && !/:\d+$/.test(host);
    return { authority: '', name: needsPort ? `${host}:80` : host };
  }

  private admit(
    key: string,
    name: string,
    listener: ListenerRoutes,
    graph: RouteGraph,
  ): HostRoutes {
    const host = this.busy.get(key) ?? new HostRoutes(name, listener, graph, this.named);
    this.busy.delete(key);
    host.onIdle = undefined;
    this.hosts.set(key, host);
    return host;
  }

  private evict(host: HostRoutes, key: string): void {
    if (this.last?.host === host) this.last = undefined;
    if (host.requests > 0) {
      this.busy.set(key, host);
      host.onIdle = () => this.evict(host, key);
      return;
    }
    this.busy.delete(key);
    host.close();
    const { listener } = host;
    if (this.only !== undefined || listener.hosts.size > 0) return;
    if (this.listeners.delete(listener.name)) listener.close();
  }
}
