// Makes the filters of a route, and takes a request through them. Every adapter uses this.
import { clusterLabel } from '../resources/labels';
import type { Cluster } from '../resources/model/clusters';
import type { Role } from '../resources/model/listener';
import type { FilterOverrides, HttpFilter } from '../resources/model/routes';
import { NONE } from '../resources/validation';
import { append, type EditableHeaders } from '../routing/header-edits';
import type { RoutePlan } from '../routing/route-plan';
import {
  type Body,
  filterFailure,
  fitsMetadata,
  type Outcome,
  type Overwrite,
  type Pace,
  type Refusal,
  type Stream,
  type StreamRequest,
  type StreamResponse,
} from '../routing/stream';
import { Traffic } from '../routing/traffic';
import type { Environment, RuntimeSnapshot } from '../util/environment';
import { messageOf, XdsError } from '../util/errors';
import { UNAVAILABLE } from '../util/protocol';
import { quote } from '../util/text';
import type { Filter, FilterType, Verdict } from './filter';
import { findFilter } from './index';
import { type FilterServices, servicesOf } from './services';

export interface ActiveFilter {
  readonly name: string;
  readonly filter: Filter;
  /** Whether it judges a request by who is calling. */
  readonly judgesCallers?: boolean;
  /** Its place in the chain, which is the same for every route. */
  readonly index?: number;
  readonly responseFlag?: string | undefined;
}

/**
 * The filters that have work to do under these overrides, which are listed most specific first.
 * `owner` is the resource that lists them, for errors to name.
 */
export function createFilters(
  chain: readonly HttpFilter[],
  levels: readonly FilterOverrides[],
  role: Role,
  runtime: RuntimeSnapshot | undefined,
  owner = 'the Listener',
): readonly ActiveFilter[] {
  const filters = chain.flatMap((listed, index) => {
    const { name } = listed;
    const latest = listed.latest?.().get(name);
    const config = latest ? { ...latest, disabled: listed.disabled } : listed;
    const type = (config.definition?.() as FilterType | undefined) ?? findFilter(config.type);
    const filter = createFilter(config, type, levels, role, runtime, owner);
    const isServed = role !== 'channel' && role !== 'dispatcher';
    const remnant = !filter && isServed && config.config && type?.whenDisabled?.(config.config);
    // With a place of its own, the filter itself can still run if the request is matched again.
    if (remnant) return { name, filter: remnant, index: index + 0.5 };
    const judgesCallers = type?.enforcesSecurity ?? type?.mayAuthorize ?? false;
    return filter ? { name, filter, judgesCallers, index, responseFlag: type?.responseFlag } : [];
  });
  return filters.length > 0 ? filters : NONE;
}

function createFilter(
  listed: HttpFilter,
  type: FilterType | undefined,
  levels: readonly FilterOverrides[],
  role: Role,
  runtime: RuntimeSnapshot | undefined,
  owner: string,
): Filter | undefined {
  const { name, problem, config: inChain } = listed;
  const isInbound = role !== 'channel' && role !== 'dispatcher';
  if (listed.waived && !isInbound) return undefined;
  // An optional filter is skipped if ECDS has given it a type that we lack.
  if (listed.discovery?.optional && listed.unsupported && !type) return undefined;
  if (type?.httpOnly && (role === 'channel' || role === 'server') && !listed.unsupported) {
    return undefined;
  }
  // Routes are validated apart from the chain, so an override may be for another type of filter.
  const found = levels
    .flatMap(level => level[name] ?? [])
    .filter(each => !type || each.type === listed.type || each.type === '');
  if ((found[0] ?? listed).disabled && !found[0]?.unsupported) return undefined;
  // As in Envoy, a filter whose configuration has not come answers for itself.
  if (problem)
    return refusing(() => ({ httpStatus: 500, grpcStatus: UNAVAILABLE, message: problem }));
  const unsupported = [listed, ...found].find(each => each.unsupported)?.unsupported;
  if (unsupported) {
    return refusing(() =>
      filterFailure(`Filter ${quote(name)} of ${owner} cannot run: ${unsupported}`),
    );
  }
  const overrides = found.flatMap(each => (each.type ? [each.config] : []));
  const config = overrides.length > 0 ? overrides[0] : inChain;
  const filter = type?.create(config, { name, inChain, overrides, runtime, role, isInbound });
  if (!filter || isInbound || type?.sides.includes('outbound')) return filter;
  const advice = 'only a server or a gateway runs; list it in `skipFilters` to go without it';
  return refusing(() =>
    filterFailure(`The Listener has the filter ${quote(name)}, which ${advice}`),
  );
}

/** Lets the filters of a Listener that has just reached a served port begin their work. */
export function prepareFilters(chain: readonly HttpFilter[], env: Environment): void {
  for (const { type, config } of chain) if (config) findFilter(type)?.prepare?.(config, env);
}

export function refusing(refuse: () => Refusal): Filter {
  return { onRequest: refuse, onReroute: refuse, guardsRoute: true };
}

export function measures({ filter }: ActiveFilter): boolean {
  return filter.measures === true;
}

