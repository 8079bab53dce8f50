// Where one cluster's requests go, or why they go nowhere.
import { describeFailure } from '../../lb/failure';
import type { Host } from '../../lb/host';
import type { Cluster, Endpoints } from '../../resources/model/clusters';
import type { ResolvedCluster } from '../../resources/model/target';
import { percent } from '../../routing/describe';
import { messageOf, XdsError } from '../../util/errors';
import { listSome, printable, quote } from '../../util/text';
import { localityName } from '../dump/clusters';
import { endpointShares } from '../dump/shares';
import { type Candidate, surveyEndpoints } from './reach';
import type { Report } from './report';
import type { ExplainedEndpoint } from './types';
import type { Surroundings } from './walk';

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
  around: Surroundings,
  report: Report,
): Promise<Candidate[]> {
  const { name, members } = resolved;
  const isHttp = report.request.protocol === 'http';
  const leaves = await Promise.all((members ?? [resolved]).map(m => survey(m, isHttp, around)));
  const serving = leaves.find(leaf => !leaf.error);
  const error = serving ? refusalOf(serving.resolved, around) : failureOf(resolved, leaves);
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
  around: Surroundings,
): Promise<Leaf> {
  const { name, cluster, endpoints, error } = resolved;
  if (!cluster || !endpoints) return { resolved, candidates: [], error };
  if (isHttp && cluster.http?.problem) {
    const problem = `Cluster ${quote(name)} cannot take HTTP requests: ${cluster.http.problem}`;
    return { resolved, candidates: [], error: new XdsError('RESOURCE_INVALID', problem) };
  }
  const candidates = await surveyEndpoints(cluster, endpoints, around);
  return { resolved, candidates, error: whyUnreachable(cluster, endpoints, candidates) };
}

function whyUnreachable(
  cluster: Cluster,
  endpoints: Endpoints,
  candidates: readonly Candidate[],
): XdsError | undefined {
  if (candidates.every(({ isShunned }) => isShunned)) {
    return describeFailure(
      cluster,
      endpoints,
      [],
      candidates.flatMap(({ sick }) => sick ?? []),
    );
  }
  const down = candidates.flatMap(({ endpoint: { address }, reach }) =>
    typeof reach === 'object' ? { address, failure: reach.failure } : [],
  );
  const [first] = down;
  if (!first || candidates.some(({ reach }) => reach === 'up')) return undefined;
  const all = candidates.length;
  // Probes are spread over the whole list. Other failures say nothing of the endpoints left.
  if (down.length < all && !candidates.some(each => each.wasProbed)) return undefined;
  const { address, failure } = first;
  const every = all > 1 ? `any of its ${all} endpoints` : 'its endpoint';
  const which = down.length < all ? `any of the ${down.length} endpoints tried, of ${all}` : every;
  const isIdentity = failure instanceof XdsError;
  return new XdsError(
    isIdentity ? failure.code : 'ENDPOINTS_UNREACHABLE',
    `Cluster ${quote(cluster.name)} cannot connect ${isIdentity ? 'securely ' : ''}to ${which}. ` +
      `${address}: ${messageOf(failure)}`,
  );
}

function failureOf({ name, members }: ResolvedCluster, leaves: Leaf[]): XdsError | undefined {
  const errors = leaves.flatMap(({ error }) => error ?? []);
  if (!members || !errors[0]) return errors[0];
  const reasons = listSome(errors, ({ message }) => `(${message})`);
  const problem = `No member of aggregate cluster ${quote(name)} is usable: ${reasons}`;
  return new XdsError(errors[0].code, problem);
}

/** What would turn away every request, though there are endpoints to take it. */
function refusalOf(leaf: ResolvedCluster, around: Surroundings): XdsError | undefined {
  const subject = `Cluster ${quote(leaf.name)}`;
  const drop = leaf.endpoints?.drops.find(({ fraction }) => fraction >= 1);
  if (drop) {
    const why = `the control plane's drop_overloads has category ${quote(drop.category)} at 100%`;
    return new XdsError('DROPPED', `${subject} drops every request: ${why}`);
  }
  const active = [...around.hostsOf(leaf.name)].reduce((sum, host) => sum + host.activeCalls, 0);
  const limit = leaf.cluster?.maxRequests ?? Infinity;
  if (active < limit) return undefined;
  const why = `circuit_breakers.thresholds.max_requests is ${limit}`;
  return new XdsError('CIRCUIT_OPEN', `${subject} has ${active} in flight, and ${why}`);
}

function warnOf({ resolved, candidates, error }: Leaf, isUsed: boolean, report: Report): void {
  if (error) return report.warn('endpoints', error.message);
  const subject = `Cluster ${quote(resolved.name)}`;
  for (const { endpoint, reach, sick, isShunned } of candidates) {
    if (sick && !isShunned) {
      const why = `so few are healthy that it is used all the same (${sick.check?.failure})`;
      report.warn(
        'endpoints',
        `${subject} has ${endpoint.address} failing its health check, but ${why}`,
      );
    }
    if (typeof reach !== 'object') continue;
    const link = reach.failure instanceof XdsError ? 'identity' : 'endpoints';
    report.warn(link, `${subject} cannot use ${endpoint.address}: ${messageOf(reach.failure)}`);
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
  // Shares need only a host's address, state and check, so a probe's finding can stand in for one.
  const hostsOf = (name: string): Host[] =>
    [...(byName.get(name) ?? [])].map(([address, { reach, isLive, check }]) => {
      const hasFailed = failed.has(name) || typeof reach === 'object';
      const state = hasFailed ? 'failed' : isLive ? 'ready' : 'idle';
      return { address, state, check } as Host;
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
