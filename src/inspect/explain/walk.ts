// The chain from a route table on. It knows nothing of where the table and its clusters came from.
import type { Host } from '../../lb/host';
import { virtualHostLabel } from '../../resources/labels';
import type { ResolvedCluster } from '../../resources/model/target';
import type { UpstreamTls } from '../../resources/model/tls';
import { describeMatch, percent } from '../../routing/describe';
import { normalizePath } from '../../routing/path';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { plural, quote } from '../../util/text';
import type { RouteTable } from '../../watchers/graph/route-table';
import { outcomeOf, whyUnusable } from './actions';
import { explainCluster } from './clusters';
import { checkFilters } from './filters';
import type { Prober } from './probe';
import type { Candidate } from './reach';
import type { Fault, Report } from './report';
import { tryRoutes } from './routes';

export type Table = Pick<RouteTable, 'listener' | 'http' | 'routeConfiguration' | 'virtualHost'>;

/** All that the walk needs of a client. */
export interface Surroundings {
  readonly env: Environment;
  /** Unset if no connection may be made. */
  readonly prober: Prober | undefined;
  /** Waits for them, though not for ever. It gives one for each name, with a value or an error. */
  readonly clusters: (names: readonly string[]) => Promise<readonly ResolvedCluster[]>;
  readonly hostsOf: (cluster: string) => Iterable<Host>;
  /** Why no handshake could be begun, if none could. */
  readonly checkCertificates: (tls: UpstreamTls) => Promise<XdsError | undefined>;
}

export async function walk(table: Table, around: Surroundings, report: Report): Promise<void> {
  if (report.request.protocol === 'http' && !admit(table, report)) return;
  const shares = [...route(table, around.env, report)].sort(([, a], [, b]) => b - a);
  if (shares.length === 0) return;
  const byName = new Map(shares);
  const clusters = await around.clusters([...byName.keys()]);
  const candidates = await Promise.all(
    clusters.map(each => explainCluster(each, byName.get(each.name) ?? 0, around, report)),
  );
  if (clusters.some(({ error }) => !error)) summarize(candidates.flat(), report);
}

/** What a connection manager does before routing. False if the request goes no further. */
function admit({ listener, http: { settings } }: Table, report: Report): boolean {
  const { request } = report;
  if (settings?.problem) {
    const problem = `Listener ${quote(listener.name)} cannot route HTTP: ${settings.problem}`;
    report.fail({ error: new XdsError('RESOURCE_INVALID', problem), share: 1 });
    return false;
  }
  const {
    normalize = false,
    mergeSlashes = false,
    escapedSlashes = 'keep',
  } = settings?.gateway ?? {};
  if (!normalize && !mergeSlashes && escapedSlashes === 'keep') return true;
  const verdict = normalizePath(request.path, { normalize, mergeSlashes, escapedSlashes });
  if ('problem' in verdict) {
    const problem = `The request is for ${quote(request.path)}, which has ${verdict.problem}`;
    report.fail({ error: new XdsError('REQUEST_INVALID', problem), share: 1 });
    return false;
  }
  if (verdict.redirect) {
    report.checked('route', `The Listener redirects to ${quote(verdict.path)}, with status 307`);
    return false;
  }
  if (verdict.path !== request.path) {
    report.note('route', `The Listener normalises the path ${quote(request.path)}`);
    request.path = verdict.path;
  }
  return true;
}

/** Gives each cluster's share of the requests. */
function route(table: Table, env: Environment, report: Report): Map<string, number> {
  const { request } = report;
  const { virtualHost, routeConfiguration } = table;
  const runtime = env.runtime?.snapshot;
  const isHttp = request.protocol === 'http';
  const dropsParameters = isHttp && routeConfiguration.http?.ignorePathParameters;
  const path = dropsParameters ? request.path.replace(/;.*/s, '') : request.path;
  const tried = tryRoutes(virtualHost.routes, request, path, runtime);
  const where = virtualHostLabel(virtualHost, routeConfiguration);
  report.passedOver = tried.passedOver;
  report.omittedPassedOver = tried.omitted;
  report.checked('route', where);
  if (tried.left > 0) report.fail(noRoute(where, tried.left, report));

  const shares = new Map<string, number>();
  for (const { index, route, share } of tried.takers) {
    const subject = `Route ${index} of ${where}`;
    const { text, destinations, error } = outcomeOf(route, subject, table, request, runtime);
    const match = describeMatch(route.match);
    report.routes.push({ index, name: route.name, match, action: text, share });
    if (error) {
      report.fail({ error, share });
      continue;
    }
    report.checked('policy', 'no filter, drop or limit refuses it outright');
    if (destinations.length === 0) {
      checkFilters(table, { route, cluster: undefined, share }, env, report);
    }
    for (const { cluster, share: part } of destinations) {
      const problem = whyUnusable([cluster.http], request);
      if (problem) {
        const error = new XdsError('UNSUPPORTED_ACTION', `${subject} ${problem}`);
        report.fail({ error, share: share * part });
        continue;
      }
      checkFilters(table, { route, cluster, share: share * part }, env, report);
      shares.set(cluster.name, (shares.get(cluster.name) ?? 0) + share * part);
    }
  }
  return shares;
}

function noRoute(where: string, share: number, { request }: Report): Fault {
  const which = share < 1 ? `${percent(share)} of the requests for ` : '';
  return {
    error: new XdsError('NO_ROUTE', `No route of ${where} matches ${which}${quote(request.path)}`),
    share,
    check: request.hasPath
      ? undefined
      : 'No path was given, so "/" was tried. Give a real one, such as /package.Service/Method',
  };
}

function summarize(candidates: readonly Candidate[], report: Report): void {
  const up = candidates.filter(({ reach }) => reach === 'up');
  const untried = candidates.filter(({ reach }) => !reach).length;
  const total = plural(candidates.length, 'usable endpoint');
  report.checked(
    'endpoints',
    `${up.length} up of ${total}${untried ? `; ${untried} not tried` : ''}`,
  );
  if (candidates.length === 0) return;
  const secured = candidates.filter(({ tls, endpoint }) => tls ?? endpoint.peer);
  if (secured.length === 0)
    return report.checked('identity', 'nothing asks for TLS, so requests are in plaintext');
  const isProven = secured.some(({ reach, isLive }) => isLive && reach === 'up');
  if (isProven) report.checked('identity', 'TLS is asked for, and this process is connected');
  else if (secured.some(({ endpoint, reach }) => endpoint.peer && reach === 'up')) {
    report.checked('identity', 'a handshake proved the identity that discovery gave');
  } else if (secured.some(({ isLive }) => !isLive)) {
    report.checked('identity', 'the certificates are at hand; no handshake was tried');
  }
}
