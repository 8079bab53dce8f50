// What explaining a request involves in every kind of mesh: holding its target open until a
// deadline, and walking from its route table to the endpoints.
import type { Host } from '../../lb/host';
import type { UpstreamTls } from '../../resources/model/tls';
import type { Certificates } from '../../security/certificates';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { plural } from '../../util/text';
import type { RouteTable } from '../../watchers/graph/route-table';
import type { WatchOwner } from '../../watchers/watch';
import { explainCluster } from './clusters';
import { Deadline, ExplainedGraph } from './graph';
import { type Candidate, Prober } from './reach';
import { ExplanationBuilder } from './report';
import { ExplainedRequest } from './request';
import type { ExplainOptions } from './types';
import { walkRoutes } from './walk-routes';

/** This is longer than the 15 s after which a resource is known to be missing. */
const TIMEOUT_MS = 20_000;

export type Table = Pick<RouteTable, 'listener' | 'http' | 'routeConfiguration' | 'virtualHost'>;

export type ExplainedMesh = ConstructorParameters<typeof ExplainedGraph>[0] &
  WatchOwner & {
    readonly env: Environment;
    readonly certificates: Certificates;
    readonly services: { hostsOf(cluster: string): Iterable<Host> };
  };

/** How to find out whether a cluster's endpoints can be reached. */
export interface EndpointChecks {
  readonly env: Environment;
  /** It is unset if no connection may be made. */
  readonly prober: Prober | undefined;
  readonly hostsOf: (cluster: string) => Iterable<Host>;
  /** Says why no handshake could be begun, if none could. */
  readonly checkCertificates: (tls: UpstreamTls) => Promise<XdsError | undefined>;
}

export interface ExplainContext {
  readonly graph: ExplainedGraph;
  readonly deadline: Deadline;
  readonly report: ExplanationBuilder;
  /**
   * Follows the routes to their clusters' endpoints, and returns those clusters' names.
   * `whyPending` says what a cluster that has not come in time is waiting for.
   */
  readonly walk: (table: Table, whyPending: (cluster: string) => XdsError) => Promise<string[]>;
}

/**
 * Holds the target open while `follow` runs. `setup` sums up the client's own settings. Rejects
 * only if the arguments make no sense.
 */
export async function withTarget(
  mesh: ExplainedMesh,
  target: string,
  options: ExplainOptions,
  setup: string,
  follow: (context: ExplainContext) => Promise<void>,
): Promise<ExplanationBuilder> {
  const { probe = true } = options;
  const report = new ExplanationBuilder(new ExplainedRequest(target, options));
  report.checked('bootstrap', setup);
  const deadline = deadlineOf(options);
  const watch = { close: deadline.end };
  const checks: EndpointChecks = {
    env: mesh.env,
    prober: probe ? new Prober(deadline) : undefined,
    hostsOf: name => mesh.services.hostsOf(name),
    checkCertificates: tls => checkCertificates(mesh.certificates, tls, deadline),
  };
  let opened: ExplainedGraph | undefined;
  try {
    const graph = (opened = new ExplainedGraph(mesh, report.request, deadline));
    mesh.opened(watch);
    const walk: ExplainContext['walk'] = async (table, whyPending) => {
      const shares = new Map(
        [...walkRoutes(table, mesh.env, report)].sort(([, a], [, b]) => b - a),
      );
      const names = [...shares.keys()];
      const clusters = names.length > 0 ? await graph.clusters(names, whyPending) : [];
      const candidates = await Promise.all(
        clusters.map(each => explainCluster(each, shares.get(each.name) ?? 0, checks, report)),
      );
      if (clusters.some(({ error }) => !error)) summarize(candidates.flat(), report);
      return names;
    };
    await follow({ graph, deadline, report, walk });
  } catch (error) {
    if (!(error instanceof XdsError)) throw error;
    report.fail({ error, share: 1 });
  } finally {
    deadline.end();
    opened?.close();
    mesh.closed(watch);
  }
  return report;
}

export function deadlineOf({ timeoutMs = TIMEOUT_MS, signal }: ExplainOptions): Deadline {
  if (typeof timeoutMs !== 'number' || !(timeoutMs >= 0)) {
    throw new TypeError('`timeoutMs` must be a number of milliseconds');
  }
  return new Deadline(timeoutMs, signal);
}

async function checkCertificates(
  certificates: Certificates,
  tls: UpstreamTls,
  deadline: Deadline,
): Promise<XdsError | undefined> {
  const handle = certificates.open(tls, 'client');
  const isReady = await deadline.within(handle.ready().then(() => true));
  const material = isReady ? handle.current() : undefined;
  handle.close();
  if (material && !(material instanceof XdsError)) return undefined;
  const why = material?.message ?? 'they had not arrived when the wait ended';
  return new XdsError('CERTIFICATE_UNAVAILABLE', `TLS certificates are unavailable: ${why}`);
}

function summarize(candidates: readonly Candidate[], report: ExplanationBuilder): void {
  const up = candidates.filter(({ reach }) => reach === 'up');
  const untried = candidates.filter(({ reach }) => !reach).length;
  const total = plural(candidates.length, 'usable endpoint');
  report.checked(
    'endpoints',
    `${up.length} up of ${total}${untried ? `; ${untried} not tried` : ''}`,
  );
  if (candidates.length === 0) return;
  const secured = candidates.filter(({ tls, endpoint }) => tls ?? endpoint.peer);
  if (secured.length === 0) {
    return report.checked('identity', 'nothing asks for TLS, so requests are in plaintext');
  }
  const isProven = secured.some(({ reach, isLive }) => isLive && reach === 'up');
  if (isProven) report.checked('identity', 'TLS is asked for, and this process is connected');
  else if (secured.some(({ endpoint, reach }) => endpoint.peer && reach === 'up')) {
    report.checked('identity', 'a handshake proved the identity that discovery gave');
  } else if (secured.some(({ isLive }) => !isLive)) {
    report.checked('identity', 'the certificates are at hand; no handshake was tried');
  }
}
