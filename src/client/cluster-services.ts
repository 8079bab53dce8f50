import type { Host } from '../lb/host';
import type {
  ClusterMonitor,
  ClusterServices,
  ClusterShare,
  ClusterUser,
  HealthService,
} from '../lb/services';
import type { Cluster } from '../resources/model/clusters';
import type { Certificates } from '../security/certificates';
import type { Link } from '../sources/grpc/discovery-stream';
import type { LoadReporter } from '../telemetry/load-reporter';
import type { HealthRegistry } from '../upstream/health/registry';
import type { ServerSettings } from './server';

interface Counter {
  active: number;
  pending: number;
  retries: number;
  users: number;
}

class Share implements ClusterShare {
  constructor(
    readonly name: string,
    /** Of its counter. */
    readonly key: string,
    readonly requests: Counter,
    readonly load: (ClusterShare['load'] & { close(): void }) | undefined,
    readonly user: ClusterUser | undefined,
    private readonly owner: { leave(share: Share): void },
  ) {}

  close(): void {
    this.load?.close();
    this.owner.leave(this);
  }
}

/** Counts calls by cluster and EDS name, whichever channel makes them (gRFC A27, A32). */
export class SharedClusterServices implements ClusterServices {
  private readonly counters = new Map<string, Counter>();
  /** Counters that had calls in flight when their last user left, and must be found again. */
  private readonly draining = new Set<string>();
  private sweepAt = 0;
  /** By server. */
  private readonly reporters = new Map<number, LoadReporter>();
  /** By cluster name. */
  private readonly shares = new Map<string, Set<Share>>();
  private currentMonitor: ClusterMonitor | undefined;
  private registry: HealthRegistry | undefined;
  private closed: Promise<unknown> | undefined;

  constructor(
    private readonly settings: ServerSettings,
    private readonly linkTo: (server: number) => Link | undefined,
    private readonly certificates: () => Certificates,
  ) {}

  get health(): HealthService {
    const { HealthRegistry } =
      require('../upstream/health/registry') as typeof import('../upstream/health/registry');
    const { certificates } = this;
    return (this.registry ??= new HealthRegistry({
      env: this.settings.env,
      get certificates() {
        return certificates();
      },
    }));
  }

  get monitor(): ClusterMonitor | undefined {
    return this.currentMonitor;
  }

  set monitor(monitor: ClusterMonitor | undefined) {
    this.currentMonitor = monitor;
    for (const shares of this.shares.values())
      for (const { user } of shares) user?.monitorChanged();
  }

  /** An address comes once for each channel or dispatcher that uses the cluster. */
  *hostsOf(name: string): Iterable<Host> {
    for (const { user } of this.shares.get(name) ?? []) yield* user?.hosts() ?? [];
  }

  join({ name, discovery, loadReporting }: Cluster, user?: ClusterUser): ClusterShare {
    const key = JSON.stringify([name, discovery.kind === 'eds' ? discovery.name : '']);
    const requests = this.counters.get(key) ?? { active: 0, pending: 0, retries: 0, users: 0 };
    this.counters.set(key, requests);
    requests.users++;
    const load =
      loadReporting && this.reporterTo(loadReporting.server)?.store.join(name, loadReporting);
    const shares = this.shares.get(name) ?? new Set();
    const share = new Share(name, key, requests, load, user, this);
    shares.add(share);
    this.shares.set(name, shares);
    return share;
  }

  /** For a share that is closing. */
  leave(share: Share): void {
    const { name, key, requests } = share;
    const shares = this.shares.get(name);
    if (shares?.delete(share) && shares.size === 0) this.shares.delete(name);
    if (--requests.users > 0) return;
    if (requests.active === 0) this.counters.delete(key);
    else if (this.draining.add(key).size > this.sweepAt) this.sweep();
  }

  /** Resolves when the last load reports have gone, however often it is called. */
  async close(): Promise<void> {
    this.registry?.close();
    await (this.closed ??= Promise.all([...this.reporters.values()].map(each => each.close())));
  }

  /** Sends a last report to a server that is no longer a source of anything. */
  retire(server: number): void {
    void this.reporters.get(server)?.close();
    this.reporters.delete(server);
  }

  private reporterTo(id: number): LoadReporter | undefined {
    const link = this.closed ? undefined : this.linkTo(id);
    if (link && !this.reporters.has(id)) {
      const { LoadReporter } =
        require('../telemetry/load-reporter') as typeof import('../telemetry/load-reporter');
      const { node, rules, env } = this.settings;
      this.reporters.set(id, new LoadReporter(link, node, rules, env));
    }
    return this.reporters.get(id);
  }

  private sweep(): void {
    for (const key of this.draining) {
      const { users = 0, active = 0 } = this.counters.get(key) ?? {};
      if (users + active === 0) this.counters.delete(key);
      if (users > 0 || active === 0) this.draining.delete(key);
    }
    this.sweepAt = 2 * this.draining.size;
  }
}