function guardsRoute({ judgesCallers, filter }: ActiveFilter): boolean {
  return judgesCallers === true || filter.guardsRoute === true;
}

/** It waits its turn among the new route's filters, since it may read what those ahead of it leave. */
function judgingAgain(filter: Filter): Filter {
  return {
    onRequest(stream) {
      const refusal = filter.onReroute?.(stream);
      return refusal?.canJudgeAgain ? filter.onRequest?.(stream) : refusal;
    },
  };
}

function undoAll(undos: (() => void)[] | undefined): void {
  for (const undo of undos?.splice(0).reverse() ?? NONE) undo();
}

/** Adds a header as `overwrite` says to. */
export function addHeader(
  headers: EditableHeaders,
  name: string,
  value: string,
  overwrite: Overwrite,
): void {
  if (!overwrite) return append(headers, name, value);
  if (overwrite === true || (headers.get(name) === undefined) === (overwrite === 'add_if_absent')) {
    headers.set(name, value);
  }
}

/** One request on its way through its filters. A request that has none needs no runner. */
export class FilterRunner implements Stream {
  response: StreamResponse | undefined = undefined;
  outcome: Outcome | undefined = undefined;
  readonly timings: Stream['timings'];
  traffic: Traffic | undefined;
  pace: Pace | undefined = undefined;
  affinity: readonly string[] | undefined = undefined;
  private shared: Map<string, unknown> | undefined = undefined;
  /** The index of the filter that is running. */
  private position = 0;
  private added:
    [position: number, name: string, value: string, overwrite: Overwrite][] | undefined;
  private endListeners: (() => void)[] | undefined = undefined;
  /** What puts back the request's headers, in the order of the edits. */
  private undos: (() => void)[] | undefined = undefined;
  /** One filter of each name, from all the routes that the request has had. */
  private met: readonly ActiveFilter[];
  /** What takes back the metadata that was meant for its route, in the order of the writes. */
  private metadataUndos: (() => void)[] | undefined = undefined;
  private isRouteStale = false;

  constructor(
    readonly request: StreamRequest,
    public route: RoutePlan | undefined,
    private filters: readonly ActiveFilter[],
    readonly env: Environment,
  ) {
    this.timings = { startedAt: env.clock.now() };
    this.met = filters;
    this.traffic = filters.some(measures) ? new Traffic(request.isGrpc) : undefined;
  }

  get metadata(): Map<string, unknown> {
    return (this.shared ??= new Map<string, unknown>());
  }

  get services(): FilterServices {
    return servicesOf(this.env);
  }

  body(limit: number): Promise<Body> {
    return new Promise((resolve, reject) => {
      this.onEnd(() => reject(new Error('the request ended before its body had come')));
      if (!this.request.readBody) throw new Error('a gRPC channel cannot read a request first');
      this.request.readBody(limit).then(resolve, reject);
    });
  }

  keepForReroute(isEdited: (name: string) => boolean): void {
    const { headers } = this.request;
    const before = headers.pairs();
    (this.undos ??= []).push(() => {
      headers.removeWhere(isEdited);
      for (const [name, value] of before) if (isEdited(name)) headers.add(name, value);
    });
  }

  setRouteMetadata(namespace: string, value: unknown): void {
    const { metadata } = this;
    const before = metadata.get(namespace);
    metadata.set(namespace, value);
    (this.metadataUndos ??= []).push(() => {
      if (metadata.get(namespace) === value) metadata.set(namespace, before);
    });
  }

  clearRouteCache(): void {
    this.isRouteStale = true;
  }

  addResponseHeader(name: string, value: string, overwrite: Overwrite = false): void {
    if (this.request.isCall && !fitsMetadata(name, value)) return;
    (this.added ??= []).push([this.position, name, value, overwrite]);
  }

  paceResponse(pace: Pace): void {
    this.pace = pace;
  }

  preferEndpoint(addresses: readonly string[]): void {
    this.affinity = addresses;
  }

  onEnd(listener: () => void): void {
    if (this.outcome) listener();
    else (this.endListeners ??= []).push(listener);
  }

  /** Gives a promise only if a filter holds the request back. It neither throws nor rejects. */
  start(from = 0): Verdict {
    for (let i = from; !this.outcome; i++) {
      try {
        if (this.isRouteStale) this.followRematch(i);
        if (i >= this.filters.length) return undefined;
        this.position = i;
        const verdict = this.filters[i]?.filter.onRequest?.(this);
        if (!verdict) continue;
        if (!(verdict instanceof Promise)) return this.flagged(verdict);
        return verdict.then(
          refusal => (refusal ? this.flagged(refusal) : this.start(i + 1)),
          (error: unknown) => this.failure(error),
        );
      } catch (error) {
        return this.failure(error);
      }
    }
    return undefined;
  }

  /** Undoes the edits that were meant for its route, which must not choose or reach the next. */
  leaveRoute(): void {
    undoAll(this.undos);
  }

