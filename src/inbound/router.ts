// Takes a request that has reached a served port through its routes and filters.
import type { Verdict } from '../filters/filter';
import { type ActiveFilter, createFilters, FilterRunner, measures } from '../filters/runner';
import type { HttpForward } from '../resources/model/http';
import type { ConnectionManager, RouteConfiguration, VirtualHost } from '../resources/model/routes';
import { findVirtualHost } from '../resources/route/virtual-hosts';
import { NONE } from '../resources/validation';
import { admit } from '../routing/connection-manager';
import { type EditableHeaders, editResponse } from '../routing/header-edits';
import { actionResponse, mapLocalReply, refusalResponse } from '../routing/local-response';
import { wholeNumber } from '../routing/retry-conditions';
import { editRequest } from '../routing/rewrite';
import { type RoutePlan, Router, type Table } from '../routing/route-plan';
import type { Refusal } from '../routing/stream';
import { EXPECTED_TIMEOUT, withGrpcTimeout } from '../upstream/forward/envoy-headers';
import { ROUTE_MS, STREAM_IDLE_MS } from '../upstream/forward/timeouts';
import type { Environment, RuntimeSnapshot } from '../util/environment';
import { quote } from '../util/text';
import type { ApplicationCluster } from './application-cluster';
import { prepareCall, prepareRequest } from './connection-manager';
import { isMistakable } from './mistakable';
import { type InboundRequest, NOT_SERVED, type RequestLimits } from './request';
import { ROUTE_TIMEOUT } from './timeouts';

export type ServerRole = 'server' | 'sidecar';

const NO_ROUTE: Refusal = {
  httpStatus: 404,
  responseFlag: 'NR',
  message: 'No route matches the request',
};
const MISTAKABLE: Refusal = {
  httpStatus: 400,
  message: 'The application could take the path for that of a route with other rules',
};
const ROUTER_ORDERS = /^x-envoy-(retr(y|iable)-|max-retries$|hedge-|upstream-(rq|alt)-)/;
const NO_UPGRADE: Refusal = { httpStatus: 403, message: 'The upgrade is not enabled' };

/** One filter chain's connection manager, with one version of its routes. */
export class ChainRouter {
  private readonly routers = new Map<VirtualHost, Router<Table>>();
  /** Nearly every request has the authority of the one before. */
  private authority: string | undefined;
  private router: Router<Table> | undefined;
  private readonly limits = new WeakMap<HttpForward, RequestLimits>();
  private unrouted: { runtime?: RuntimeSnapshot; filters: readonly ActiveFilter[] } | undefined;

  /** `isGrpc` says that the Listener is gRPC's own kind, which has none of Envoy's default limits. */
  constructor(
    readonly routeConfiguration: RouteConfiguration,
    readonly http: ConnectionManager,
    readonly role: ServerRole,
    private readonly isGrpc: boolean,
    private readonly cluster: ApplicationCluster | undefined,
  ) {}

  /** Gives undefined if the request may go to the application. */
  judge(request: InboundRequest): Verdict {
    const { env } = request.connection;
    const early = this.prepare(request);
    if (early) return this.refuseEarly(request, undefined, early);
    if (this.http.settings?.localReplies) this.mapTimeouts(request);
    const router = this.routerFor(request.authority);
    const plan = router?.route(request, env);
    const refusal = this.checkRoute(request, plan);
    if (refusal) return this.refuseEarly(request, plan, refusal);
    if (plan) this.cluster?.receive(request, plan);
    const filters = this.filtersOf(plan, env);
    if (filters.length === 0 && !plan?.responseEdits.length) return this.finish(request, plan);
    if (this.role === 'sidecar') {
      // A filter may wait for a body that never comes.
      request.limits = this.limitsOf(plan?.settings ?? {}, plan?.route.action.kind === 'forward');
    }
    const runner = (request.filtered = new InboundRunner(request, router, plan, filters));
    const verdict = runner.run();
    if (!(verdict instanceof Promise)) return this.finish(request, runner.route, verdict);
    return verdict.then(refusal => this.finish(request, runner.route, refusal));
  }

  /** Does what the connection manager asks for before routing, and may refuse the request. */
  prepare(request: InboundRequest): Refusal | undefined {
    const { role, http, isGrpc } = this;
    const refusal =
      role === 'server' ? prepareCall(request, http) : prepareRequest(request, http, isGrpc);
    return refusal ?? admit(request, this, request.connection.env);
  }

