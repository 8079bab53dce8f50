// Where one cluster's requests go, or why they go nowhere.
import { describeAggregateFailure } from '../../lb/cluster-balancer';
import { describeFailure, describeUnreachable } from '../../lb/member';
import { endpointShares, type KnownHost } from '../../lb/shares';
import { clusterLabel } from '../../resources/labels';
import type { Cluster, Endpoints } from '../../resources/model/clusters';
import type { ResolvedCluster } from '../../resources/model/target';
import { percent } from '../../routing/describe';
import { messageOf, XdsError } from '../../util/errors';
import { printable, quote } from '../../util/text';
import { localityName } from '../dump/clusters';
import { type Candidate, type EndpointInspector, surveyEndpoints } from './reach';
import type { ExplanationBuilder } from './report';
import type { ExplainedEndpoint } from './types';

const MAX_ENDPOINTS = 100;

/** A cluster that is not an aggregate. */
interface Leaf {
  readonly resolved: ResolvedCluster;
  readonly candidates: readonly Candidate[];
  /** Why it has no endpoint to send to. */
  readonly error: XdsError | undefined;
}

/** Adds the cluster to the report, and returns the endpoints that it may use. */
export async function explainCluster(
  resolved: ResolvedCluster,
  share: number,
  inspector: EndpointInspector,
  report: ExplanationBuilder,
): Promise<Candidate[]> {
  const { name, members } = resolved;
  const isHttp = report.request.protocol === 'http';
  const leaves = await Promise.all((members ?? [resolved]).map(m => survey(m, isHttp, inspector)));
  const serving = leaves.find(leaf => !leaf.error);
  const errors = leaves.flatMap(leaf => leaf.error ?? []);
  const failure = members ? describeAggregateFailure(name, errors) : errors[0];
  const error = serving ? refusalOf(serving.resolved, inspector) : failure;
  if (error) report.fail({ error, share });
  if (serving) for (const leaf of leaves) warnOf(leaf, leaf === serving && !error, report);

  const endpoints = listEndpoints(resolved, leaves, error ? 0 : share);
  report.clusters.push({
    name,
    share,
    error: error && { code: error.code, message: error.message },
    endpoints: endpoints.slice(0, MAX_ENDPOINTS),
    omittedEndpoints: Math.max(endpoints.length - MAX_ENDPOINTS, 0),
  });
  return leaves.flatMap(leaf => leaf.candidates);
}

async function survey(
  resolved: ResolvedCluster,
  isHttp: boolean,
  inspector: EndpointInspector,
): Promise<Leaf> {
  const { cluster, endpoints, error } = resolved;
  if (!cluster || !endpoints) return { resolved, candidates: [], error };
  if (isHttp && cluster.http?.problem) {
    const problem = `${clusterLabel(cluster)} cannot take HTTP requests: ${cluster.http.problem}`;
    return { resolved, candidates: [], error: new XdsError('RESOURCE_INVALID', problem) };
  }
  const candidates = await surveyEndpoints(cluster, endpoints, inspector);
  return { resolved, candidates, error: whyUnreachable(cluster, endpoints, candidates) };
}

function whyUnreachable(
  cluster: Cluster,
  endpoints: Endpoints,
  candidates: readonly Candidate[],
): XdsError | undefined {
  if (candidates.every(({ isExcluded }) => isExcluded)) {
    const failing = candidates.flatMap(each => each.failing ?? []);
    return describeFailure(cluster, endpoints, [], failing);
  }
  const down = candidates.flatMap(({ endpoint: { address }, reach }) =>
    typeof reach === 'object' ? { address, failure: reach.failure } : [],
  );
  const [first] = down;
  if (!first || candidates.some(({ reach }) => reach === 'up')) return undefined;
  const all = candidates.length;
  // Probes are spread over the whole list. Other failures say nothing of the endpoints left.
  if (down.length < all && !candidates.some(each => each.wasProbed)) return undefined;
  const every = all > 1 ? `any of its ${all} endpoints` : 'its endpoint';
  const which = down.length < all ? `any of the ${down.length} endpoints tried, of ${all}` : every;
  return describeUnreachable(cluster, which, first);
}

