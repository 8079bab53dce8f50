import { status } from '@grpc/grpc-js';
import { activeFilters } from '../filters/chain';
import type { Filter, Refusal } from '../filters/filter';
import type { Route, RouteConfiguration, VirtualHost } from '../resources/model/routes';
import type { ServerChain } from '../resources/model/server';
import { findVirtualHost } from '../resources/route/virtual-hosts';
import { type EditPlan, planEdits } from '../routing/edit-plan';
import { applyEdits } from '../routing/header-edits';
import { createRouteFinder, type RouteFinder } from '../routing/route-index';
import { quote } from '../util/text';
import type { InboundCall } from './call';
import { prepareCall } from './call-settings';

export type Verdict = Refusal | undefined | Promise<Refusal | undefined>;

/** The same for every fault of configuration, so that a caller learns nothing from it. */
export const NOT_SERVED: Refusal = {
  grpcStatus: status.UNAVAILABLE,
  message: 'The server is not configured to serve this call',
};

export const isServed = ({ action }: Route): boolean =>
  action.kind === 'unsupported' && action.field === 'non_forwarding_action';

interface Plan extends EditPlan {
  readonly filters: readonly Filter[];
}

/** One filter chain's HTTP filters, with one version of its routes. */
export class Router {
  private readonly finders = new Map<VirtualHost, RouteFinder>();
  private readonly plans = new Map<Route, Plan>();
  /** Nearly every call has the authority of the one before. */
  private authority: string | undefined;
  private host: VirtualHost | undefined;

  constructor(
    readonly routes: RouteConfiguration,
    private readonly chain: ServerChain,
  ) {}

  /** Undefined if the call may go to its handler. */
  judge(call: InboundCall): Verdict {
    const refusal = prepareCall(call, this.chain);
    if (refusal) return refusal;
    const internalOnly = this.routes.http?.internalOnlyHeaders;
    // Every caller of a server is external.
    if (internalOnly) call.received.removeWhere(name => internalOnly.includes(name));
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
    const plan = this.plans.get(route) ?? this.plan(route, host);
    if (plan.grpcProblem) return notServed(plan.grpcProblem, call);
    if (plan.filters.length > 0) call.route = { route, virtualHost: host, cluster: '' };
    if (plan.responseEdits.length > 0) {
      call.editResponse(response => {
        const facts = { request: call, plan, cluster: '', status: 200, response };
        applyEdits(plan.responseEdits, response, facts);
      });
    }
    return run(plan, 0, call);
  }

  private finderOf(host: VirtualHost): RouteFinder {
    let finder = this.finders.get(host);
    if (!finder) this.finders.set(host, (finder = createRouteFinder(host.routes)));
    return finder;
  }

  private plan(route: Route, host: VirtualHost): Plan {
    const levels = [route.filterOverrides, host.filterOverrides, this.routes.filterOverrides];
    const plan = {
      ...planEdits({ virtualHost: host, routeConfiguration: this.routes }, route),
      filters: activeFilters(this.chain.filters, levels, undefined),
    };
    this.plans.set(route, plan);
    return plan;
  }
}

/** A wrong action fails only a call that has got through the filters (gRFC A36). */
function run(plan: Plan, from: number, call: InboundCall): Verdict {
  const { filters, route, requestEdits } = plan;
  for (let i = from; i < filters.length; i++) {
    const verdict = filters[i]?.onRequest?.(call);
    if (verdict instanceof Promise) {
      return verdict.then(refusal => (refusal ? toCaller(refusal, call) : run(plan, i + 1, call)));
    }
    if (verdict) return toCaller(verdict, call);
  }
  if (!isServed(route)) return NOT_SERVED;
  if (requestEdits.length > 0) {
    applyEdits(requestEdits, call.received, { request: call, plan, cluster: '' });
  }
  return undefined;
}

function toCaller(refusal: Refusal, call: InboundCall): Refusal {
  if (refusal.error) return notServed(refusal.error.message, call);
  for (const [name, value] of refusal.headers ?? []) call.addResponseHeader(name, value);
  return refusal;
}

function notServed(problem: string, call: InboundCall): Refusal {
  call.env.log.warn(`A call was refused: ${problem}`);
  return NOT_SERVED;
}
