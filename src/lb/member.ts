import { isUsable } from '../resources/cluster/endpoints';
import { clusterLabel, endpointsLabel } from '../resources/labels';
import type { Cluster, Endpoints } from '../resources/model/clusters';
import { NONE } from '../resources/validation';
import type { Clock } from '../util/clock';
import type { Environment } from '../util/environment';
import { messageOf, XdsError } from '../util/errors';
import { SlidingCount } from '../util/sliding-count';
import { quote } from '../util/text';
import type { Host } from './host';
import { HostSet } from './host-set';
import { type CallObserver, Lease } from './lease';
import { OutlierDetector } from './outlier-detector';
import type { PickRequest } from './policy';
import { type ChangeListener, HostGroup, type Priority } from './priority';
import type { ClusterServices, ClusterShare, ClusterUser, EjectionReason } from './services';
import type { Connection, Transport } from './transport';

/** One attempt at a request, which may be picked for many times while it waits. */
export interface Attempt extends PickRequest {
  /** Whether it has passed the cluster's drops, so that waiting does not roll for them again. */
  admitted: boolean;
  /** The addresses of the endpoint that its session is tied to. */
  readonly affinity: readonly string[] | undefined;
  /** A gRPC call's retry is counted here. HTTP's are counted before they are made. */
  readonly isRetry?: boolean;
  /** It goes to a priority that has none of these hosts, if one is usable. */
  readonly skipsPrioritiesOf?: readonly Host[] | undefined;
  /** The count of requests waiting for a connection, while it is one of them. */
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

  get priorities(): readonly Priority<C>[] {
    return this.set.priorities;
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
      // The new share is joined first, so that counts that both share are never let go.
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
    const retries = attempt.isRetry
      ? retryLimit(cluster, requests, this.owner.env.clock)
      : undefined;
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
    const intervalMs = host.cluster.http?.retryBudget?.intervalMs;
    if (intervalMs) {
      if (requests.recent?.windowMs !== intervalMs) requests.recent = new SlidingCount(intervalMs);
      requests.recent.add(1, this.owner.env.clock.now());
    }
    if (isRetry) {
      requests.retries++;
      lease.onRelease = () => requests.retries--;
    }
    if (host.observer instanceof HostGroup) lease.watcher = host.observer.policy.leased?.(host);
    return lease;
  }

  failure(): XdsError {
    const hosts = this.priorities.flatMap(priority =>
      priority.groups.flatMap(group => group.hosts),
    );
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
      return new XdsError('DROPPED', `${clusterLabel(this.set.cluster)} dropped the call: ${why}`);
    }
    return undefined;
  }

  private overflow(state: string, field: string, limit: number): XdsError {
    this.share.load?.dropped(undefined);
    const why = `circuit_breakers.thresholds.${field} is ${limit}`;
    const subject = clusterLabel(this.set.cluster);
    return new XdsError('CIRCUIT_OPEN', `${subject} has too many calls ${state}: ${why}`);
  }

  /** Settles who hears how calls end. Usually nobody does, and then a call pays nothing for it. */
  private observe({ outlierDetection: config }: Cluster): void {
    const { env, services } = this.owner;
    const ejected = (reason: EjectionReason): void => services.monitor?.ejected(this.name, reason);
    if (!config || Boolean(config.http) !== Boolean(this.detector?.config.http)) {
      this.detector?.close();
      this.detector = undefined;
    }
    if (config && this.detector) this.detector.configure(config);
    else if (config) this.detector = new OutlierDetector(config, this.set, env, ejected);
    this.detector?.hostsChanged();
    const { checks } = this.set;
    if (checks) checks.detector = this.detector;
    const policyListens = this.priorities.some(({ groups }) => groups[0]?.policy.callStarted);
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
    host.observer instanceof HostGroup ? host.observer.policy.callStarted?.(host) : undefined,
};

/** How many retries may be under way. Undefined if the cluster sets no limit. */
export function retryLimit(
  { http }: Cluster,
  { active, pending, recent }: ClusterShare['requests'],
  clock: Clock,
): number | undefined {
  const budget = http?.retryBudget;
  if (!budget) return http?.maxRetries;
  const counted = budget.intervalMs && recent ? recent.add(0, clock.now()) : active + pending;
  return Math.max(Math.floor(budget.share * counted), budget.minimum);
}

/** Why a cluster can take no call. `hosts` are those that its policies pick among, out of `all`. */
export function describeFailure(
  cluster: Cluster,
  endpoints: Endpoints,
  hosts: readonly Host[],
  all: readonly Host[] = hosts,
): XdsError {
  const subject = clusterLabel(cluster);
  const failing = all.filter(({ failingChecks }) => failingChecks);
  const [sick] = failing;
  const checks = sick
    ? `health checks failed for ${failing.length} of ${all.length}. ${sick.address}: ${sick.check?.failure}`
    : '';
  const host = hosts.find(({ state, ejection }) => state === 'failed' && !ejection) ?? hosts[0];
  if (host && hosts.every(({ ejection }) => ejection)) {
    const which = hosts.length > 1 ? `all ${hosts.length} of its endpoints` : 'its only endpoint';
    const problem = `${subject} has ejected ${which}. ${host.address}: ${host.ejection}`;
    return new XdsError('NO_HEALTHY_ENDPOINTS', problem);
  }
  if (host) {
    const which = hosts.length > 1 ? `any of its ${hosts.length} endpoints` : 'its endpoint';
    return describeUnreachable(cluster, which, host, sick && `; and ${checks}`);
  }
  if (sick)
    return new XdsError('NO_HEALTHY_ENDPOINTS', `${subject} has no healthy endpoints: ${checks}`);
  const list = cluster.discovery.kind === 'eds' ? endpointsLabel(endpoints) : 'its load_assignment';
  const listed = endpoints.priorities.flat().flatMap(locality => locality.endpoints);
  if (listed.length === 0) {
    return new XdsError('NO_ENDPOINTS', `${subject} has no endpoints: ${list} lists none`);
  }
  if (cluster.policy.zoneAware?.failsOnPanic && listed.some(isUsable)) {
    const problem = `${subject} is below healthy_panic_threshold, and has fail_traffic_on_panic`;
    return new XdsError('NO_HEALTHY_ENDPOINTS', problem);
  }
  const marks = [...new Set(listed.map(({ health }) => health))].join(' or ');
  const problem = `${subject} has no healthy endpoints: ${list} marks all ${listed.length} ${marks}`;
  return new XdsError('NO_HEALTHY_ENDPOINTS', problem);
}

/** `which` says what was tried, such as "its endpoint", and `host` is one that failed. */
export function describeUnreachable(
  cluster: Cluster,
  which: string,
  { address, failure }: { readonly address: string; readonly failure: string | Error },
  more = '',
): XdsError {
  const isTls = failure instanceof XdsError;
  const problem = `${clusterLabel(cluster)} cannot connect ${isTls ? 'securely ' : ''}to ${which}`;
  const code = isTls ? failure.code : 'ENDPOINTS_UNREACHABLE';
  return new XdsError(code, `${problem}. ${address}: ${messageOf(failure)}${more}`);
}
