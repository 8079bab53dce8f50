import { status } from '@grpc/grpc-js';
import type { HttpFilter, Route, RouteConfiguration, VirtualHost } from '../resources/model/routes';
import { findVirtualHost } from '../resources/virtual-hosts';
import { activeFilters } from '../routing/filters/chain';
import type { Filter, Refusal } from '../routing/filters/filter';
import { createRouteFinder, type RouteFinder } from '../routing/route-index';
import { quote } from '../util/text';
import type { InboundCall } from './call';

export type Verdict = Refusal | undefined | Promise<Refusal | undefined>;

/** The same for every fault of configuration, so that a caller learns nothing from it. */
export const NOT_SERVED: Refusal = {
  grpcStatus: status.UNAVAILABLE,
  message: 'The server is not configured to serve this call',
};

export const isServed = ({ action }: Route): boolean =>
  action.kind === 'unsupported' && action.field === 'non_forwarding_action';

/** One filter chain's HTTP filters, with one version of its routes. */
export class Router {
  private readonly finders = new Map<VirtualHost, RouteFinder>();
  private readonly plans = new Map<Route, readonly Filter[]>();
  /** Nearly every call has the authority of the one before. */
  private authority: string | undefined;
  private host: VirtualHost | undefined;

  constructor(
    readonly routes: RouteConfiguration,
    private readonly filters: readonly HttpFilter[],
  ) {}

  /** Undefined if the call may go to its handler. */
  judge(call: InboundCall): Verdict {
    if (call.authority !== this.authority) {
      this.authority = call.authority;
      this.host = findVirtualHost(this.routes, call.authority);
    }
    const { host } = this;
    const route = host && this.finderOf(host).find(call, call.env);
    if (!host || !route) {
      const what = host
        ? `route for ${quote(call.path)}`
        : `virtual host for ${quote(call.authority)}`;
      const routes = `RouteConfiguration ${quote(this.routes.name)}`;
      // Callers choose the names, so those are not part of the key.
      call.env.log.warn(`A call was refused: ${routes} has no ${what}`, `${routes} ${!host}`);
      return NOT_SERVED;
    }
    const filters = this.plans.get(route) ?? this.plan(route, host);
    if (filters.length > 0) call.route = { route, virtualHost: host, cluster: '' };
    return run(filters, 0, call, route);
  }

  private finderOf(host: VirtualHost): RouteFinder {
    let finder = this.finders.get(host);
    if (!finder) this.finders.set(host, (finder = createRouteFinder(host.routes)));
    return finder;
  }

  private plan(route: Route, host: VirtualHost): readonly Filter[] {
    const levels = [route.filterOverrides, host.filterOverrides, this.routes.filterOverrides];
    const filters = activeFilters(this.filters, levels, undefined);
    this.plans.set(route, filters);
    return filters;
  }
}

/** A wrong action fails only a call that has got through the filters (gRFC A36). */
function run(filters: readonly Filter[], from: number, call: InboundCall, route: Route): Verdict {
  for (let i = from; i < filters.length; i++) {
    const verdict = filters[i]?.onRequest?.(call);
    if (verdict instanceof Promise) {
      return verdict.then(refusal =>
        refusal ? toCaller(refusal, call) : run(filters, i + 1, call, route),
      );
    }
    if (verdict) return toCaller(verdict, call);
  }
  return isServed(route) ? undefined : NOT_SERVED;
}

function toCaller(refusal: Refusal, call: InboundCall): Refusal {
  if (refusal.error) {
    call.env.log.warn(`A call was refused: ${refusal.error.message}`);
    return NOT_SERVED;
  }
  for (const [name, value] of refusal.headers ?? []) call.addResponseHeader(name, value);
  return refusal;
}
