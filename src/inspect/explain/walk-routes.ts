// What a Listener's routes and filters would do with a request. It asks the code that serves, but
// adds up fractions where that would draw them, and runs no filter that would count or call out.
import type { Filter, Forecast } from '../../filters/filter';
import { FilterRunner } from '../../filters/runner';
import { unsupportedBy } from '../../resources/listener/listener';
import { matchesString } from '../../resources/matchers';
import type { Redirect } from '../../resources/model/http';
import type { ValueMatcher } from '../../resources/model/matchers';
import type { Route, RouteMatch } from '../../resources/model/routes';
import { admit } from '../../routing/connection-manager';
import { describeMatch, describeValue, percent } from '../../routing/describe';
import { fractionOf, matchesHeader, matchesValue, meetsConditions } from '../../routing/match';
import type { RouteRequest } from '../../routing/request';
import {
  namedByHeader,
  type RoutePlan,
  Router,
  type Table as RoutedTable,
} from '../../routing/route-plan';
import type { Stream } from '../../routing/stream';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { listSome, quote } from '../../util/text';
import type { ExplanationBuilder } from './report';
import type { Asked } from './request';
import type { Table } from './walk';

const MAX_PASSED_OVER = 20;

/** Gives each cluster's share of the requests. */
export function walkRoutes(
  table: Table,
  env: Environment,
  report: ExplanationBuilder,
): Map<string, number> {
  const shares = new Map<string, number>();
  const { sent, mayBeForGateway, hasPath } = report.request;
  if (!isAdmitted(table, env, report)) return shares;
  const role = sent.isCall ? 'channel' : mayBeForGateway ? 'gateway' : 'dispatcher';
  const router = new Router(table, role);
  const { plans, left } = plansFor(router, sent, env, report);
  if (left > 0) {
    const which = left < 1 ? `${percent(left)} of the requests for ` : '';
    const problem = `No route of ${router.label} matches ${which}${quote(sent.path)}`;
    const advice =
      'No path was given, so "/" was tried. Give a real one, such as /package.Service/Method';
    const check = hasPath ? undefined : advice;
    report.fail({ error: new XdsError('NO_ROUTE', problem), share: left, check });
  }
  for (const { index, plan, share } of plans) {
    const problem = problemOf(plan);
    if (problem) {
      const code = plan.problem ? 'UNSUPPORTED_ACTION' : 'NO_ROUTE';
      const error = new XdsError(code, `Route ${index} of ${router.label} ${problem}`);
      report.fail({ error, share });
      continue;
    }
    report.checked('policy', 'no filter, drop or limit refuses it outright');
    foreseeFilters(plan, share, env, report);
    if (plan.cluster) shares.set(plan.cluster, (shares.get(plan.cluster) ?? 0) + share);
  }
  return shares;
}

/** Reports the routes that take the request, and gives their plans. None takes the share `left`. */
export function plansFor(
  router: Router<RoutedTable>,
  request: RouteRequest,
  env: Environment,
  report: ExplanationBuilder<Asked>,
): { plans: { index: number; plan: RoutePlan; share: number }[]; left: number } {
  const { takers, left } = tryRoutes(router, request, env, report);
  report.checked('route', router.label);
  const plans = takers.flatMap(({ index, route, share }) => {
    const own = router
      .plansOf(route, env.runtime?.snapshot)
      .filter(({ weight }) => weight > 0)
      .map(plan => namedByHeader(plan, request));
    const total = own.reduce((sum, { weight }) => sum + weight, 0);
    const action = describeAction(own, total);
    const match = describeMatch(route.match);
    report.routes.push({ index, name: route.name, match, action, share });
    return own.map(plan => ({ index, plan, share: (share * plan.weight) / total }));
  });
  return { plans, left };
}

/** Gives false if the connection manager lets the request go no further. */
function isAdmitted(table: Table, env: Environment, report: ExplanationBuilder): boolean {
  const { request } = report;
  const { sent } = request;
  const why = unsupportedBy(sent.isCall ? 'channel' : 'dispatcher', table);
  if (why) {
    const problem = `Listener ${quote(table.listener.name)} cannot route HTTP: ${why}`;
    report.fail({ error: new XdsError('RESOURCE_INVALID', problem), share: 1 });
    return false;
  }
  const { path } = sent;
  const refusal = admit(sent, table, env);
  if (refusal?.error) report.fail({ error: refusal.error, share: 1 });
  else if (refusal) report.checked('route', refusal.message);
  else if (sent.path !== path) {
    report.note('route', `The Listener normalises the path ${quote(path)}`);
    request.path = sent.path;
  }
  return !refusal;
}

interface Tried {
  readonly index: number;
  readonly route: Route;
}

/** Notes why the other routes are passed over. `left` is the share of requests that none takes. */
function tryRoutes(
  router: Router<RoutedTable>,
  sent: RouteRequest,
  env: Environment,
  report: ExplanationBuilder<Asked>,
): { takers: (Tried & { share: number })[]; left: number } {
  const path = router.pathToMatch(sent);
  const takers = [];
  const near: (Tried & { why: string })[] = [];
  const far: typeof near = [];
  let left = 1;
  for (const [index, route] of router.table.virtualHost.routes.entries()) {
    const { match } = route;
    if (!matchesString(match.path, path)) {
      far.push({ index, route, why: 'the path does not match' });
      continue;
    }
    const fraction = Math.min(fractionOf(match, env), 1);
    const why = whyNot(match, sent) ?? (fraction > 0 ? undefined : 'its fraction is 0%');
    if (why) {
      near.push({ index, route, why });
      continue;
    }
    takers.push({ index, route, share: left * fraction });
    left *= 1 - fraction;
    if (fraction === 1) break;
  }
  const misses = near.concat(far);
  report.passedOver = misses
    .slice(0, MAX_PASSED_OVER)
    .sort((a, b) => a.index - b.index)
    .map(({ index, route, why }) => ({
      index,
      name: route.name,
      match: describeMatch(route.match),
      why,
    }));
  report.omittedPassedOver = misses.length - report.passedOver.length;
  return { takers, left };
}

