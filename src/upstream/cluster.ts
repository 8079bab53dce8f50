// A cluster as a thing to call: wait until it has an endpoint, and take a lease on one. How that
// endpoint is dialled and secured is left to a subclass for each protocol.
import { type BalancerOwner, ClusterBalancer, pickAnother } from '../lb/cluster-balancer';
import type { Host } from '../lb/host';
import { Lease } from '../lb/lease';
import { type Attempt, stopWaiting } from '../lb/member';
import type { ClusterServices } from '../lb/services';
import type { Connection, ConnectionListener } from '../lb/transport';
import type { Cluster, Endpoint, Locality } from '../resources/model/clusters';
import type { ResolvedCluster } from '../resources/model/target';
import type { Certificates } from '../security/certificates';
import type { Environment } from '../util/environment';
import type { XdsError } from '../util/errors';

/** These are Envoy's defaults. */
const CONNECT_TIMEOUT_MS = 5000;
const MAX_PENDING_REQUESTS = 1024;

/** What calling a cluster takes from its client. */
export interface UpstreamContext {
  readonly env: Environment;
  readonly services: ClusterServices;
  /** It is read only for an endpoint that has TLS. */
  readonly certificates: Certificates;
}

/** A cluster, as one set of routes knows it. */
export interface ClusterRef {
  readonly name: string;
  /** It is set where the name does not tell which refs may share an upstream. See `keyOf`. */
  readonly key?: string;
  readonly resolved: ResolvedCluster | undefined;
  readonly paused: boolean;
  /** Set once no route names it: its waiting requests must be routed again. */
  readonly retired: boolean;
  /** Calls `listener` on any change of the above, until the returned function is called. */
  subscribe(listener: () => void): () => void;
}

/** Refs share an upstream if they have one key. An `ORIGINAL_DST` cluster has one for each destination. */
export const keyOf = (ref: ClusterRef): string => ref.key ?? ref.name;

export interface UpstreamAttempt extends Attempt {
  /** These hosts have been tried, and are avoided by picking again up to `repicks` times. */
  readonly avoid?: readonly Host[] | undefined;
  readonly repicks?: number | undefined;
}

/** `retired` means that the request must be routed again. */
export type Acquired<C extends Connection> = Lease<C> | XdsError | 'retired';

interface Waiter<C extends Connection> {
  readonly ref: ClusterRef;
  readonly attempt: UpstreamAttempt;
  readonly done: (result: Acquired<C>) => void;
}

/** One cluster's balancer and waiting requests. It closes when its last ref has retired. */
export abstract class Upstream<C extends Connection> implements BalancerOwner<C> {
  readonly env: Environment;
  readonly services: ClusterServices;
  protected readonly balancer = new ClusterBalancer<C>(this);
  /** Each ref that has been used, with the function that unsubscribes from it. */
  private readonly refs = new Map<ClusterRef, () => void>();
  /** The refs that have the cluster. The balancer follows the first. */
  private readonly warmRefs = new Set<ClusterRef>();
  private followed: ResolvedCluster | undefined;
  private readonly waiters = new Set<Waiter<C>>();
  private key: string | undefined;
  private isWaking = false;
  /** Set while a connection is free that the waiters have not been offered. */
  private hasFreed = false;

  constructor(
    protected readonly context: UpstreamContext,
    private readonly onClose?: () => void,
  ) {
    this.env = context.env;
    this.services = context.services;
  }

  abstract open(
    endpoint: Endpoint,
    cluster: Cluster,
    listener: ConnectionListener,
    locality: Locality,
  ): C;

  /**
   * Calls back once, at once when it can, and otherwise returns a function that cancels the wait.
   * It is for the caller to keep the process alive meanwhile.
   */
  acquire(
    ref: ClusterRef,
    attempt: UpstreamAttempt,
    done: (result: Acquired<C>) => void,
  ): (() => void) | undefined {
    if (!this.refs.has(ref)) {
      this.key ??= keyOf(ref);
      const changed = (): void => this.refChanged(ref);
      this.refs.set(ref, ref.subscribe(changed));
      changed();
    }
    this.offerFreed();
    const result = this.pick(ref, attempt);
    if (result) return void done(result);
    const waiter = { ref, attempt, done };
    this.waiters.add(waiter);
    return () => this.dismiss(waiter);
  }

