// A bounded cache from a request's host to its place in the warming graph.
import { LRUCache } from 'lru-cache';
import type { ConnectionManager } from '../resources/model/routes';
import { parseTargetName, type TargetName } from '../resources/target-name';
import type { HttpRequest } from '../routing/http-request';
import type { Clock } from '../util/clock';
import type { Environment } from '../util/environment';
import { XdsError } from '../util/errors';
import type { HostObserver, HostRoutes, RouteSource } from '../watchers/graph/host-routes';
import { type NamedCluster, NamedClusters } from '../watchers/graph/named-clusters';
import type { RouteTable } from '../watchers/graph/route-table';
import type { TargetHandle, TargetObserver } from '../watchers/graph/target';
import type { Resources } from '../watchers/store/store';

const MAX_HOSTS = 10_000;
/** The longest DNS name, and a port. */
const MAX_HOST_LENGTH = 261;
/** Each resource has a shorter limit of its own, unless the bootstrap or the server removes it. */
const TIMEOUT_MS = 60_000;

/** All that finding routes needs of a client. */
interface TargetSource {
  readonly env: Environment;
  readonly provider: { targetOfHost(host: string): TargetName };
  /** Where the clusters that requests name come from. Reading it may throw an XdsError. */
  readonly resources: Resources;
  openTarget(name: TargetName, host: undefined, observer: TargetObserver): TargetHandle;
}