  routerFor(authority: string): Router<Table> | undefined {
    if (authority === this.authority) return this.router;
    const { routeConfiguration, http, routers } = this;
    const ignoresCase = this.role === 'sidecar' || routeConfiguration.ignoreCase;
    const virtualHost = findVirtualHost(routeConfiguration, authority, ignoresCase);
    if (virtualHost && !routers.has(virtualHost)) {
      routers.set(virtualHost, new Router({ http, routeConfiguration, virtualHost }, this.role));
    }
    this.authority = authority;
    return (this.router = virtualHost && routers.get(virtualHost));
  }

  /** Gives a refusal for a request that its route, or the lack of one, keeps from every filter. */
  checkRoute(request: InboundRequest, plan: RoutePlan | undefined): Refusal | undefined {
    if (!plan && this.role === 'server') return this.withoutRoute(request);
    if (plan && isMistakable(request, plan, request.connection.env)) return MISTAKABLE;
    const name = request.upgrade?.toLowerCase();
    if (name === undefined) return undefined;
    const listed = plan?.settings.upgrades?.get(name) ?? this.http.settings?.upgrades?.get(name);
    // gRPC's own Listeners have no reason to list any.
    if (listed ?? this.isGrpc) return undefined;
    const problem = "is not enabled in the Listener's `upgrade_configs`";
    request.connection.env.log.warn(`An upgrade to ${quote(name)} ${problem}`, problem);
    return NO_UPGRADE;
  }

  /** As in Envoy, filters run even with no route, so a caller that they deny learns nothing. */
  filtersOf(plan: RoutePlan | undefined, env: Environment): readonly ActiveFilter[] {
    if (plan) return plan.filters;
    const runtime = env.runtime?.snapshot;
    if (!this.unrouted || this.unrouted.runtime !== runtime) {
      const filters = createFilters(this.http.filters, NONE, this.role, runtime);
      this.unrouted = { runtime, filters };
    }
    return this.unrouted.filters;
  }

  /** Acts on the route of a request, unless its filters have given `refusal`. */
  conclude(
    request: InboundRequest,
    plan: RoutePlan | undefined,
    refusal?: Refusal,
  ): Refusal | undefined {
    const { log } = request.connection.env;
    // A wrong action fails only a request that has got through the filters.
    const fault = refusal ? refusal.error?.message : plan?.problem && `its route ${plan.problem}`;
    if (fault) {
      log.warn(`A call was refused: ${fault}`);
      return this.answer(request, { ...NOT_SERVED, httpStatus: refusal?.httpStatus ?? 500 });
    }
    if (refusal) return this.answer(request, refusal);
    if (!plan) return this.answer(request, this.withoutRoute(request));
    const last = this.checkRoute(request, plan) ?? this.act(request, plan);
    return last && this.mapReply(request, last);
  }

  /** As in Envoy, a request that is refused ahead of every filter is still reported. */
  private refuseEarly(
    request: InboundRequest,
    plan: RoutePlan | undefined,
    refusal: Refusal,
  ): Refusal {
    const filters = this.filtersOf(plan, request.connection.env).filter(measures);
    if (filters.length > 0) {
      const runner = (request.filtered = new InboundRunner(request, undefined, plan, filters));
      void runner.run();
    }
    return this.answer(request, refusal);
  }

  private finish(request: InboundRequest, plan: RoutePlan | undefined, refusal?: Refusal): Verdict {
    return this.conclude(request, plan, refusal) ?? this.cluster?.forward(request);
  }

  private act(request: InboundRequest, plan: RoutePlan): Refusal | undefined {
    const { action, match } = plan.route;
    if (action.kind === 'redirect' || action.kind === 'directResponse') {
      const { status: httpStatus, headers, body } = actionResponse(action, request, match.path);
      return { httpStatus, headers: headers.pairs(), body, message: body.toString() };
    }
    if (plan.changesRequest) {
      const { authority } = request;
      const error = editRequest(request, plan);
      if (error) return { httpStatus: 400, message: error.message };
      if (request.authority !== authority) request.setAuthority(request.authority);
    }
    if (this.role === 'server') return undefined;
    const timed = withGrpcTimeout(request, plan.settings);
    const ordered = request.internal ? takeOrders(request.headers, timed) : timed;
    const { responseMs } = (request.limits = this.limitsOf(ordered, action.kind === 'forward'));
    if (responseMs && !this.http.settings?.suppressEnvoyHeaders) {
      request.headers.set(EXPECTED_TIMEOUT, String(Math.ceil(responseMs)));
    }
    return undefined;
  }