  /** Moves the request to another route, whose filters then judge it and see its response. */
  reroute(route: RoutePlan): Refusal | undefined {
    this.route = route;
    undoAll(this.metadataUndos);
    this.setFilters(route.filters);
    try {
      for (const [position, { filter }] of this.filters.entries()) {
        this.position = position;
        const refusal = filter.onReroute?.(this);
        if (refusal) return refusal;
      }
      return undefined;
    } catch (error) {
      return this.failure(error);
    }
  }

  /** Gives a refusal if a filter has thrown, and the response must not reach the caller. */
  respond(response: StreamResponse): Refusal | undefined {
    const { filters, added = [] } = this;
    this.response = response;
    this.timings.respondedAt = this.env.clock.now();
    try {
      // A header that a filter has added is seen by the filters ahead of it, as in Envoy.
      for (let i = Math.max(filters.length - 1, added.at(-1)?.[0] ?? 0); i >= 0; i--) {
        this.position = i;
        for (const [position, name, value, overwrite] of added) {
          if (position === i) addHeader(response.headers, name, value, overwrite);
        }
        filters[i]?.filter.onResponse?.(this, response);
      }
      return undefined;
    } catch (error) {
      return this.failure(error);
    }
  }

  /** Only the first call counts. */
  end(outcome: Outcome): void {
    if (this.outcome) return;
    this.outcome = outcome;
    this.timings.endedAt = this.env.clock.now();
    if (this.endListeners) for (const listener of this.endListeners) this.safely(listener);
    for (const { filter } of this.met) if (filter.onEnd) this.safely(() => filter.onEnd?.(this));
  }

  /**
   * Matches the request as it now is within its virtual host, after a filter has cleared the route
   * cache, and gives undefined if no route matches. An adapter that overrides this must read `route`
   * again once the filters have passed, and act on that: its edits, its action, or its absence.
   */
  protected rematch(): RoutePlan | undefined {
    return this.route;
  }

  /** `passed` filters have let the request through. They stay, to see its response. */
  private followRematch(passed: number): void {
    this.isRouteStale = false;
    const before = this.route?.filters;
    this.request.dynamicMetadata = this.shared;
    this.route = this.rematch();
    // With no route the old filters carry on, so that a caller whom they deny learns nothing.
    if (!this.route || this.route.filters === before) return;
    undoAll(this.metadataUndos);
    const ran = this.filters.slice(0, passed);
    const reached = Math.max(...ran.map(({ index = 0 }) => index));
    const pending: ActiveFilter[] = [];
    // Envoy never goes back, which lets a request skip the authorization of the route it ends on.
    for (const next of this.route.filters) {
      const place = ran.findIndex(({ index }) => index === next.index);
      if (place < 0) {
        if ((next.index ?? 0) > reached || guardsRoute(next)) pending.push(next);
      } else if (guardsRoute(next)) {
        // It sees the response once, with the new route's settings.
        ran[place] = next;
        pending.push({ ...next, filter: judgingAgain(next.filter) });
      }
    }
    this.setFilters([...ran, ...pending]);
  }

  private setFilters(filters: readonly ActiveFilter[]): void {
    const { met } = this;
    this.met = [...met, ...filters.filter(({ name }) => met.every(old => old.name !== name))];
    this.filters = filters;
  }

  private flagged(refusal: Refusal): Refusal {
    if (!this.outcome) this.traffic?.flag(this.filters[this.position]?.responseFlag);
    return refusal;
  }

  private safely(run: () => void): void {
    try {
      run();
    } catch (error) {
      this.env.log.warn(`A filter threw as its request ended: ${messageOf(error)}`);
    }
  }

  private failure(error: unknown): Refusal {
    const name = this.filters[this.position]?.name ?? '';
    return filterFailure(`Filter ${quote(name)} failed: ${messageOf(error)}`, error);
  }
}

/** A cluster's own filters, on one attempt. Each method throws an XdsError if the attempt must fail. */
export class AttemptFilters {
  private runner: FilterRunner | undefined;

  constructor(
    private readonly cluster: Pick<Cluster, 'name' | 'filters'>,
    /** A filter's call to its service has no route. */
    private readonly plan: RoutePlan | undefined,
    private readonly env: Environment,
  ) {}

  onRequest(request: StreamRequest): void {
    const { cluster, plan, env } = this;
    const { name, filters: chain = NONE } = cluster;
    const filters =
      plan?.clusterFilters(cluster, env) ??
      createFilters(chain, NONE, 'dispatcher', env.runtime?.snapshot, clusterLabel(cluster));
    // A mirror's cluster is not its route's.
    const route = plan?.cluster === name ? plan : plan?.withCluster(name);
    this.runner = new FilterRunner(request, route, filters, env);
    const verdict = this.runner.start();
    this.check(
      verdict instanceof Promise ? filterFailure("A cluster's filter must not wait") : verdict,
    );
  }

  /** The filters see nothing after the response's headers, so they end here. */
  onResponse(status: number, headers: EditableHeaders): void {
    this.check(this.runner?.respond({ status, headers }));
    this.runner?.end({ httpStatus: status });
  }

  private check(refusal: Refusal | undefined): void {
    if (!refusal) return;
    const error = refusal.error ?? new XdsError('FILTER_FAILED', refusal.message);
    this.runner?.end({ error });
    throw error;
  }
}
