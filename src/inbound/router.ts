// Takes a call that has reached a server through its routes and filters (gRFC A36).
import type { Verdict } from '../filters/filter';
import { type ActiveFilter, FilterRunner } from '../filters/runner';
import type { GatewaySettings } from '../resources/model/http-settings';
import type { ConnectionManager, RouteConfiguration, VirtualHost } from '../resources/model/routes';
import { findVirtualHost } from '../resources/route/virtual-hosts';
import { admit, checkRequest } from '../routing/connection-manager';
import { formatGrpcTimeout, GRPC_TIMEOUT, parseGrpcTimeout } from '../routing/grpc-timeout';
import { applyEdits, editResponse } from '../routing/header-edits';
import { type RoutePlan, Router, type Table } from '../routing/route-plan';
import type { Refusal } from '../routing/stream';
import { quote } from '../util/text';
import { forwardClientCert, identify, signResponse, stripAuthority } from './caller';
import { type InboundRequest, NOT_POST, NOT_SERVED } from './request';

const DEFAULTS: GatewaySettings = {};

/** One filter chain's connection manager, with one version of its routes. */
export class ChainRouter {
  private readonly routers = new Map<VirtualHost, Router<Table>>();
  /** Nearly every call has the authority of the one before. */
  private authority: string | undefined;
  private router: Router<Table> | undefined;

  constructor(
    readonly routeConfiguration: RouteConfiguration,
    readonly http: ConnectionManager,
  ) {}

  /** Gives undefined if the call may go to its handler. */
  judge(call: InboundRequest): Verdict {
    call.treatAsCall();
    if (call.method !== 'POST') return NOT_POST;
    const { env } = call.connection;
    const refusal = prepare(call, this.http) ?? admit(call, this, env);
    if (refusal) return refusal;
    const router = this.routerFor(call.authority);
    const plan = router?.route(call, env);
    if (!plan) {
      const what = router
        ? `route for ${quote(call.path)}`
        : `virtual host for ${quote(call.authority)}`;
      const routes = `RouteConfiguration ${quote(this.routeConfiguration.name)}`;
      // Callers choose the names, so those are not part of the key.
      env.log.warn(`A call was refused: ${routes} has no ${what}`, `${routes} ${!router}`);
      return NOT_SERVED;
    }
    const isPlain = plan.filters.length === 0 && plan.responseEdits.length === 0;
    const verdict = isPlain ? undefined : new InboundRunner(call, plan).run();
    if (!(verdict instanceof Promise)) return conclude(call, plan, verdict);
    return verdict.then(refusal => conclude(call, plan, refusal));
  }

  private routerFor(authority: string): Router<Table> | undefined {
    if (authority === this.authority) return this.router;
    const { routeConfiguration, http, routers } = this;
    const virtualHost = findVirtualHost(routeConfiguration, authority);
    if (virtualHost && !routers.has(virtualHost)) {
      routers.set(virtualHost, new Router({ http, routeConfiguration, virtualHost }, 'server'));
    }
    this.authority = authority;
    return (this.router = virtualHost && routers.get(virtualHost));
  }
}

/**
 * Watching a call's response and end adds about a quarter to its cost, so that begins only once
 * something needs it.
 */
class InboundRunner extends FilterRunner {
  private isWatching = false;

  constructor(
    private readonly call: InboundRequest,
    private readonly plan: RoutePlan,
  ) {
    super(call, plan, plan.filters, call.connection.env);
  }

  run(): Verdict {
    const { filters, responseEdits } = this.plan;
    if (responseEdits.length > 0 || filters.some(seesResponseOrEnd)) this.watch();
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

  private watch(): void {
    if (this.isWatching) return;
    this.isWatching = true;
    const { call, plan } = this;
    call.onEnd(outcome => this.end(outcome));
    call.editResponse(response => {
      editResponse(plan, call, response);
      const error = this.respond(response)?.error;
      if (error) throw error;
    });
  }
}

const seesResponseOrEnd = ({ filter }: ActiveFilter): boolean =>
  filter.onResponse !== undefined || filter.onEnd !== undefined;

/** A wrong action fails only a call that has got through the filters. */
function conclude(
  call: InboundRequest,
  route: RoutePlan,
  refusal: Refusal | undefined,
): Refusal | undefined {
  const fault = refusal ? refusal.error?.message : route.problem && `its route ${route.problem}`;
  if (fault) {
    call.connection.env.log.warn(`A call was refused: ${fault}`);
    return NOT_SERVED;
  }
  if (!refusal && route.requestEdits.length > 0) {
    applyEdits(route.requestEdits, call.headers, { request: call, route });
  }
  return refusal;
}

/** Does what the connection manager asks for before a call is routed, and may refuse the call. */
function prepare(call: InboundRequest, http: ConnectionManager): Refusal | undefined {
  const { headers, peer } = call;
  const settings = http.settings?.gateway ?? DEFAULTS;
  if (settings !== DEFAULTS) {
    const refusal = checkRequest(call, settings);
    if (refusal) return refusal;
    call.setAuthority(stripAuthority(call.authority, peer, settings));
    if (settings.useRemoteAddress || settings.appendsPort) identify({ headers }, peer, settings);
    if (settings.scheme) headers.set(':scheme', settings.scheme);
    const requestId = settings.echoesRequestId ? headers.get('x-request-id') : undefined;
    if (requestId || settings.via || settings.serverName) {
      call.editResponse(response => signResponse(response.headers, settings, requestId));
    }
  }
  forwardClientCert(headers, call.connection.socket, peer, settings);
  call.limits = http.settings && {
    idleMs: http.settings.streamIdleMs,
    requestMs: settings.requestTimeoutMs,
  };
  if (http.timeoutMs > 0) {
    // grpc-js then ends the call, and its handler sees the deadline.
    const askedMs = parseGrpcTimeout(headers.get(GRPC_TIMEOUT)) ?? Infinity;
    if (askedMs > http.timeoutMs) headers.set(GRPC_TIMEOUT, formatGrpcTimeout(http.timeoutMs));
  }
  return undefined;
}
