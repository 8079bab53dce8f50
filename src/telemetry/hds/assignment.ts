import { tlsFor } from '../../resources/cluster/socket-match';
import type { TlsOwner } from '../../security/dialer';
import { ProbePacer, type Schedule, type Task } from '../../upstream/health/check-loop';
import { asMatched, type Checked, HealthChecker } from '../../upstream/health/checker';
import type { Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { type EndpointHealth, type HealthReport, HealthStatus } from '../../wire/hds';
import type { AssignedCluster, AssignedEndpoint } from './specifier';

const PROBES_PER_SECOND = 1000;
const BURST = 100;
const TICK_MS = 10;

/** The endpoints that a Health Discovery Service has assigned, and their checkers. */
export class Assignment {
  private clusters: readonly AssignedCluster[] = [];
  /** An endpoint that is not probed has none. */
  private checkers = new Map<AssignedEndpoint, HealthChecker>();
  private byKey = new Map<string, HealthChecker>();
  private readonly schedule: Schedule;

  constructor(private readonly owner: TlsOwner) {
    // The traffic is other clients', so `no_traffic_interval` would be wrong.
    this.schedule = { pacer: new RateLimitedPacer(owner.env), hasTraffic: true, isAwaited: false };
  }

  /** What the checks ask for while every endpoint is healthy. */
  get probesPerSecond(): number {
    let total = 0;
    for (const { checks, localities } of this.clusters) {
      const rate = checks.reduce((sum, { intervals }) => sum + 1000 / intervals.healthyMs, 0);
      for (const { endpoints } of localities) total += rate * endpoints.length;
    }
    return total;
  }

  /** An endpoint whose probes stay the same keeps its state, its schedule and its connection. */
  replace(clusters: readonly AssignedCluster[]): void {
    const checkers = new Map<AssignedEndpoint, HealthChecker>();
    const byKey = new Map<string, HealthChecker>();
    for (const cluster of clusters) {
      const { checks, localities } = cluster;
      for (const locality of checks.length > 0 ? localities : []) {
        for (const endpoint of locality.endpoints) {
          if (endpoint.healthChecks?.disabled) continue;
          const checked = { cluster, checks, endpoint, locality };
          const key = keyOf(checked);
          const checker =
            byKey.get(key) ??
            this.byKey.get(key) ??
            new HealthChecker(checked, this.schedule, this.owner, () => undefined);
          byKey.set(key, checker);
          checkers.set(endpoint, checker);
        }
      }
    }
    for (const [key, checker] of this.byKey) if (!byKey.has(key)) checker.close();
    this.clusters = clusters;
    this.checkers = checkers;
    this.byKey = byKey;
  }

  report(): HealthReport {
    // This list is deprecated, but older servers read nothing else.
    const flat: EndpointHealth[] = [];
    const clusterEndpointsHealth = this.clusters.map(({ name, localities }) => ({
      clusterName: name,
      localityEndpointsHealth: localities.map(({ region, zone, subZone, endpoints }) => ({
        locality: { region, zone, subZone },
        endpointsHealth: endpoints.map(endpoint => {
          const healthStatus = statusOf(this.checkers.get(endpoint));
          const health = { endpoint: { address: endpoint.reportedAs }, healthStatus };
          flat.push(health);
          return health;
        }),
      })),
    }));
    return { endpointsHealth: flat, clusterEndpointsHealth };
  }
}

function statusOf(checker: HealthChecker | undefined): EndpointHealth['healthStatus'] {
  if (!checker) return HealthStatus.UNKNOWN;
  // As in Envoy, it is unhealthy until it has passed: to a server, UNKNOWN means usable.
  const health = checker.verdict?.health ?? 'UNHEALTHY';
  return HealthStatus[health === 'DRAINING' ? 'UNHEALTHY' : health];
}

/** It is equal when the probes would be. The locality plays no part, so an endpoint may move. */
function keyOf(checked: Checked): string {
  const { cluster, checks, endpoint } = checked;
  const settings = checks.map(check => {
    const matched = asMatched(checked, check);
    const tls = cluster.security && tlsFor(cluster.security, matched.endpoint, matched.locality);
    return [check.key.value, tls?.key];
  });
  const { address, additionalAddresses, healthChecks } = endpoint;
  return JSON.stringify([
    cluster.name,
    cluster.connection,
    address,
    additionalAddresses,
    healthChecks,
    settings,
  ]);
}

/** Also limits how many probes begin in a second, whatever intervals their checks ask for. */
class RateLimitedPacer extends ProbePacer {
  private readonly due = new Set<Task>();
  private allowance = BURST;
  private countedAt: number;
  private tick: Timer | undefined;

  constructor(private readonly env: Environment) {
    super(env.clock);
    this.countedAt = env.clock.now();
  }

  override add(task: Task): void {
    this.due.add(task);
    if (!this.tick) this.release();
  }

  override remove(task: Task): void {
    super.remove(task);
    if (!this.due.delete(task) || this.due.size > 0) return;
    this.tick?.cancel();
    this.tick = undefined;
  }

  private release(): void {
    const { clock } = this.env;
    const now = clock.now();
    const earned = ((now - this.countedAt) * PROBES_PER_SECOND) / 1000;
    this.allowance = Math.min(this.allowance + earned, BURST);
    this.countedAt = now;
    for (const task of this.due) {
      if (this.allowance < 1) break;
      this.allowance--;
      this.due.delete(task);
      super.add(task);
    }
    this.tick = this.due.size > 0 ? clock.after(TICK_MS, () => this.release()) : undefined;
  }
}

/** Completes a sentence about a server that asks for more probes than will be made. */
export function excessOf(probesPerSecond: number): string | undefined {
  if (probesPerSecond <= PROBES_PER_SECOND) return undefined;
  return `asks for over ${PROBES_PER_SECOND} probes a second, so they are made less often`;
}