  balancerChanged(): void {
    if (this.isWaking) return;
    this.isWaking = true;
    queueMicrotask(() => {
      this.isWaking = false;
      this.wake(false);
    });
  }

  /** Leases stay good, and those who wait are given `result`. */
  close(result: XdsError | 'retired'): void {
    this.onClose?.();
    for (const unsubscribe of this.refs.values()) unsubscribe();
    this.refs.clear();
    this.warmRefs.clear();
    this.follow(undefined);
    // Whatever retired the last ref may be halfway through changing the routes.
    queueMicrotask(() => {
      for (const waiter of this.waiters) this.answer(waiter, result);
    });
  }

  /** Is told of each version of the cluster, and gives it as the balancer should see it. */
  protected adapt(resolved: ResolvedCluster | undefined): ResolvedCluster | undefined {
    return resolved;
  }

  /** A protocol that limits its connections counts them here, and calls `connectionFreed`. */
  protected leased?(lease: Lease<C>, attempt: UpstreamAttempt): void;

  /** Whether every connection that the cluster may have is in use. */
  protected isFull?(): boolean;

  protected connectionFreed(): void {
    if (this.waiters.size === 0) return;
    this.hasFreed = true;
    // It is offered after whatever freed it has finished, or before a newer request is served.
    queueMicrotask(() => this.offerFreed());
  }

  private refChanged(ref: ClusterRef): void {
    if (!this.refs.has(ref)) return;
    const hasLeft = this.hasLeft(ref);
    if (hasLeft) {
      this.refs.get(ref)?.();
      this.refs.delete(ref);
      if (this.refs.size === 0) return this.close('retired');
    }
    if (ref.resolved?.cluster && !hasLeft) this.warmRefs.add(ref);
    else this.warmRefs.delete(ref);
    const [first] = this.warmRefs;
    this.follow(first?.resolved);
    this.balancerChanged();
  }

  /** A ref's key may change once its cluster arrives, and its requests then start again. */
  private hasLeft(ref: ClusterRef): boolean {
    return ref.retired || keyOf(ref) !== this.key;
  }

  private follow(resolved: ResolvedCluster | undefined): void {
    if (resolved === this.followed) return;
    this.followed = resolved;
    this.balancer.update(this.adapt(resolved));
  }

  private pick(ref: ClusterRef, attempt: UpstreamAttempt): Acquired<C> | undefined {
    if (this.hasLeft(ref)) return 'retired';
    const { resolved } = ref;
    if (!resolved || ref.paused) return undefined;
    if (resolved.error) return resolved.error;
    const { avoid, repicks = 1 } = attempt;
    const result = avoid?.length
      ? pickAnother(this.balancer, attempt, avoid, repicks)
      : this.balancer.pick(attempt);
    if (result instanceof Lease) this.leased?.(result, attempt);
    return result;
  }

  private offerFreed(): void {
    if (!this.hasFreed) return;
    this.hasFreed = false;
    this.wake(true);
  }

  /** With `untilFull`, a freed connection serves the first waiter and costs nothing for the rest. */
  private wake(untilFull: boolean): void {
    for (const waiter of this.waiters) {
      if (untilFull && this.isFull?.()) return;
      const result = this.pick(waiter.ref, waiter.attempt);
      if (result) this.answer(waiter, result);
    }
  }

  private answer(waiter: Waiter<C>, result: Acquired<C>): void {
    this.dismiss(waiter);
    waiter.done(result);
  }

  private dismiss(waiter: Waiter<C>): void {
    if (this.waiters.delete(waiter)) stopWaiting(waiter.attempt);
  }
}

/** A cluster as HTTP and TCP use it, which gRPC's rules say nothing of. */
export function withEnvoyDefaults(cluster: Cluster): Cluster {
  return {
    ...cluster,
    connectTimeoutMs: cluster.setsConnectTimeout ? cluster.connectTimeoutMs : CONNECT_TIMEOUT_MS,
    maxPendingRequests: cluster.http?.maxPendingRequests ?? MAX_PENDING_REQUESTS,
    outlierDetection: cluster.http?.outlierDetection,
  };
}
