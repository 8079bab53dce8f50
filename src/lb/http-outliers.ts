import type { Cluster, Endpoints, OutlierDetection, StreakRule } from '../resources/model/clusters';
import type { Environment } from '../util/environment';
import type { Host } from './host';
import type { CallEnded, Outcome } from './lease';
import { OutlierDetector } from './outlier-detector';
import type { EjectionReason } from './services';

interface Watched {
  readonly cluster: Cluster;
  readonly endpoints: Endpoints;
  readonly hosts: ReadonlyMap<string, Host>;
  readonly tiers: readonly { readonly groups: readonly { readonly hosts: readonly Host[] }[] }[];
}

type Kind = 'serverErrors' | 'gatewayFailures' | 'localFailures';
type Streaks = Record<Kind, number> & { readonly ended: CallEnded };

const REASONS: Record<Kind, EjectionReason> = {
  serverErrors: 'consecutive_5xx',
  gatewayFailures: 'consecutive_gateway_failure',
  localFailures: 'consecutive_local_origin_failure',
};

const GRPC_CANCELLED = 1;
/** The gRPC codes that Envoy counts as a 5xx, and which. */
const GRPC_SERVER_ERRORS = new Map([
  [2, 500], // UNKNOWN
  [4, 504], // DEADLINE_EXCEEDED
  [12, 501], // UNIMPLEMENTED
  [13, 500], // INTERNAL
  [14, 503], // UNAVAILABLE
  [15, 500], // DATA_LOSS
]);
const IN_PANIC = 'its priority is below healthy_panic_threshold, with fail_traffic_on_panic';

/** Outlier detection as Envoy does it, which also ejects a host at once for failures in a row. */
export class HttpOutlierDetector extends OutlierDetector {
  private readonly streaks = new WeakMap<Host, Streaks>();
  private closed = false;

  constructor(
    config: OutlierDetection,
    private readonly watched: Watched,
    env: Environment,
    onEjected: (reason: EjectionReason) => void,
  ) {
    super(config, () => watched.hosts.values(), env, onEjected);
  }

  override hostsChanged(): void {
    this.apply([...this.hosts()]);
  }

  override callStarted(host: Host): CallEnded {
    let streaks = this.streaks.get(host);
    if (!streaks) {
      const ended: CallEnded = (_, __, outcome) => {
        if (outcome !== undefined && outcome !== GRPC_CANCELLED && !this.closed)
          this.record(host, created, outcome);
      };
      const created = { serverErrors: 0, gatewayFailures: 0, localFailures: 0, ended };
      this.streaks.set(host, (streaks = created));
    }
    return streaks.ended;
  }

  override close(): void {
    this.closed = true;
    super.close();
  }

  protected override hasRoom(ejected: number, total: number): boolean {
    const { http, maxEjectionPercent } = this.config;
    if (ejected === 0 && http?.alwaysEjectOne) return true;
    return (100 * (ejected + 1)) / total <= maxEjectionPercent;
  }

  /** A priority in panic has too few hosts left, with nowhere to spill, and uses all or none. */
  protected override apply(hosts: readonly Host[]): void {
    const { cluster, endpoints, tiers } = this.watched;
    const levels = tiers.map(({ groups }) => {
      const members = groups.flatMap(group => group.hosts);
      const left = members.filter(host => !this.tallyOf(host).ejected).length;
      return { members, share: left / (members.length || 1) };
    });
    const isShort =
      levels.reduce((sum, { share }) => sum + share, 0) * endpoints.overprovisioning < 1;
    const panicking = levels.filter(
      ({ share }) => isShort && share < (cluster.panicThreshold ?? 0),
    );
    const inPanic = new Set(panicking.flatMap(({ members }) => members));
    const fails = cluster.policy.zoneAware?.failsOnPanic ?? false;
    for (const host of inPanic) {
      if (host.ejected !== fails) host.setEjected(fails, fails ? IN_PANIC : undefined);
    }
    super.apply(hosts.filter(host => !inPanic.has(host)));
  }

  private record(host: Host, streaks: Streaks, outcome: Outcome): void {
    const rules = this.config.http;
    const tally = this.tallyOf(host);
    if (!rules) return;
    const step = (kind: Kind, rule: StreakRule, failed: boolean): void => {
      // A host comes back from ejection with a clean slate.
      streaks[kind] = failed && !tally.ejected ? streaks[kind] + 1 : 0;
      if (rule.length === 0 || streaks[kind] < rule.length) return;
      streaks[kind] = 0;
      if (rule.enforcing > 0) this.eject(host, streaks, rule, REASONS[kind]);
    };
    const isLocal = outcome === 'local_failure';
    if (rules.localOrigin) {
      tally.local[isLocal ? 'failures' : 'successes']++;
      step('localFailures', rules.localOrigin.failures, isLocal);
      if (isLocal) return;
    }
    const status = isLocal ? 503 : (GRPC_SERVER_ERRORS.get(outcome) ?? outcome);
    const failed = status >= 500 && status < 600;
    if (failed) tally.failures++;
    else tally.successes++;
    step('gatewayFailures', rules.gatewayFailures, status >= 502 && status <= 504);
    step('serverErrors', rules.serverErrors, failed);
  }

  private eject(host: Host, streaks: Streaks, rule: StreakRule, reason: EjectionReason): void {
    const hosts = [...this.hosts()];
    // It may have been removed while the request was in flight.
    if (!hosts.includes(host)) return;
    this.ejector(hosts, this.env.clock.now())(host, rule, reason);
    if (!this.tallyOf(host).ejected) return;
    streaks.serverErrors = streaks.gatewayFailures = streaks.localFailures = 0;
    this.apply(hosts);
  }
}
