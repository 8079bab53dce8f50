import type { ResourceType } from '../../../resources/resource-type';
import { XdsError } from '../../../util/errors';
import type { Log } from '../../../util/log';
import type { Subscriber, Subscription } from '../entry';
import { type AnyLease, Lease, type LeaseOwner } from './lease';
import type { Upstream } from './upstream';

export interface Authority {
  /** In order of preference. */
  readonly upstreams: readonly Upstream[];
  /** Falls back even when everything is cached (gRFC A95). */
  readonly fallbackOnReachabilityOnly: boolean;
}

/** Chooses which of an authority's servers one scope listens to (gRFC A71). */
export class Chain implements LeaseOwner {
  readonly upstreams: readonly Upstream[];
  /** The server in use. Those before it stay subscribed, so that their return is seen. */
  active = 0;
  outage: XdsError | undefined;
  private readonly leases = new Set<AnyLease>();

  constructor(
    private readonly authority: Authority,
    private readonly scope: {
      readonly log: Log;
      readonly handingOver: boolean;
      reviewSoon(): void;
    },
  ) {
    this.upstreams = authority.upstreams;
  }

  /** Whether a server that works has yet to answer for something. */
  get waiting(): boolean {
    return !this.hasFailed(this.active) && this.some(lease => lease.awaits(this.active));
  }

  get handingOver(): boolean {
    return this.some(lease => lease.shown !== this.active);
  }

  subscribe<T>(type: ResourceType<T>, name: string, subscriber: Subscriber<T>): Subscription<T> {
    const lease = new Lease(this, type, name, subscriber);
    this.leases.add(lease);
    for (const { observers } of this.upstreams) observers.add(this);
    if (this.active > 0 || this.hasFailed(0)) this.reviewSoon();
    return lease;
  }

  release(lease: AnyLease): void {
    if (!this.leases.delete(lease)) return;
    this.heard();
    if (this.leases.size > 0) return;
    for (const { observers } of this.upstreams) observers.delete(this);
    this.activate(0);
    this.outage = undefined;
  }

  /** A review visits every lease, so there is none while the first server alone is in play. */
  heard(): void {
    if (this.active > 0 || this.hasFailed(0) || this.scope.handingOver) this.reviewSoon();
  }

  reviewSoon(): void {
    this.scope.reviewSoon();
  }

  /** Catches up with the servers, and returns whether any subscriber was given another value. */
  review(): boolean {
    if (this.leases.size === 0) return false;
    const before = this.active;
    this.goBack();
    // Subscribing may find the next server's store filled already, by another target.
    while (this.shouldFallBack()) this.activate(this.active + 1);
    if (this.active !== before) this.announce(before);

    const { outage } = this;
    this.outage = this.describeOutage();
    let moved = false;
    for (const lease of [...this.leases]) {
      if (lease.followActive()) moved = true;
      if (this.outage && this.outage !== outage) lease.reportOutage();
    }
    return moved;
  }

  acceptAbsences(): void {
    for (const lease of [...this.leases]) lease.acceptAbsence();
  }

  private goBack(): void {
    for (let index = 0; index < this.active; index++) {
      if (this.hasFailed(index)) continue;
      if (this.hasFailed(this.active) || this.some(lease => lease.isHeldBy(index))) {
        return this.activate(index);
      }
    }
  }

  private shouldFallBack(): boolean {
    const { active } = this;
    if (active === this.upstreams.length - 1 || !this.hasFailed(active)) return false;
    return (
      this.authority.fallbackOnReachabilityOnly || this.some(lease => !lease.isCachedBy(active))
    );
  }

  private activate(index: number): void {
    this.active = index;
    for (const left of this.upstreams.slice(index + 1)) this.scope.log.forget(fallingBackTo(left));
    for (const lease of this.leases) lease.resubscribe();
  }

  private announce(before: number): void {
    const { log } = this.scope;
    const [from, to] = [before, this.active].map(index => this.upstreams[index]);
    if (this.active > before) log.warn(fallingBackTo(to));
    else log.trace?.(`Returning from ${from?.store.origin} to ${to?.store.origin}`);
  }

  private describeOutage(): XdsError | undefined {
    const failures = this.upstreams.flatMap(({ failure }) => failure ?? []);
    if (this.active < this.upstreams.length - 1 || failures.length < this.upstreams.length) {
      return undefined;
    }
    const reasons = failures.map(({ message }, index) => `(${index + 1}) ${message}`).join('. ');
    const noneReached = failures.every(({ code }) => code === 'SERVER_UNREACHABLE');
    const outage = new XdsError(
      noneReached ? 'SERVER_UNREACHABLE' : 'STREAM_FAILED',
      `All ${failures.length} xDS servers have failed. ${reasons}`,
      { cause: new AggregateError(failures) },
    );
    return outage.message === this.outage?.message ? this.outage : outage;
  }

  private hasFailed(index: number): boolean {
    return this.upstreams[index]?.failure !== undefined;
  }

  private some(test: (lease: AnyLease) => boolean): boolean {
    for (const lease of this.leases) if (test(lease)) return true;
    return false;
  }
}

function fallingBackTo(upstream: Upstream | undefined): string {
  return `Falling back to ${upstream?.store.origin}`;
}
