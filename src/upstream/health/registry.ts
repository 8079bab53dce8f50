import type { ClusterHealth, HealthService, HealthWatch } from '../../lb/services';
import { addressesOf } from '../../resources/cluster/endpoints';
import { tlsFor } from '../../resources/cluster/socket-match';
import type { Cluster } from '../../resources/model/clusters';
import type { OwnTls } from '../../resources/model/health-checks';
import type { TlsOwner } from '../../security/dialer';
import { ProbePacer, type Schedule } from './check-loop';
import { asMatched, type Checked, checkedAddresses, HealthChecker, ownTlsFor } from './checker';

type Listener = (passed: boolean) => void;

interface Shared {
  readonly checker: HealthChecker;
  readonly listeners: Set<Listener>;
}

/** The checkers of one cluster. */
class ClusterCheckers implements Schedule {
  users = 0;
  hasTraffic = false;
  readonly pacer: ProbePacer;
  private readonly shared = new Map<string, Shared>();
  private readonly passing = new Set<HealthChecker>();

  constructor(private readonly owner: TlsOwner) {
    this.pacer = new ProbePacer(owner.env.clock);
  }

  get isAwaited(): boolean {
    return this.passing.size === 0;
  }

  watch(checked: Checked, listener: Listener): HealthWatch {
    const key = keyOf(checked);
    const { checker, listeners } = this.shared.get(key) ?? this.start(key, checked);
    listeners.add(listener);
    return {
      get verdict() {
        return checker.verdict;
      },
      exclude: () => {
        if (this.shared.get(key)?.checker === checker) checker.exclude();
      },
      close: () => {
        if (!listeners.delete(listener) || listeners.size > 0) return;
        this.shared.delete(key);
        this.passing.delete(checker);
        checker.close();
      },
    };
  }

  used(): void {
    if (this.hasTraffic) return;
    this.hasTraffic = true;
    for (const { checker } of this.shared.values()) checker.reschedule();
  }

  close(): void {
    for (const { checker } of this.shared.values()) checker.close();
    this.shared.clear();
  }

  private start(key: string, checked: Checked): Shared {
    const listeners = new Set<Listener>();
    const checker: HealthChecker = new HealthChecker(checked, this, this.owner, passed => {
      const { verdict } = checker;
      if (verdict && !verdict.failure) this.passing.add(checker);
      else this.passing.delete(checker);
      for (const listener of listeners) listener(passed);
    });
    const shared = { checker, listeners };
    this.shared.set(key, shared);
    return shared;
  }
}

/**
 * One checker for each endpoint of each cluster in use, whichever of a client's balancers use it.
 */
export class HealthRegistry implements HealthService {
  private readonly clusters = new Map<string, ClusterCheckers>();

  constructor(private readonly owner: TlsOwner) {}

  join(cluster: Cluster, ownTls?: OwnTls): ClusterHealth {
    const { name, healthChecks } = cluster;
    const checks = healthChecks?.checks ?? [];
    const checkers = this.clusters.get(name) ?? new ClusterCheckers(this.owner);
    this.clusters.set(name, checkers);
    checkers.users++;
    return {
      watch: (endpoint, locality, listener) =>
        checkers.watch({ cluster, checks, endpoint, locality, ownTls }, listener),
      used: () => checkers.used(),
      close: () => {
        if (--checkers.users === 0) this.clusters.delete(name);
      },
    };
  }

  close(): void {
    for (const checkers of this.clusters.values()) checkers.close();
  }
}

/** Two keys are equal exactly when the probes would be. */
function keyOf(checked: Checked): string {
  const { cluster, checks, endpoint } = checked;
  const settings = checks.map(check => {
    const matched = asMatched(checked, check);
    return [
      check.key.value,
      ownTlsFor(checked, check)?.key,
      cluster.security && tlsFor(cluster.security, matched.endpoint, matched.locality)?.key,
    ];
  });
  const addresses = [addressesOf(endpoint).sort(), checkedAddresses(endpoint).sort()];
  const source = cluster.connection?.sourceAddresses;
  return JSON.stringify([addresses, source, endpoint.healthChecks, settings]);
}
