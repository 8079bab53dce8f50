// The chain from a route table on. It knows nothing of where the table and its clusters came from.
import type { Host } from '../../lb/host';
import type { ResolvedCluster } from '../../resources/model/target';
import type { UpstreamTls } from '../../resources/model/tls';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { plural } from '../../util/text';
import type { RouteTable } from '../../watchers/graph/route-table';
import { explainCluster } from './clusters';
import type { Prober } from './probe';
import type { Candidate } from './reach';
import type { Report } from './report';
import { walkRoutes } from './walk-routes';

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
  const shares = [...walkRoutes(table, around.env, report)].sort(([, a], [, b]) => b - a);
  if (shares.length === 0) return;
  const byName = new Map(shares);
  const clusters = await around.clusters([...byName.keys()]);
  const candidates = await Promise.all(
    clusters.map(each => explainCluster(each, byName.get(each.name) ?? 0, around, report)),
  );
  if (clusters.some(({ error }) => !error)) summarize(candidates.flat(), report);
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
