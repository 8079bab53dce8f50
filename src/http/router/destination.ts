import type { Filter } from '../../filters/filter';
import { NONE } from '../../resources/validation';
import type { HttpRequest } from '../../routing/http-request';
import type { Failure } from '../../routing/http-response';
import { describeTable } from '../../routing/route-index';
import type { Chance } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { Found } from '../targets';
import { type Plan, TablePlans } from './plan';

/** Where one request goes, by one table. */
export interface Destination {
  readonly found: Found;
  readonly plan: Plan;
  /** Empty if the route answers by itself, or its `cluster_header` is missing. */
  readonly cluster: string;
  readonly filters: readonly Filter[];
}

/** Undefined if no route matches. */
export function findDestination(
  found: Found,
  request: HttpRequest,
  chance: Chance,
): Destination | undefined {
  const plans = (found.plans ??= TablePlans.of(found.table)).find(request, chance);
  const chosen = plans?.clusters.choose(request, chance);
  if (!plans || !chosen) return undefined;
  const plan = plans.planFor(chosen.configured);
  const { action } = plan.route;
  const header = action.kind === 'forward' ? action.clusterHeader : undefined;
  const cluster = header ? (request.firstHeader(header) ?? '') : chosen.name;
  return { found, plan, cluster, filters: plan.problem ? NONE : chosen.filters };
}

export function noRoute(found: Found, request: HttpRequest): Failure {
  const problem = `No route of ${describeTable(found.table)} matches ${quote(request.path)}`;
  return { error: found.explain(new XdsError('NO_ROUTE', problem)), status: 404 };
}

/** Why the request cannot be sent to a cluster, if it cannot. */
export function whyUnforwardable(
  { found, plan, cluster }: Destination,
  request: HttpRequest,
): Failure | undefined {
  if (cluster !== '' && !plan.problem) return undefined;
  const { action } = plan.route;
  const route = `The route of ${describeTable(plan.table)} that matches ${quote(request.path)}`;
  if (plan.problem || action.kind !== 'forward') {
    const why =
      action.kind === 'forward' ? plan.problem : (plan.problem ?? `it has ${action.field}`);
    const error = new XdsError('UNSUPPORTED_ACTION', `${route} cannot forward HTTP: ${why}`);
    return { error: found.explain(error), status: 500 };
  }
  const problem = `${route} takes its cluster from the header ${quote(action.clusterHeader ?? '')}, which the request lacks`;
  const status = plan.settings.clusterNotFoundStatus ?? 503;
  return { error: found.explain(new XdsError('NO_ROUTE', problem)), status };
}

/**
 * A gateway allows only the upgrades that are listed. A process's own need only not be turned off.
 */
export function whyNoUpgrade(
  found: Found,
  plan: Plan,
  { upgrade, peer }: HttpRequest,
): Failure | undefined {
  if (upgrade === undefined) return undefined;
  const name = upgrade.toLowerCase();
  const listed =
    plan.settings.upgrades?.get(name) ?? found.table.http.settings?.upgrades?.get(name);
  if (listed ?? !peer) return undefined;
  const problem = `An upgrade to ${quote(upgrade)} is not enabled in the \`upgrade_configs\` of the route or its connection manager`;
  return { error: found.explain(new XdsError('UNSUPPORTED_ACTION', problem)), status: 403 };
}
