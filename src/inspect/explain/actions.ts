// What a route does with the requests that it takes.
import type { HttpLevel, Redirect } from '../../resources/model/http';
import type { Route, WeightedCluster } from '../../resources/model/routes';
import { percent } from '../../routing/describe';
import { levelsOf } from '../../routing/edit-plan';
import type { RuntimeSnapshot } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { listSome, quote } from '../../util/text';
import { clusterShares } from '../dump/routes';
import type { ExplainedRequest } from './request';
import type { Table } from './walk';

export interface Destination {
  readonly cluster: WeightedCluster;
  /** Of the route's requests. */
  readonly share: number;
}

export interface Outcome {
  readonly text: string;
  /** Empty if the route answers by itself, or fails. */
  readonly destinations: readonly Destination[];
  readonly error?: XdsError;
}

/** `subject` names the route, to begin a sentence. */
export function outcomeOf(
  route: Route,
  subject: string,
  table: Table,
  request: ExplainedRequest,
  runtime: RuntimeSnapshot | undefined,
): Outcome {
  const { action, http } = route;
  const isHttp = request.protocol === 'http';
  const fails = (why: string, code: 'NO_ROUTE' | 'UNSUPPORTED_ACTION' = 'UNSUPPORTED_ACTION') => ({
    text: why,
    destinations: [],
    error: new XdsError(code, `${subject} ${why}`),
  });
  const unusable = whyUnusable(levelsOf(table, route), request);
  if (unusable) return fails(unusable);
  if (action.kind !== 'forward') {
    const local = http?.action;
    if (!isHttp) return fails(`has ${action.field}, which forwards no gRPC call`);
    if (!local) return fails(`has ${action.field}, which forwards no request`);
    const text = local.kind === 'redirect' ? describeRedirect(local) : 'answers by itself';
    return { text: `${text}, with status ${local.status}`, destinations: [] };
  }
  if (action.clusterHeader) {
    if (!isHttp) return fails('has cluster_header, which only HTTP requests can follow');
    const source = `the header ${quote(action.clusterHeader)}`;
    const name = request.firstHeader(action.clusterHeader);
    if (!name)
      return fails(`takes its cluster from ${source}, which the request lacks`, 'NO_ROUTE');
    if (name === '*') return fails(`finds no cluster's name in ${source}`, 'NO_ROUTE');
    const cluster = { name, weight: 1, filterOverrides: {} };
    return { text: `to ${quote(name)}, from ${source}`, destinations: [{ cluster, share: 1 }] };
  }
  const shares = clusterShares(action.clusters, runtime);
  const destinations = action.clusters
    .map((cluster, index) => ({ cluster, share: shares[index]?.share ?? 0 }))
    .filter(({ share }) => share > 0);
  const list = listSome(destinations, ({ cluster, share }) =>
    share < 1 ? `${quote(cluster.name)} ${percent(share)}` : quote(cluster.name),
  );
  return { text: `to ${list}`, destinations };
}

/** Completes a sentence about a route, if a setting at one of these levels fails the request. */
export function whyUnusable(
  levels: readonly (HttpLevel | undefined)[],
  { protocol }: ExplainedRequest,
): string | undefined {
  const key = protocol === 'http' ? 'problem' : 'grpcProblem';
  const problem = levels.find(level => level?.[key])?.[key];
  return problem && `cannot forward ${protocol === 'http' ? 'HTTP' : 'gRPC calls'}: ${problem}`;
}

/** Without any query, which may hold a token. */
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
