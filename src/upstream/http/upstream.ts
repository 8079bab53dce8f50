import { type BalancerOwner, ClusterBalancer } from '../../lb/cluster-balancer';
import type { Host } from '../../lb/host';
import { Lease } from '../../lb/lease';
import { type Attempt, stopWaiting } from '../../lb/member';
import { pickAnother } from '../../lb/pick-another';
import type { ClusterServices } from '../../lb/services';
import type { ConnectionListener } from '../../lb/transport';
import type { Cluster, Endpoint, Locality } from '../../resources/model/clusters';
import type { ResolvedCluster } from '../../resources/model/target';
import { holdProcess, type Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import type { XdsError } from '../../util/errors';
import { type ConnectionOwner, HttpConnection } from './connection';
import { Leaf } from './leaf';
import { httpView } from './view';

/** A cluster, as one set of routes knows it. */
export interface ClusterRef {
  readonly name: string;
  readonly resolved: ResolvedCluster | undefined;
  readonly paused: boolean;
  /** Set once no route names it: its waiting requests must be routed again. */
  readonly retired: boolean;
  /** Calls `listener` on any change of the above, until the returned function is called. */
  subscribe(listener: () => void): () => void;
}

export interface HttpAttempt extends Attempt {
  /** Hosts already tried. */
  readonly avoid?: readonly Host[] | undefined;
  /** How often to pick again to avoid them. */
  readonly repicks?: number | undefined;
}

export interface UpstreamOwner extends ConnectionOwner {
  readonly services: ClusterServices;
  unused(name: string): void;
}

type Result = Lease<HttpConnection> | XdsError | 'retired';

interface Waiter {
  readonly ref: ClusterRef;
  readonly attempt: HttpAttempt;
  readonly done: (result: Result) => void;
}

/** One cluster's balancer and waiting requests. It lasts while a ref that has been used is live. */
export class Upstream implements BalancerOwner<HttpConnection> {
  readonly env: Environment;
  readonly services: ClusterServices;
  private readonly balancer = new ClusterBalancer<HttpConnection>(this);
  /** With the function that unsubscribes from each. */
  private readonly refs = new Map<ClusterRef, () => void>();
  /** Those that have the cluster. The balancer follows the first. */
  private readonly resolved = new Set<ClusterRef>();
  private followed: ResolvedCluster | undefined;
  private leaves = new Map<string, Leaf>();
  private limitsConnections = false;
  private readonly waiters = new Set<Waiter>();
  private hold: Timer | undefined;
  private isWaking = false;
  /** Set while a connection is free that those who wait have not been offered. */
  private hasFreed = false;

  constructor(
    private readonly name: string,
    private readonly owner: UpstreamOwner,
  ) {
    this.env = owner.env;
    this.services = owner.services;
  }

  acquire(ref: ClusterRef, attempt: HttpAttempt, done: Waiter['done']): (() => void) | undefined {
    if (!this.refs.has(ref)) {
      const changed = (): void => this.refChanged(ref);
      this.refs.set(ref, ref.subscribe(changed));
      changed();
    }
    this.shareFreed();
    const result = this.pick(ref, attempt);
    if (result) return void done(result);
    const waiter = { ref, attempt, done };
    this.waiters.add(waiter);
    this.hold ??= holdProcess();
    return () => this.dismiss(waiter);
  }

  open(
    endpoint: Endpoint,
    cluster: Cluster,
    listener: ConnectionListener,
    locality: Locality,
  ): HttpConnection {
    const leaf = this.leaves.get(cluster.name) ?? new Leaf(cluster);
    return new HttpConnection(endpoint, locality, leaf, listener, this.owner);
  }

  isSaturated(member: string): boolean {
    return this.limitsConnections && this.leaves.get(member)?.isSaturated === true;
  }

  balancerChanged(): void {
    if (this.isWaking) return;
    this.isWaking = true;
    queueMicrotask(() => {
      this.isWaking = false;
      this.wake(false);
    });
  }

  close(result: XdsError | 'retired'): void {
    this.owner.unused(this.name);
    for (const unsubscribe of this.refs.values()) unsubscribe();
    this.refs.clear();
    this.resolved.clear();
    this.follow(undefined);
    // Whatever retired the last ref may be halfway through changing the routes.
    queueMicrotask(() => {
      for (const waiter of this.waiters) this.answer(waiter, result);
    });
  }

  private refChanged(ref: ClusterRef): void {
    if (!this.refs.has(ref)) return;
    if (ref.retired) {
      this.refs.get(ref)?.();
      this.refs.delete(ref);
      if (this.refs.size === 0) return this.close('retired');
    }
    if (ref.resolved?.cluster && !ref.retired) this.resolved.add(ref);
    else this.resolved.delete(ref);
    const [first] = this.resolved;
    this.follow(first?.resolved);
    this.balancerChanged();
  }

  private follow(resolved: ResolvedCluster | undefined): void {
    if (resolved === this.followed) return;
    this.followed = resolved;
    const view = resolved && httpView(resolved);
    const old = this.leaves;
    this.leaves = new Map();
    for (const { name, cluster } of view ? (view.members ?? [view]) : []) {
      if (cluster) this.leaves.set(name, old.get(name)?.update(cluster) ?? new Leaf(cluster));
    }
    this.limitsConnections = [...this.leaves.values()].some(leaf => leaf.settings.maxConnections);
    this.balancer.update(view);
  }

  private pick(ref: ClusterRef, attempt: HttpAttempt): Result | undefined {
    if (ref.retired) return 'retired';
    const { resolved } = ref;
    if (!resolved || ref.paused) return undefined;
    if (resolved.error) return resolved.error;
    const { avoid, repicks = 1 } = attempt;
    const result = avoid?.length
      ? pickAnother(this.balancer, attempt, avoid, repicks)
      : this.balancer.pick(attempt);
    if (this.limitsConnections && result instanceof Lease) this.countConnection(result);
    return result;
  }

  private countConnection(lease: Lease<HttpConnection>): void {
    const { leaf, multiplexes } = lease.connection;
    if (multiplexes) return;
    leaf.busy++;
    lease.onRelease = () => {
      leaf.busy--;
      if (this.waiters.size === 0) return;
      this.hasFreed = true;
      // After whatever freed it has finished, unless another request comes first.
      queueMicrotask(() => this.shareFreed());
    };
  }

  private shareFreed(): void {
    if (!this.hasFreed) return;
    this.hasFreed = false;
    this.wake(true);
  }

  /** A freed connection serves the first in line, and costs nothing for those behind. */
  private wake(untilFull: boolean): void {
    for (const waiter of this.waiters) {
      if (untilFull && [...this.leaves.values()].every(leaf => leaf.isSaturated)) return;
      const result = this.pick(waiter.ref, waiter.attempt);
      if (result) this.answer(waiter, result);
    }
  }

  private answer(waiter: Waiter, result: Result): void {
    this.dismiss(waiter);
    waiter.done(result);
  }

  private dismiss(waiter: Waiter): void {
    if (!this.waiters.delete(waiter)) return;
    stopWaiting(waiter.attempt);
    if (this.waiters.size > 0) return;
    this.hold?.cancel();
    this.hold = undefined;
  }
}