/** What would turn away every request, though there are endpoints to take it. */
function refusalOf(leaf: ResolvedCluster, inspector: EndpointInspector): XdsError | undefined {
  const subject = clusterLabel(leaf.cluster ?? leaf);
  const drop = leaf.endpoints?.drops.find(({ fraction }) => fraction >= 1);
  if (drop) {
    const why = `the control plane's drop_overloads has category ${quote(drop.category)} at 100%`;
    return new XdsError('DROPPED', `${subject} drops every request: ${why}`);
  }
  const active = [...inspector.hostsOf(leaf.name)].reduce((sum, host) => sum + host.activeCalls, 0);
  const limit = leaf.cluster?.maxRequests ?? Infinity;
  if (active < limit) return undefined;
  const why = `circuit_breakers.thresholds.max_requests is ${limit}`;
  return new XdsError('CIRCUIT_OPEN', `${subject} has ${active} in flight, and ${why}`);
}

function warnOf(
  { resolved, candidates, error }: Leaf,
  isUsed: boolean,
  report: ExplanationBuilder,
): void {
  if (error) return report.warn('endpoints', error.message);
  const subject = clusterLabel(resolved.cluster ?? resolved);
  for (const { endpoint, reach, failing, isExcluded } of candidates) {
    if (failing && !isExcluded) {
      const why = `so few are healthy that it is used all the same (${failing.check?.failure})`;
      const what = `${endpoint.address} failing its health check`;
      report.warn('endpoints', `${subject} has ${what}, but ${why}`);
    }
    if (typeof reach !== 'object') continue;
    const step = reach.failure instanceof XdsError ? 'identity' : 'endpoints';
    report.warn(step, `${subject} cannot use ${endpoint.address}: ${messageOf(reach.failure)}`);
  }
  for (const { category, fraction } of isUsed ? (resolved.endpoints?.drops ?? []) : []) {
    const what = `${percent(fraction)} of its requests, in category ${quote(category)}`;
    if (fraction > 0) report.warn('policy', `${subject} drops ${what}`);
  }
}

function listEndpoints(
  resolved: ResolvedCluster,
  leaves: readonly Leaf[],
  clusterShare: number,
): ExplainedEndpoint[] {
  const byName = new Map(
    leaves.map(({ resolved: { name }, candidates }) => [
      name,
      new Map(candidates.map(candidate => [candidate.endpoint.address, candidate])),
    ]),
  );
  const failed = new Set(leaves.filter(leaf => leaf.error).map(leaf => leaf.resolved.name));
  const hostsOf = (name: string): KnownHost[] =>
    [...(byName.get(name) ?? [])].map(([address, { reach, isLive, check }]) => {
      const hasFailed = failed.has(name) || typeof reach === 'object';
      const state = hasFailed ? 'failed' : isLive ? 'ready' : 'idle';
      return { address, state, check };
    });
  const isDown = ({ state }: ExplainedEndpoint): number => Number(state === 'down');
  return endpointShares(resolved, hostsOf)
    .map(({ cluster, endpoint: { address, health }, locality, priority, share }) => {
      const reach = byName.get(cluster)?.get(address)?.reach;
      const failure = typeof reach === 'object' ? printable(messageOf(reach.failure)) : undefined;
      return {
        address,
        member: resolved.members && cluster,
        priority,
        locality: localityName(locality),
        health,
        share: share * clusterShare,
        state: typeof reach === 'object' ? 'down' : (reach ?? 'unknown'),
        failure,
      } satisfies ExplainedEndpoint;
    })
    .sort((a, b) => isDown(b) - isDown(a) || b.share - a.share);
}
