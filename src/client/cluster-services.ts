import type { ClusterServices, ClusterShare } from '../lb/services';
import type { Cluster } from '../resources/model/clusters';

interface Counter {
  active: number;
  users: number;
}

/** Counts calls by cluster and EDS name, whichever channel makes them (gRFC A32). */
export class SharedClusterServices implements ClusterServices {
  private readonly counters = new Map<string, Counter>();
  /** Counters that had calls in flight when their last user left, and must be found again. */
  private readonly draining = new Set<string>();
  private sweepAt = 0;

  join({ name, discovery }: Cluster): ClusterShare {
    const key = JSON.stringify([name, discovery.kind === 'eds' ? discovery.name : '']);
    const requests = this.counters.get(key) ?? { active: 0, users: 0 };
    this.counters.set(key, requests);
    requests.users++;
    return { requests, load: undefined, close: () => this.leave(key, requests) };
  }

  private leave(key: string, counter: Counter): void {
    if (--counter.users > 0) return;
    if (counter.active === 0) this.counters.delete(key);
    else if (this.draining.add(key).size > this.sweepAt) this.sweep();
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
