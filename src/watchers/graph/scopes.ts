// Scoped routes: a request's headers make a key, and the scope with that key gives its routes.
import { WILDCARD } from '../../resources/delivery';
import type { ConfigSource } from '../../resources/model/config-source';
import type {
  ConnectionManager,
  KeyFragment,
  Listener,
  ScopedRouteConfiguration as Scope,
  ScopedRoutes,
} from '../../resources/model/routes';
import { ScopedRouteConfigurationType } from '../../resources/types';
import type { Timer } from '../../util/clock';
import { XdsError } from '../../util/errors';
import { listSome, quote } from '../../util/text';
import type { Change, ResourceState, Subscriber, Subscription } from '../store/entry';
import type { ClusterCell } from './cluster-cell';
import { type HostObserver, type HostRoutes, RouteSource } from './host-routes';
import type { RouteTable } from './route-table';
import type { ListenerGraph } from './targets';

/** As long as a named resource is waited for. A Delta server with no scopes may never answer. */
const SILENCE_MS = 15_000;
/** A response with no resources wakes no subscriber, so we look for one this often. */
const POLL_MS = 100;

/** What a scope is chosen by. */
export interface KeyedRequest {
  readonly path: string;
  /** Only a repeated header's first value goes into a key. `name` is in lower case. */
  firstHeader(name: string): string | undefined;
}

/** The routes of one key. They outlive the scopes that have the key, so a change of scope is warmed. */
export class ScopeRoutes extends RouteSource {
  /** False until an on-demand scope is first used. */
  active = false;

  constructor(
    public scope: Scope,
    ...source: ConstructorParameters<typeof RouteSource>
  ) {
    super(...source);
  }
}

/** One target's scopes. Each warms by itself, so that no scope waits for another. */
export class Scopes implements HostObserver {
  /** Every cell that a serving table points at. */
  readonly cells = new Map<string, ClusterCell>();
  /** What the scopes serve under. It is unset until they are first known. */
  context: { listener: Listener; http: ConnectionManager; config: ScopedRoutes } | undefined;
  private list: ScopeList | undefined;
  /** Whether `byKey` was made from `list`, rather than from what that is to replace. */
  private listIsApplied = false;
  private superseded = false;
  private readonly byKey = new Map<string, ScopeRoutes>();
  private readonly keysByName = new Map<string, string>();
  /** The table that `cells` counts for each host, and how many of those tables have each cell. */
  private readonly counted = new Map<HostRoutes, RouteTable>();
  private readonly counts = new Map<ClusterCell, number>();
  /** Those that are not on demand, and have yet to settle for the first time. */
  private readonly unsettled = new Set<HostRoutes>();
  /** The cells that have left. It is set if anything has changed since the target last asked. */
  private changes: ClusterCell[] | undefined;

  constructor(
    private readonly graph: ListenerGraph,
    private readonly authority: string | undefined,
  ) {}

  /** Whether it is known what scopes there are. */
  get listed(): boolean {
    return this.context !== undefined;
  }

  /** Why they are not known. */
  get error(): XdsError | undefined {
    return this.listed ? undefined : this.list?.error;
  }

  /** Whether they may take over from routes that are serving. */
  get settled(): boolean {
    return this.listed && this.unsettled.size === 0;
  }

  get all(): Iterable<ScopeRoutes> {
    return this.byKey.values();
  }

  /** Whether a request could yet start to fetch a scope's routes. */
  get hasDormant(): boolean {
    for (const routes of this.all) if (!routes.active) return true;
    return false;
  }

  /** Keys come from callers, so nothing is kept of them, and they stay out of errors. */
  find(request: KeyedRequest): ScopeRoutes | XdsError {
    const fragments = this.context?.config.fragments ?? [];
    const key: string[] = [];
    for (const fragment of fragments) {
      const part = readFragment(fragment, request, this.authority);
      if (part === undefined) {
        const header = quote(fragment.header);
        return this.noScope(`its header ${header} is missing, or lacks its part of the key`);
      }
      key.push(part);
    }
    const routes = this.byKey.get(JSON.stringify(key));
    if (routes?.active === false) this.activate(routes);
    if (routes) return routes;
    if (this.byKey.size === 0) return this.noScope('there are none');
    const headers = listSome([...new Set(fragments.map(({ header }) => header))], quote);
    return this.noScope(`none of the ${this.byKey.size} has the key that it gives in ${headers}`);
  }

  noScope(reason: string): XdsError {
    const name = quote(this.context?.config.name ?? '');
    return new XdsError(
      'NO_SCOPE',
      `No scope of the scoped routes ${name} matches the call: ${reason}`,
    );
  }

  /** Catches up with the Listener and with the source of scopes. */
  follow(listener: Listener, http: ConnectionManager, config: ScopedRoutes): void {
    const { scopes: inline, scopesSource: source } = config;
    if (inline || !this.list || this.list.source?.key !== source?.key) {
      const old = this.list;
      this.list = inline ? undefined : new ScopeList(source, this.graph);
      this.listIsApplied = false;
      old?.cancel();
    }
    const { list } = this;
    const isNew = this.context?.http !== http;
    // The old scopes serve, under the old Listener, until the new ones are known.
    this.supersede(list?.answered === false);
    if (list ? !list.answered : !isNew) return;
    if (isNew) this.context = { listener, http, config };

    const changes = new Map<string, Scope | undefined>();
    if (!this.listIsApplied)
      for (const name of this.keysByName.keys()) changes.set(name, undefined);
    for (const scope of inline ?? []) changes.set(scope.name, scope);
    for (const [name, scope] of list?.takeChanges() ?? []) changes.set(name, scope);
    this.listIsApplied = list !== undefined;
    if (!isNew && changes.size === 0) return;
    this.changes ??= [];
    this.apply(changes);
    if (isNew) for (const routes of this.all) if (routes.active) this.activate(routes);
  }