/** The first condition that fails, of those besides the path and the fraction. */
function whyNot(match: RouteMatch, request: RouteRequest): string | undefined {
  const certain = { ...match, fraction: 1, fractionKey: undefined };
  if (meetsConditions(certain, request, { random: () => 0 })) return undefined;
  const header = match.headers.find(each => !matchesHeader(each, request));
  if (header) return unmet('header', header, request.header(header.name));
  const query = match.query.find(each => !matchesValue(each, request.queryParameter(each.name)));
  if (query) return unmet('query', query, request.queryParameter(query.name));
  const condition = match.conditions?.find(each => !each.matches(request));
  if (condition) return `it needs that ${condition.description}`;
  if (match.grpcOnly && !request.isGrpc) return 'it takes only gRPC calls';
  if (match.httpOnly && request.isCall) return 'gRPC calls pass over it';
  return 'the request meets `require_tls`';
}

/** The request's own value is never repeated. */
function unmet(what: 'header' | 'query', matcher: ValueMatcher, found: string | undefined): string {
  const has = matcher.test.kind === 'present' ? 'has it' : 'has another value';
  return `it applies if ${describeValue(what, matcher)}, and the request ${found === undefined ? 'lacks it' : has}`;
}

/** It completes a sentence about the route. */
function problemOf({ problem, cluster, route: { action } }: RoutePlan): string | undefined {
  if (problem || action.kind !== 'forward' || !action.clusterHeader) return problem;
  const source = `the header ${quote(action.clusterHeader)}`;
  if (!cluster) return `takes its cluster from ${source}, which the request lacks`;
  return cluster === '*' ? `finds no cluster's name in ${source}` : undefined;
}

function describeAction(plans: readonly RoutePlan[], total: number): string {
  const [first] = plans;
  if (!first) return '';
  const { action } = first.route;
  const isServed = first.router.role === 'server' || first.router.role === 'sidecar';
  const isLocal = action.kind === 'redirect' || action.kind === 'directResponse';
  if (isServed && !isLocal) return first.problem ?? 'to the application';
  if (plans.every(problemOf)) return problemOf(first) ?? '';
  if (action.kind === 'redirect')
    return `${describeRedirect(action)}, with status ${action.status}`;
  if (action.kind === 'directResponse') return `answers by itself, with status ${action.status}`;
  const header = action.kind === 'forward' && action.clusterHeader;
  const list = listSome(plans, ({ cluster, weight }) =>
    weight < total ? `${quote(cluster)} ${percent(weight / total)}` : quote(cluster),
  );
  return `to ${list}${header ? `, from the header ${quote(header)}` : ''}`;
}

/** Any query is left out, since it may hold a token. */
function describeRedirect({ scheme, host, port, path, pathRewrite }: Redirect): string {
  const changes = [
    scheme && `scheme ${quote(scheme)}`,
    host && `host ${quote(host)}`,
    port && `port ${port}`,
    path && `path ${quote(path.replace(/\?.*/s, ''))}`,
    pathRewrite && 'a rewritten path',
  ].filter(Boolean);
  return changes.length > 0 ? `redirects to ${changes.join(', ')}` : 'redirects';
}

function foreseeFilters(
  plan: RoutePlan,
  share: number,
  env: Environment,
  report: ExplanationBuilder,
): void {
  const stream = new FilterRunner(report.request.sent.copy(), plan, plan.filters, env);
  for (const { name, filter, judgesCallers } of plan.filters) {
    const subject = `Filter ${quote(name)}`;
    if (judgesCallers && report.request.mayBeForGateway) {
      report.note('policy', `${subject} was not tried: on a gateway it judges by who is calling`);
      continue;
    }
    const forecast = forecastOf(filter, stream);
    const { refusal, reason, isUndecided } = forecast;
    if (isUndecided) {
      report.note(
        'policy',
        `${subject} also applies, and was not tried${reason ? `: ${reason}` : ''}`,
      );
    }
    reportForecast(name, forecast, share, report);
    if (!refusal || refusal.share < 1) continue;
    const problem = `${subject} refuses ${percent(share)} of requests: ${refusal.value.message}`;
    return report.fail({ error: new XdsError('FILTER_FAILED', problem), share });
  }
}

export function forecastOf(filter: Filter, stream: Stream): Forecast {
  if (filter.foresee) return filter.foresee(stream);
  if (!filter.onReroute) return { isUndecided: true };
  // `onReroute` counts nothing, since a real request may meet it any number of times.
  const value = filter.onReroute(stream);
  return { refusal: value && { value, share: 1 } };
}

/** Warns of a delay, and of a refusal that only some requests meet. */
export function reportForecast(
  name: string,
  { delayMs, refusal }: Forecast,
  share: number,
  report: ExplanationBuilder<Asked>,
): void {
  const subject = `Filter ${quote(name)}`;
  if (delayMs?.value && delayMs.share > 0) {
    const part = percent(delayMs.share * share);
    report.warn('policy', `${subject} delays ${part} of requests by ${delayMs.value} ms`);
  }
  if (refusal && refusal.share > 0 && refusal.share < 1) {
    const part = percent(refusal.share * share);
    report.warn('policy', `${subject} refuses ${part} of requests: ${refusal.value.message}`);
  }
}
