import { isUsable, mapEndpoints } from '../resources/cluster/endpoints';
import type { Cluster, Endpoint, Endpoints, Locality } from '../resources/model/clusters';
import type { Timer } from '../util/clock';
import type { Host, HostCheck } from './host';
import type { HostSet } from './host-set';
import type { CallEnded, CallObserver } from './lease';
import type { OutlierDetector } from './outlier-detector';
import type { ClusterHealth, HealthService, HealthWatch, Verdict } from './services';
import type { Connection } from './transport';

interface Listed {
  readonly key: string;
  readonly endpoint: Endpoint;
  readonly locality: Locality;
}

const HEALTHY: Verdict = { health: 'HEALTHY' };
/** A large cluster rests between passes, or each endpoint that failed in turn would cost one. */
const LARGE = 200;
const REST_MS_EACH = 0.05;
const IMMEDIATE_FAIL = 'x-envoy-immediate-health-check-fail';

class CheckedHost implements HostCheck {
  readonly watch: HealthWatch;
  verdict: Verdict | undefined;

  constructor(
    readonly listed: Listed,
    health: ClusterHealth,
    /** It stands until the checks have one of their own. */
    inherited: Verdict | undefined,
    probed: (entry: CheckedHost, passed: boolean) => void,
  ) {
    this.watch = health.watch(listed.endpoint, listed.locality, passed => probed(this, passed));
    this.verdict = this.watch.verdict ?? inherited;
  }

  get failure(): string | undefined {
    return this.verdict?.failure;
  }

  get pending(): boolean {
    return !this.verdict;
  }

  readonly callEnded: CallEnded = (_, trailers) => {
    if (trailers.get(IMMEDIATE_FAIL).length > 0) this.watch.exclude();
  };
}

/**
 * What active health checks say of one balancer's endpoints. It is laid over what the control plane
 * says of them, so that priorities, localities and panic treat both alike.
 */
export class CheckedHosts implements CallObserver {
  detector: OutlierDetector | undefined;
  private entries = new Map<string, CheckedHost>();
  private byEndpoint = new Map<Endpoint, CheckedHost>();
  private health: ClusterHealth | undefined;
  private isUsed = false;
  /** Those whose verdicts have yet to be taken up, which happens as the hosts are laid out. */
  private readonly moved = new Set<CheckedHost>();
  private due: Timer | undefined;
  private restsUntil = -Infinity;

  constructor(
    private readonly owner: HostSet<Connection>,
    private readonly service: HealthService,
  ) {}

  /** Follows the owner's cluster and endpoints. Its hosts must be laid out afterwards. */
  update(): void {
    const { owner, entries: old, health: oldHealth } = this;
    const health = (this.health = this.service.join(owner.cluster, owner.transport.ownTls));
    if (this.isUsed) health.used();
    this.moved.clear();
    this.entries = new Map();
    this.byEndpoint = new Map();
    for (const locality of owner.endpoints.priorities.flat()) {
      for (const endpoint of locality.endpoints) {
        if (endpoint.healthChecks?.disabled) continue;
        const key = owner.keyOf(endpoint, locality);
        // A host that was serving before it had checks does not stop to wait for them.
        const isServing = !old.has(key) && owner.hosts.has(key);
        const inherited = isServing ? HEALTHY : old.get(key)?.verdict;
        const entry =
          this.entries.get(key) ??
          new CheckedHost({ key, endpoint, locality }, health, inherited, this.probed);
        this.entries.set(key, entry);
        this.byEndpoint.set(endpoint, entry);
      }
    }
    // These close last, so that the checks of an endpoint that stays are never let go.
    for (const { watch } of old.values()) watch.close();
    oldHealth?.close();
  }

  of(key: string): HostCheck | undefined {
    return this.entries.get(key);
  }

  /** The owner's endpoints, each with the worse of its two healths. */
  judged(): Endpoints {
    return mapEndpoints(this.owner.endpoints, each => this.judge(each));
  }

  *failing(): Iterable<Listed> {
    for (const { listed, failure } of this.entries.values()) {
      if (failure !== undefined) yield { ...listed, endpoint: this.judge(listed.endpoint) };
    }
  }

  used(): void {
    if (this.isUsed) return;
    this.isUsed = true;
    this.health?.used();
  }

  callStarted({ check }: Host): CallEnded | undefined {
    return check instanceof CheckedHost ? check.callEnded : undefined;
  }

  close(): void {
    this.due?.cancel();
    for (const { watch } of this.entries.values()) watch.close();
    this.health?.close();
    this.health = undefined;
  }

  private judge(endpoint: Endpoint): Endpoint {
    return withVerdict(endpoint, this.byEndpoint.get(endpoint)?.verdict, this.owner.cluster);
  }

  private readonly probed = (entry: CheckedHost, passed: boolean): void => {
    const { owner } = this;
    const { verdict: previous } = entry;
    const { verdict = previous } = entry.watch;
    const host = owner.hosts.get(entry.listed.key);
    if (host && passed && !verdict?.failure && owner.cluster.healthChecks?.endsEjections) {
      this.detector?.pardon(host);
    }
    if (verdict === previous) return;
    if (verdict?.health !== (previous ?? HEALTHY).health) return this.layOutSoon(entry);
    entry.verdict = verdict;
    host?.publish();
  };

  /** A burst of changes costs one pass over the endpoints. */
  private layOutSoon(entry: CheckedHost): void {
    this.moved.add(entry);
    if (this.due) return;
    const { clock } = this.owner;
    const waitMs = this.restsUntil - clock.now();
    const immediate = waitMs > 0 ? undefined : setImmediate(this.layOut);
    this.due = immediate
      ? { cancel: () => clearImmediate(immediate) }
      : clock.after(waitMs, this.layOut);
  }

  private readonly layOut = (): void => {
    const { owner, entries } = this;
    const moved = [...this.moved];
    this.moved.clear();
    this.due = undefined;
    for (const entry of moved) entry.verdict = entry.watch.verdict ?? entry.verdict;
    owner.verdictsChanged();
    for (const { listed } of moved) owner.hosts.get(listed.key)?.publish();
    this.detector?.hostsChanged();
    if (entries.size > LARGE) this.restsUntil = owner.clock.now() + entries.size * REST_MS_EACH;
  };
}

/** The endpoint with the worse of two healths: the control plane's, and that of its checks. */
export function withVerdict(
  endpoint: Endpoint,
  verdict: Verdict | undefined,
  { panicThreshold }: Cluster,
): Endpoint {
  const { health } = verdict ?? HEALTHY;
  if (health === 'HEALTHY' || health === endpoint.health || endpoint.health === 'DRAINING')
    return endpoint;
  // Without the rule `spillsByHealth` there is no level for degraded endpoints, so none is used.
  const canDegrade = isUsable(endpoint) && panicThreshold !== undefined;
  return health !== 'DEGRADED' || canDegrade ? { ...endpoint, health } : endpoint;
}
