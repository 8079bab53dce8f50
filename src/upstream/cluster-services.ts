import type { Host } from '../lb/host';
import type {
  ClusterMonitor,
  ClusterServices,
  ClusterShare,
  ClusterUser,
  HealthService,
  LoadRecorder,
} from '../lb/services';
import type { Cluster } from '../resources/model/clusters';
import type { Certificates } from '../security/certificates';
import type { Environment } from '../util/environment';
import type { HealthRegistry } from './health/registry';

/** Reports load to one management server. */
interface LoadReporter {
  readonly store: {
    join(
      cluster: string,
      reporting: NonNullable<Cluster['loadReporting']>,
    ): LoadRecorder & { close(): void };
  };
  close(): Promise<void>;
}

type Counter = ClusterShare['requests'] & { users: number };

/** Counts calls by cluster and EDS name, whichever channel makes them (gRFC A27, A32). */
export class SharedClusterServices implements ClusterServices {
  private readonly counters = new Map<string, Counter>();
  /** These counters had calls in flight when their last user left, and must be found again. */
  private readonly draining = new Set<string>();
  private sweepAt = 0;
  private readonly reportersByServer = new Map<number, LoadReporter>();
  private readonly usersByCluster = new Map<string, Set<{ user: ClusterUser }>>();
  private currentMonitor: ClusterMonitor | undefined;
  private registry: HealthRegistry | undefined;
  private closed: Promise<unknown> | undefined;

  /** `newLoadReporter` gives undefined for a server that is no longer in use. */
  constructor(
    private readonly owner: { readonly env: Environment; readonly certificates: Certificates },
    private readonly newLoadReporter: (server: number) => LoadReporter | undefined,
  ) {}

  get health(): HealthService {
    const { HealthRegistry } = require('./health/registry') as typeof import('./health/registry');
    return (this.registry ??= new HealthRegistry(this.owner));
  }

  get monitor(): ClusterMonitor | undefined {
    return this.currentMonitor;
  }

  set monitor(monitor: ClusterMonitor | undefined) {
    this.currentMonitor = monitor;
    for (const users of this.usersByCluster.values())
      for (const { user } of users) user.monitorChanged();
  }

  /** An address comes once for each channel or dispatcher that uses the cluster. */
  *hostsOf(name: string): Iterable<Host> {
    for (const { user } of this.usersByCluster.get(name) ?? []) yield* user.hosts();
  }

  join({ name, discovery, loadReporting }: Cluster, user?: ClusterUser): ClusterShare {
    const key = JSON.stringify([name, discovery.kind === 'eds' ? discovery.name : '']);
    const requests = this.counters.get(key) ?? {
      active: 0,
      pending: 0,
      retries: 0,
      connections: 0,
      users: 0,
    };
    this.counters.set(key, requests);
    requests.users++;
    const load =
      loadReporting && this.reporterTo(loadReporting.server)?.store.join(name, loadReporting);
    // A user joins anew before it closes its old share, so each share has an entry of its own.
    const entry = user && { user };
    const { usersByCluster } = this;
    if (entry) usersByCluster.set(name, (usersByCluster.get(name) ?? new Set()).add(entry));
    const close = (): void => {
      load?.close();
      const users = usersByCluster.get(name);
      if (entry && users?.delete(entry) && users.size === 0) usersByCluster.delete(name);
      if (--requests.users > 0) return;
      if (requests.active === 0) this.counters.delete(key);
      else if (this.draining.add(key).size > this.sweepAt) this.sweep();
    };
    return { requests, load, close };
  }

  /** Resolves when the last load reports have gone, however often it is called. */
  async close(): Promise<void> {
    this.registry?.close();
    const reporters = [...this.reportersByServer.values()];
    await (this.closed ??= Promise.all(reporters.map(each => each.close())));
  }

  /** Sends a last report to a server that is no longer a source of anything. */
  retire(server: number): void {
    void this.reportersByServer.get(server)?.close();
    this.reportersByServer.delete(server);
  }

  private reporterTo(server: number): LoadReporter | undefined {
    const known = this.reportersByServer.get(server);
    if (known || this.closed) return known;
    const reporter = this.newLoadReporter(server);
    if (reporter) this.reportersByServer.set(server, reporter);
    return reporter;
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
