import type { Cluster, Endpoints } from '../resources/model/clusters';
import { NONE } from '../resources/validation';
import type { Environment } from '../util/environment';
import { XdsError } from '../util/errors';
import { quote } from '../util/text';
import { describeFailure } from './failure';
import { type ChangeListener, Group } from './group';
import type { Host } from './host';
import { HostSet } from './host-set';
import { HttpOutlierDetector } from './http-outliers';
import { type CallObserver, Lease } from './lease';
import { OutlierDetector } from './outlier-detector';
import type { PickRequest } from './policy';
import { retryLimit } from './retries';
import type { ClusterServices, ClusterShare, ClusterUser, EjectionReason } from './services';
import type { Tier } from './tier';
import type { Connection, Transport } from './transport';

/** One attempt at a request, which may be picked for many times while it waits. */
export interface Attempt extends PickRequest {
  /** Set once it has passed the cluster's drops, so that waiting does not roll for them again. */
  admitted: boolean;
  /** The addresses of the endpoint that its session is tied to. */
  readonly affinity: readonly string[] | undefined;
  /** Set for a gRPC call's retry, which is counted here. HTTP's are counted before they are made. */
  readonly isRetry?: boolean;
  /** It goes to a priority that has none of these hosts, if one is usable. */
  readonly skipsPrioritiesOf?: readonly Host[] | undefined;
  /** Set while it is counted as waiting for a connection. */
  waitingIn?: { pending: number } | undefined;
}

/** An adapter calls this when a request ends, in case that was while it waited. */
export function stopWaiting(attempt: Attempt): void {
  if (!attempt.waitingIn) return;
  attempt.waitingIn.pending--;
  attempt.waitingIn = undefined;
}

export interface MemberOwner<C extends Connection> extends Transport<C> {
  readonly env: Environment;
  readonly services: ClusterServices;
}

/** A cluster that has endpoints, alone or in an aggregate: its hosts, limits and statistics. */
export class Member<C extends Connection> implements ClusterUser {
  private readonly set: HostSet<C>;
  private share: ClusterShare;
  private detector: OutlierDetector | undefined;
  private observers: readonly CallObserver[] = NONE;

  constructor(
    cluster: Cluster,
    endpoints: Endpoints,
    private readonly owner: MemberOwner<C>,
    listener: ChangeListener,
  ) {
    this.set = new HostSet(cluster, endpoints, owner, owner.env, listener);
    this.share = owner.services.join(cluster, this);
    this.observe(cluster);
  }

  get name(): string {
    return this.set.cluster.name;
  }

  get tiers(): readonly Tier<C>[] {
    return this.set.tiers;
  }

  hosts(): Iterable<Host<C>> {
    return this.set.hosts.values();
  }

  monitorChanged(): void {
    this.observe(this.set.cluster);
  }

  update(cluster: Cluster, endpoints: Endpoints): void {
    const { share, set } = this;
    const isNew = cluster !== set.cluster;
    set.update(cluster, endpoints);
    if (isNew) {
      // In this order, so that counts that both share are never let go.
      this.share = this.owner.services.join(cluster, this);
      share.close();
    }
    this.observe(cluster);
  }

  /** Applies the control plane's drops, and the circuit breaker. */
  refusal(attempt: Attempt): XdsError | undefined {
    const { cluster, endpoints } = this.set;
    const dropped = endpoints.drops.length > 0 && !attempt.admitted && this.rollForDrops();
    if (dropped) return dropped;
    attempt.admitted = true;
    this.set.checks?.used();
    const { requests } = this.share;
    const retries = attempt.isRetry ? retryLimit(cluster, requests) : undefined;
    if (retries !== undefined && requests.retries >= retries) {
      const field = cluster.http?.retryBudget ? 'retry_budget' : 'max_retries';
      return this.overflow('being retried', field, retries);
    }
    if (requests.active < cluster.maxRequests) return undefined;
    return this.overflow('in flight', 'max_requests', cluster.maxRequests);
  }

  /** Lets an attempt wait for a connection, unless too many do. */
  wait(attempt: Attempt): XdsError | undefined {
    const limit = this.set.cluster.maxPendingRequests;
    const { requests } = this.share;
    if (limit === undefined) return undefined;
    if (requests.pending >= limit) return this.overflow('waiting', 'max_pending_requests', limit);
    requests.pending++;
    attempt.waitingIn = requests;
    return undefined;
  }

  forSession(addresses: readonly string[]): Host<C> | undefined {
    const host = this.set.forSession(addresses);
    if (host) host.pinned = true;
    return host;
  }

  lease(host: Host<C>, connection: C, { isRetry }: Attempt): Lease<C> {
    const { requests } = this.share;
    const lease = new Lease(host, connection, requests, this.observers);
    if (isRetry) {
      requests.retries++;
      lease.onRelease = () => requests.retries--;
    }
    if (host.observer instanceof Group) lease.watcher = host.observer.policy.leased?.(host);
    return lease;
  }

  failure(): XdsError {
    const hosts = this.tiers.flatMap(tier => tier.groups.flatMap(group => group.hosts));
    return describeFailure(this.set.cluster, this.set.endpoints, hosts, [...this.hosts()]);
  }

  close(): void {
    this.set.close();
    this.detector?.close();
    this.share.close();
  }

  private rollForDrops(): XdsError | undefined {
    for (const { category, fraction } of this.set.endpoints.drops) {
      if (this.owner.env.random() >= fraction) continue;
      this.share.load?.dropped(category);
      const why = `the control plane's drop_overloads has category ${quote(category)}`;
      return new XdsError('DROPPED', `Cluster ${quote(this.name)} dropped the call: ${why}`);
    }
    return undefined;
  }

  private overflow(state: string, field: string, limit: number): XdsError {
    this.share.load?.dropped(undefined);
    const why = `circuit_breakers.thresholds.${field} is ${limit}`;
    return new XdsError(
      'CIRCUIT_OPEN',
      `Cluster ${quote(this.name)} has too many calls ${state}: ${why}`,
    );
  }

  /** Settles who hears how calls end. Usually nobody does, and then a call pays nothing for it. */
  private observe({ outlierDetection: config }: Cluster): void {
    const { env, services } = this.owner;
    const ejected = (reason: EjectionReason): void => services.monitor?.ejected(this.name, reason);
    if (!config || Boolean(config.http) !== Boolean(this.detector?.config.http)) {
      this.detector?.close();
      this.detector = undefined;
    }
    if (config && this.detector) {
      this.detector.configure(config);
    } else if (config?.http) {
      this.detector = new HttpOutlierDetector(config, this.set, env, ejected);
    } else if (config) {
      this.detector = new OutlierDetector(config, () => this.hosts(), env, ejected);
    }
    this.detector?.hostsChanged();
    const { checks } = this.set;
    if (checks) checks.detector = this.detector;
    const policyListens = this.tiers.some(({ groups }) => groups[0]?.policy.callStarted);
    const observers = [
      checks,
      this.detector,
      this.share.load,
      services.monitor?.forCluster(this.name),
      policyListens ? toPolicy : undefined,
    ];
    this.observers = observers.some(Boolean) ? observers.filter(o => o !== undefined) : NONE;
  }
}

const toPolicy: CallObserver = {
  callStarted: host =>
    host.observer instanceof Group ? host.observer.policy.callStarted?.(host) : undefined,
};