  private limitsOf(route: HttpForward, isForwarded: boolean): RequestLimits {
    const known = isForwarded ? this.limits.get(route) : undefined;
    if (known) return known;
    const { settings, timeoutMs } = this.http;
    // In Envoy, a route that sets `max_stream_duration` has no `timeout`.
    const hasTimeout = isForwarded && route.maxStreamMs === undefined;
    const limits = {
      idleMs: route.idleTimeoutMs ?? settings?.streamIdleMs ?? (this.isGrpc ? 0 : STREAM_IDLE_MS),
      requestMs: settings?.gateway?.requestTimeoutMs,
      responseMs: hasTimeout ? (route.timeoutMs ?? ROUTE_MS) : 0,
      totalMs: route.maxStreamMs ?? timeoutMs,
    };
    if (isForwarded) this.limits.set(route, limits);
    return limits;
  }

  private withoutRoute({ path, authority, connection }: InboundRequest): Refusal {
    const hasHost = this.routerFor(authority) !== undefined;
    const what = hasHost ? `route for ${quote(path)}` : `virtual host for ${quote(authority)}`;
    const routes = `RouteConfiguration ${quote(this.routeConfiguration.name)}`;
    // Callers choose the names, so those are not part of the key.
    connection.env.log.warn(`A call was refused: ${routes} has no ${what}`, `${routes} ${hasHost}`);
    return this.role === 'server' ? NOT_SERVED : NO_ROUTE;
  }

  /** As in Envoy, a filter's answer in good faith, such as to a CORS preflight, is left alone. */
  private answer(request: InboundRequest, refusal: Refusal): Refusal {
    if ((refusal.httpStatus ?? 500) < 400) return refusal;
    return this.mapReply(request, refusal, refusal.responseFlag);
  }

  private mapTimeouts(request: InboundRequest): void {
    const timedOut = request.timedOut.bind(request);
    request.timedOut = refusal =>
      timedOut(this.mapReply(request, refusal, refusal.body === ROUTE_TIMEOUT ? 'UT' : undefined));
  }

  /** Applies the Listener's `local_reply_config`. `flag` is Envoy's response flag, if there is one. */
  private mapReply(request: InboundRequest, refusal: Refusal, flag?: string): Refusal {
    const replies = this.http.settings?.localReplies;
    if (!replies) return refusal;
    const given = refusalResponse(refusal);
    const { status, headers, body } = mapLocalReply(replies, given, request, flag);
    const message = body === given.body ? refusal.message : body.toString();
    return { ...refusal, httpStatus: status, headers: headers.pairs(), body, message };
  }
}

/** Removes an internal caller's orders to the router, and gives `route` with the timeout that it asks for. */
function takeOrders(headers: EditableHeaders, route: HttpForward): HttpForward {
  const timeoutMs = wholeNumber(headers.get('x-envoy-upstream-rq-timeout-ms'));
  headers.removeWhere(name => ROUTER_ORDERS.test(name));
  return timeoutMs === undefined ? route : { ...route, timeoutMs };
}

/**
 * Watching a request's response and end adds about a quarter to its cost, so that begins only once
 * something needs it.
 */
class InboundRunner extends FilterRunner {
  private isWatching = false;

  constructor(
    private readonly call: InboundRequest,
    private readonly router: Router<Table> | undefined,
    plan: RoutePlan | undefined,
    private readonly first: readonly ActiveFilter[],
  ) {
    super(call, plan, first, call.connection.env);
  }

  run(): Verdict {
    this.traffic?.noteCaller(this.call.peer);
    if (this.traffic) this.call.measure?.(this.traffic);
    if (this.route?.responseEdits.length || this.first.some(seesResponseOrEnd)) this.watch();
    const verdict = this.start();
    // The filters that are left must not run once the caller has gone.
    if (verdict instanceof Promise) this.watch();
    return verdict;
  }

  override addResponseHeader(name: string, value: string, overwrite?: boolean): void {
    this.watch();
    super.addResponseHeader(name, value, overwrite);
  }

  override onEnd(listener: () => void): void {
    this.watch();
    super.onEnd(listener);
  }

  protected override rematch(): RoutePlan | undefined {
    this.watch();
    return this.router?.route(this.call, this.env);
  }

  private watch(): void {
    if (this.isWatching) return;
    this.isWatching = true;
    const { call } = this;
    call.onEnd(outcome => this.end(outcome));
    call.editResponse(response => {
      if (this.route) editResponse(this.route, call, response);
      const error = this.respond(response)?.error;
      if (error) throw error;
    });
  }
}

const seesResponseOrEnd = ({ filter }: ActiveFilter): boolean =>
  filter.onResponse !== undefined || filter.onEnd !== undefined;
