import type { ResolvedCluster } from '../resources/model/target';
import type { Environment } from '../util/environment';
import { XdsError } from '../util/errors';
import { quote } from '../util/text';
import type { ChangeListener } from './group';
import { HostSet } from './host-set';
import { Lease } from './lease';
import type { Tier } from './tier';
import type { Connection, ConnectionState, Transport } from './transport';

/** One attempt at a request, which may be picked for many times while it waits. */
export interface Attempt {
  /** Set once it has passed the cluster's drops, so that waiting does not roll for them again. */
  admitted: boolean;
}

export interface BalancerOwner<C extends Connection> extends Transport<C> {
  readonly env: Environment;
  /** A request that was told to wait may now get an answer. Must not pick before returning. */
  balancerChanged(balancer: ClusterBalancer<C>): void;
}

/** The engine for one cluster: chooses a priority, and picks a host from it for each attempt. */
export class ClusterBalancer<C extends Connection> implements ChangeListener {
  private resolved: ResolvedCluster | undefined;
  private hosts: HostSet<C> | undefined;
  private tier: Tier<C> | undefined;
  private failure: XdsError | undefined;
  private stale = false;

  constructor(private readonly owner: BalancerOwner<C>) {}

  get state(): ConnectionState {
    this.refresh();
    return this.failure ? 'failed' : (this.tier?.state ?? 'connecting');
  }

  /** Unset means that the cluster is still on its way. */
  update(resolved: ResolvedCluster | undefined): void {
    if (resolved === this.resolved) return;
    this.resolved = resolved;
    const { owner } = this;
    if (!resolved?.cluster) this.close();
    else if (this.hosts) this.hosts.update(resolved.cluster, resolved.endpoints);
    else this.hosts = new HostSet(resolved.cluster, resolved.endpoints, owner, owner.env, this);
    this.changed();
  }

  /**
   * Gives a lease to release when the attempt ends, or the reason there is none, or undefined for
   * "wait". An error at the `policy` stage is a refusal, which must not be waited out or retried.
   */
  pick(attempt: Attempt): Lease<C> | XdsError | undefined {
    if (this.stale) this.refresh();
    if (this.hosts && !attempt.admitted) {
      const dropped = this.rollDrops(this.hosts);
      if (dropped) return dropped;
      attempt.admitted = true;
    }
    const host = this.tier?.pick();
    return host?.connection ? new Lease(host, host.connection) : this.failure;
  }

  changed(): void {
    if (this.stale) return;
    this.stale = true;
    this.owner.balancerChanged(this);
  }

  close(): void {
    this.hosts?.close();
    this.hosts = undefined;
  }

  /** Starting a priority can change its hosts' states at once, hence the loop. */
  private refresh(): void {
    while (this.stale) {
      this.stale = false;
      this.tier = chooseTier(this.hosts?.tiers ?? []);
      this.failure = this.tier ? undefined : (this.hosts?.failure() ?? this.resolved?.error);
    }
  }

  private rollDrops({ cluster, endpoints }: HostSet<C>): XdsError | undefined {
    for (const { category, fraction } of endpoints.drops) {
      if (this.owner.env.random() >= fraction) continue;
      const problem = `Cluster ${quote(cluster.name)} dropped the call: the control plane's drop_overloads has category ${quote(category)}`;
      return new XdsError('DROPPED', problem);
    }
    return undefined;
  }
}

/** The best priority that is ready or still has time to become so; else any that is connecting. */
function chooseTier<C extends Connection>(tiers: readonly Tier<C>[]): Tier<C> | undefined {
  for (const [index, tier] of tiers.entries()) {
    tier.refresh();
    if (!tier.holdsCalls) continue;
    if (tier.state === 'ready') for (const lower of tiers.slice(index + 1)) lower.stop();
    return tier;
  }
  return tiers.find(tier => tier.state === 'connecting');
}