/** The routes of one host at one moment. */
export interface Found {
  readonly table: RouteTable;
  /** One of the table's clusters, or else any other by name. */
  cluster(name: string): NamedCluster;
  /** Adds the target and the node to an error's message. */
  explain(error: XdsError): XdsError;
  /** Keeps the host from being forgotten while a request is in flight, until one `release`. */
  hold(): void;
  release(): void;
  /** Calls `listener` when the host's routes may have changed, until the returned function is called. */
  subscribe(listener: () => void): () => void;
}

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
  private readonly listeners = new Map<string, CachedListener>();
  private readonly hosts: LRUCache<string, CachedHost>;
  /** Hosts that have lost their place in `hosts`, and stay until their requests end. */
  private readonly busy = new Map<string, CachedHost>();
  private readonly named: NamedClusters;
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
  find(request: HttpRequest, done: (found: Found | XdsError) => void): (() => void) | undefined {
    const found = this.look(request);
    if (!(found instanceof Pending)) return void done(found);
    return wait(this.clock, found, () => this.look(request), done);
  }

  /** As `find`, for a connection, which has a target and no host. */
  findTarget(
    target: TargetName,
    done: (found: Found | XdsError) => void,
  ): (() => void) | undefined {
    const key = JSON.stringify(target);
    const look = (): Found | XdsError | Pending => {
      const listener = this.open(key, target);
      if (listener instanceof XdsError) return listener;
      const { unscoped } = listener.handle.target;
      const host =
        this.hosts.get(key) ?? this.admit(key, target.name.toLowerCase(), listener, unscoped);
      return host.current();
    };
    const found = look();
    return found instanceof Pending ? wait(this.clock, found, look, done) : void done(found);
  }

  /** As `find`, for the settings of the one Listener, which a gateway needs before it knows the host. */
  manager(
    chain: string | undefined,
    done: (http: ConnectionManager | XdsError) => void,
  ): (() => void) | undefined {
    const found = this.lookForManager(chain);
    if (!(found instanceof Pending)) return void done(found);
    return wait(this.clock, found, () => this.lookForManager(chain), done);
  }

  /** Lets go of the one Listener's other filter chains. */
  keepChains(kept: ReadonlySet<string | undefined>): void {
    for (const [name, listener] of [...this.listeners]) {
      const { chain } = listener.targetName;
      if (chain === undefined || kept.has(chain)) continue;
      for (const [key, host] of [...this.hosts.entries(), ...this.busy]) {
        if (host.listener === listener) this.hosts.delete(key);
        if (host.listener === listener) this.busy.delete(key);
      }
      this.listeners.delete(name);
      listener.close();
    }
  }

  /** Holds a cluster that a request names. */
  cluster(name: string): NamedCluster {
    return this.named.get(name);
  }

  /** Fails the requests that are waiting, and lets go of every subscription. */
  close(): void {
    this.closed ??= new XdsError('CLIENT_CLOSED', 'The dispatcher or gateway is closed');
    for (const listener of [...this.listeners.values()]) listener.close();
    this.listeners.clear();
    this.hosts.clear();
    this.busy.clear();
    this.named.close(this.closed);
  }

  private look(request: HttpRequest): Found | XdsError | Pending {
    const name = request.authority.toLowerCase();
    if (name.length > MAX_HOST_LENGTH) {
      const problem = `The request's host is longer than ${MAX_HOST_LENGTH} characters`;
      return new XdsError('REQUEST_INVALID', problem);
    }
    const { chain, dialled } = request;
    const listener = this.only === undefined ? this.open(dialled ?? name) : this.openOnly(chain);
    if (listener instanceof XdsError) return listener;
    const { target } = listener.handle;
    const found = target.sourceFor(request);
    // A request that no scope matches still keeps its Listener subscribed.
    const source = found instanceof XdsError ? target.unscoped : found;
    const isPlain = source === target.unscoped && (dialled ?? chain) === undefined;
    const key = isPlain ? name : `${name}\n${listener.name}\n${source.id}`;
    const host = this.hosts.get(key) ?? this.admit(key, name, listener, source);
    return found instanceof XdsError ? listener.explain(found) : host.current();
  }

  private openOnly(chain: string | undefined): CachedListener | XdsError {
    const { only } = this;
    if (only === undefined) throw new TypeError('There is no `listener` option');
    const key = chain === undefined ? only : `${only}\n${chain}`;
    return (
      this.closed ??
      this.listeners.get(key) ??
      this.open(key, { ...parseTargetName(only), isListener: true, chain })
    );
  }

  private lookForManager(chain: string | undefined): ConnectionManager | XdsError | Pending {
    const cached = this.openOnly(chain);
    if (cached instanceof XdsError) return cached;
    const { table, scopes, error } = cached.handle.target;
    return (table ?? scopes?.context)?.http ?? (error ? cached.explain(error) : cached);
  }

  private open(name: string, given?: TargetName): CachedListener | XdsError {
    const known = this.closed ?? this.listeners.get(name);
    if (known) return known;
    try {
      const target = given ?? this.source.provider.targetOfHost(name);
      const listener = new CachedListener(name, this.named, target, this.source);
      this.listeners.set(name, listener);
      return listener;
    } catch (error) {
      if (error instanceof XdsError) return error;
      throw error;
    }
  }

  private admit(
    key: string,
    name: string,
    listener: CachedListener,
    source: RouteSource,
  ): CachedHost {
    const host = this.busy.get(key) ?? new CachedHost(name, listener, source);
    this.busy.delete(key);
    host.onIdle = undefined;
    this.hosts.set(key, host);
    return host;
  }

  private evict(host: CachedHost, key: string): void {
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

/** Something that has no answer yet, and the requests that are waiting for it to change. */
abstract class Pending {
  /** How many requests are waiting for it or using it. */
  requests = 0;
  onIdle: (() => void) | undefined;
  waiting: Set<() => void> | undefined;

  abstract explain(error: XdsError): XdsError;

  release(): void {
    if (--this.requests === 0) this.onIdle?.();
  }

  wake(): void {
    const { waiting } = this;
    if (!waiting) return;
    for (const retry of [...waiting]) if (waiting.has(retry)) retry();
    if (waiting.size === 0) this.waiting = undefined;
  }
}

class CachedListener extends Pending implements TargetObserver {
  readonly handle: TargetHandle;
  readonly hosts = new Set<CachedHost>();

  constructor(
    readonly name: string,
    readonly namedClusters: NamedClusters,
    readonly targetName: TargetName,
    source: TargetSource,
  ) {
    super();
    this.handle = source.openTarget(targetName, undefined, this);
  }

  explain(error: XdsError): XdsError {
    return this.handle.explain(error);
  }

  /** A waiting request may belong to another scope by now. */
  targetChanged(): void {
    for (const host of [...this.hosts]) host.wake();
    this.wake();
  }

  close(): void {
    for (const host of [...this.hosts]) host.close();
    this.handle.release();
    this.wake();
  }
}

/** One host in one scope. */
class CachedHost extends Pending implements HostObserver {
  private readonly routes: HostRoutes;
  private found: Found | undefined;

  constructor(
    name: string,
    readonly listener: CachedListener,
    source: RouteSource,
  ) {
    super();
    this.routes = source.addHost(name, this);
    listener.hosts.add(this);
  }

  /** Returns itself if requests have to wait. */
  current(): Found | XdsError | this {
    const { table, error, paused } = this.routes;
    if (!table || paused) return error ? this.explain(error) : this;
    if (this.found?.table !== table) this.found = new FoundTable(table, this);
    return this.found;
  }

  explain(error: XdsError): XdsError {
    return this.listener.explain(error);
  }

  hostChanged(): void {
    this.found = undefined;
    this.wake();
  }

  close(): void {
    this.listener.hosts.delete(this);
    this.routes.close();
    this.wake();
  }
}

class FoundTable implements Found {
  constructor(
    readonly table: RouteTable,
    private readonly host: CachedHost,
  ) {}

  cluster(name: string): NamedCluster {
    return this.table.cells.get(name) ?? this.host.listener.namedClusters.get(name);
  }

  explain(error: XdsError): XdsError {
    return this.host.explain(error);
  }

  hold(): void {
    this.host.requests++;
  }

  release(): void {
    this.host.release();
  }

  subscribe(listener: () => void): () => void {
    (this.host.waiting ??= new Set()).add(listener);
    return () => this.host.waiting?.delete(listener);
  }
}

/** Calls `look` after each change until it has an answer. Returns a function that cancels. */
function wait<T>(
  clock: Clock,
  first: Pending,
  look: () => T | XdsError | Pending,
  done: (result: T | XdsError) => void,
): () => void {
  let pending: Pending | undefined;
  const moveTo = (next: Pending | undefined): void => {
    const previous = pending;
    if (next === previous) return;
    pending = next;
    if (next) {
      next.requests++;
      (next.waiting ??= new Set()).add(retry);
    } else {
      timer.cancel();
    }
    previous?.waiting?.delete(retry);
    previous?.release();
  };
  const finish = (result: T | XdsError): void => {
    moveTo(undefined);
    done(result);
  };
  const retry = (): void => {
    const result = look();
    if (result instanceof Pending) moveTo(result);
    else finish(result);
  };
  const timer = clock.after(TIMEOUT_MS, () => {
    const problem = `The routes did not arrive within ${TIMEOUT_MS / 1000} s. Check the control plane`;
    finish(first.explain(new XdsError('RESOURCE_TIMEOUT', problem)));
  });
  moveTo(first);
  return () => moveTo(undefined);
}