  /** Says whether the Listener has moved on, so that they serve only until what it names is warm. */
  supersede(superseded: boolean): void {
    if (superseded === this.superseded) return;
    this.superseded = superseded;
    for (const routes of this.all) {
      routes.superseded = superseded;
      routes.changed();
    }
  }

  hostChanged(host: HostRoutes): void {
    const changes = (this.changes ??= []);
    if (host.settled) this.unsettled.delete(host);
    const old = this.counted.get(host);
    if (old === host.table) return;
    if (host.table) this.counted.set(host, host.table);
    else this.counted.delete(host);
    for (const cell of host.table?.cells.values() ?? []) {
      this.counts.set(cell, (this.counts.get(cell) ?? 0) + 1);
      this.cells.set(cell.name, cell);
    }
    for (const cell of old?.cells.values() ?? []) {
      const count = (this.counts.get(cell) ?? 1) - 1;
      this.counts.set(cell, count);
      if (count > 0) continue;
      this.counts.delete(cell);
      if (this.cells.get(cell.name) === cell) this.cells.delete(cell.name);
      changes.push(cell);
    }
  }

  /** The cells that have left, or undefined if nothing at all has changed. */
  takeChanges(): ClusterCell[] | undefined {
    const { changes } = this;
    this.changes = undefined;
    return changes;
  }

  close(): void {
    this.list?.cancel();
    for (const routes of this.all) routes.close();
  }

  private apply(changes: ReadonlyMap<string, Scope | undefined>): void {
    const vacated = new Set<string>();
    for (const name of changes.keys()) {
      const key = this.keysByName.get(name);
      this.keysByName.delete(name);
      if (key !== undefined && this.byKey.get(key)?.scope.name === name) vacated.add(key);
    }
    for (const [name, scope] of changes) {
      if (!scope) continue;
      const key = JSON.stringify(scope.key);
      const routes =
        this.byKey.get(key) ?? new ScopeRoutes(scope, this.graph, this.authority, this);
      routes.scope = scope;
      if (!routes.active && !scope.onDemand) this.unsettled.add(routes.host);
      if (routes.active || !scope.onDemand) this.activate(routes);
      this.byKey.set(key, routes);
      this.keysByName.set(name, key);
      vacated.delete(key);
    }
    for (const key of vacated) {
      const routes = this.byKey.get(key);
      if (!routes) continue;
      this.byKey.delete(key);
      this.unsettled.delete(routes.host);
      routes.abandon(undefined);
    }
  }

  private activate(routes: ScopeRoutes): void {
    if (!this.context) return;
    const { listener, http, config } = this.context;
    routes.active = true;
    routes.follow({ listener, http, routes: routes.scope.routes, source: config.routesSource });
  }
}

/** The scopes that one source has. SRDS is a wildcard subscription. */
class ScopeList implements Subscriber<Scope> {
  /** Whether the source has said what it has, or has been silent for too long. */
  answered = false;
  private readonly subscription: Subscription<Scope>;
  /** By name, with undefined for a scope that has gone. */
  private changes = new Map<string, Scope | undefined>();
  private timer: Timer | undefined;

  constructor(
    readonly source: ConfigSource | undefined,
    private readonly graph: ListenerGraph,
  ) {
    const type = ScopedRouteConfigurationType;
    this.subscription = graph.resources.subscribe(type, WILDCARD, this, source);
    for (const resource of this.subscription.covered()) this.note(resource);
    if (this.subscription.answered) this.answered = true;
    if (!this.answered) this.awaitAnswer(graph.env.clock.now());
  }

  /** Why the source cannot be reached. */
  get error(): XdsError | undefined {
    return this.subscription.error;
  }

  changed(_: Change, resource: ResourceState<Scope>): void {
    this.note(resource);
    this.graph.changed();
  }

  takeChanges(): ReadonlyMap<string, Scope | undefined> {
    const { changes } = this;
    this.changes = new Map();
    return changes;
  }

  cancel(): void {
    this.timer?.cancel();
    this.subscription.cancel();
  }

  private note({ name, value }: ResourceState<Scope>): void {
    if (name === WILDCARD) return;
    this.changes.set(name, value);
    if (!value) return;
    this.answered = true;
    this.timer?.cancel();
  }

  private awaitAnswer(since: number): void {
    const { clock } = this.graph.env;
    this.timer = clock.after(POLL_MS, () => {
      // Silence means nothing while the source is unreachable.
      if (this.error) return this.awaitAnswer(clock.now());
      this.answered = this.subscription.answered === true || clock.now() - since >= SILENCE_MS;
      if (this.answered) this.graph.changed();
      else this.awaitAnswer(since);
    });
  }
}

/** One part of the request's key, or undefined if it lacks that part. */
function readFragment(
  { header, separator, element }: KeyFragment,
  request: KeyedRequest,
  authority: string | undefined,
): string | undefined {
  let value: string | undefined;
  if (header === ':authority' || header === 'host')
    value = authority ?? request.firstHeader('host');
  else value = header === ':path' ? request.path : request.firstHeader(header);
  if (value === undefined) return undefined;
  const elements = separator ? value.split(separator) : [value];
  if (typeof element === 'number') return elements[element];
  for (const text of elements) {
    const at = text.indexOf(element.separator);
    // An element with no separator is a key with an empty value.
    if (at < 0 && text === element.key) return '';
    if (at >= 0 && text.slice(0, at) === element.key) {
      return text.slice(at + element.separator.length);
    }
  }
  return undefined;
}
