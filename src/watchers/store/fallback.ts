// Routes names by authority, and falls back from one server to the next (gRFCs A47 and A71).
import type { ResourceType } from '../../resources/resource-type';
import { authorityOf, isXdstp } from '../../resources/xdstp';
import type { Clock, Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import type { Log } from '../../util/log';
import type { Subscriber, Subscription } from './entry';
import {
  type AnySubscription,
  type FallbackState,
  FallbackSubscription,
} from './fallback-subscription';
import { type Resources, type Store, unlistedAuthority } from './store';
import type { Monitor } from './table';

/** A server with no news says nothing on a new stream, so one that lasts this long also works. */
const QUIET_MS = 5000;

interface Authority {
  /** In order of preference. */
  readonly upstreams: readonly ServerState[];
  /** Falls back even when everything is cached (gRFC A95). */
  readonly fallbackOnReachabilityOnly: boolean;
}

/** Where each name is looked for. */
interface Directory {
  /** For wildcards, and for names that are not `xdstp:` ones. */
  readonly plain: Authority;
  readonly authorities: ReadonlyMap<string, Authority>;
}

/** A bootstrap's servers, in order of preference. An authority that lists none uses the default. */
interface ServerLists<Config> {
  readonly servers: readonly Config[];
  readonly authorities?: ReadonlyMap<
    string,
    { readonly servers: readonly Config[]; readonly fallbackOnReachabilityOnly: boolean }
  >;
}

/** The servers of a client that has more than one, or has authorities (gRFCs A47 and A71). */
export class Federation<Config> {
  /** They are keyed by their config's JSON, so that identical servers share a stream. */
  private readonly upstreams = new Map<string, ServerState>();
  private readonly directory: Directory;

  constructor(
    bootstrap: ServerLists<Config>,
    addServer: (config: Config) => Store,
    private readonly env: Environment,
  ) {
    const upstreamOf = (config: Config): ServerState => {
      const key = JSON.stringify(config);
      const upstream = this.upstreams.get(key) ?? new ServerState(addServer(config), env.clock);
      this.upstreams.set(key, upstream);
      return upstream;
    };
    const defaults = [...new Set(bootstrap.servers.map(upstreamOf))];
    const authorities = new Map<string, Authority>();
    for (const [name, { servers, fallbackOnReachabilityOnly }] of bootstrap.authorities ?? []) {
      const upstreams = servers.length > 0 ? [...new Set(servers.map(upstreamOf))] : defaults;
      authorities.set(name, { upstreams, fallbackOnReachabilityOnly });
    }
    this.directory = {
      plain: { upstreams: defaults, fallbackOnReachabilityOnly: false },
      authorities,
    };
  }

  /** A view of every server, which decides for itself when to fall back. */
  newScope(): Resources {
    return new FederatedResources(this.directory, this.env.log);
  }

  close(): void {
    for (const upstream of this.upstreams.values()) upstream.stopTimer();
  }
}

/**
 * The resources of one target, or of all plain watches. Each falls back by itself, so that
 * what one target lacks never moves another to a less preferred server (gRFC A71).
 */
class FederatedResources implements Resources {
  /** Whether any subscriber still sees a server that is no longer in use. */
  handingOver = false;
  private readonly fallbacks = new Map<Authority, Fallback>();
  private review: NodeJS.Immediate | undefined;

  constructor(
    private readonly directory: Directory,
    readonly log: Log,
  ) {}

  subscribe<T>(type: ResourceType<T>, name: string, subscriber: Subscriber<T>): Subscription<T> {
    const { plain, authorities } = this.directory;
    const authority = isXdstp(name) ? authorities.get(authorityOf(name)) : plain;
    if (!authority) return unlistedAuthority(type, name);
    const [only, second] = authority.upstreams;
    if (only && !second) return only.store.tableOf(type).subscribe(name, subscriber);
    const fallback = this.fallbacks.get(authority) ?? new Fallback(authority, this);
    this.fallbacks.set(authority, fallback);
    return fallback.subscribe(type, name, subscriber);
  }

  /** Waits a turn, so that the warming graph has asked for whatever the last response named. */
  reviewSoon(): void {
    this.review ??= setImmediate(() => {
      this.review = undefined;
      const fallbacks = [...this.fallbacks.values()];
      const moved = fallbacks.filter(fallback => fallback.review()).length > 0;
      this.handingOver = fallbacks.some(fallback => fallback.handingOver);
      if (moved) return this.reviewSoon();
      // The new server may lack a resource only because its own routes do not need it. That is
      // not known until it has answered for everything.
      if (!fallbacks.some(fallback => fallback.waiting))
        for (const fallback of fallbacks) fallback.acceptAbsences();
    });
  }
}

/** Chooses which of an authority's servers one target listens to (gRFC A71). */
class Fallback implements FallbackState {
  readonly upstreams: readonly ServerState[];
  /** The server in use. Those before it stay subscribed, so that their return is seen. */
  active = 0;
  outage: XdsError | undefined;
  private readonly subscriptions = new Set<AnySubscription>();

  constructor(
    private readonly authority: Authority,
    private readonly owner: FederatedResources,
  ) {
    this.upstreams = authority.upstreams;
  }

  /** Whether a server that works has yet to answer for something. */
  get waiting(): boolean {
    return !this.hasFailed(this.active) && this.some(each => each.awaits(this.active));
  }

  get handingOver(): boolean {
    return this.some(each => each.shown !== this.active);
  }

  subscribe<T>(type: ResourceType<T>, name: string, subscriber: Subscriber<T>): Subscription<T> {
    const subscription = new FallbackSubscription(this, type, name, subscriber);
    this.subscriptions.add(subscription);
    for (const { observers } of this.upstreams) observers.add(this);
    if (this.active > 0 || this.hasFailed(0)) this.reviewSoon();
    return subscription;
  }

  release(subscription: AnySubscription): void {
    if (!this.subscriptions.delete(subscription)) return;
    this.heard();
    if (this.subscriptions.size > 0) return;
    for (const { observers } of this.upstreams) observers.delete(this);
    this.activate(0);
    this.outage = undefined;
  }

  /** A review visits every subscription, so there is none while the first server alone is in play. */
  heard(): void {
    if (this.active > 0 || this.hasFailed(0) || this.owner.handingOver) this.reviewSoon();
  }

  reviewSoon(): void {
    this.owner.reviewSoon();
  }

  /** Catches up with the servers, and returns whether any subscriber was given another value. */
  review(): boolean {
    if (this.subscriptions.size === 0) return false;
    const before = this.active;
    this.goBack();
    // Subscribing may find the next server's store filled already, by another target.
    while (this.shouldFallBack()) this.activate(this.active + 1);
    if (this.active !== before) this.announce(before);

    const { outage } = this;
    this.outage = this.describeOutage();
    let moved = false;
    for (const each of [...this.subscriptions]) {
      if (each.followActive()) moved = true;
      if (this.outage && this.outage !== outage) each.reportOutage();
    }
    return moved;
  }

  acceptAbsences(): void {
    for (const each of [...this.subscriptions]) each.acceptAbsence();
  }

  private goBack(): void {
    for (let index = 0; index < this.active; index++) {
      if (this.hasFailed(index)) continue;
      if (this.hasFailed(this.active) || this.some(each => each.isHeldBy(index))) {
        return this.activate(index);
      }
    }
  }

  private shouldFallBack(): boolean {
    const { active } = this;
    if (active === this.upstreams.length - 1 || !this.hasFailed(active)) return false;
    return this.authority.fallbackOnReachabilityOnly || this.some(each => !each.isCachedBy(active));
  }

  private activate(index: number): void {
    this.active = index;
    for (const left of this.upstreams.slice(index + 1)) this.owner.log.forget(fallingBackTo(left));
    for (const each of this.subscriptions) each.resubscribe();
  }

  private announce(before: number): void {
    const { log } = this.owner;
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

  private some(test: (each: AnySubscription) => boolean): boolean {
    for (const each of this.subscriptions) if (test(each)) return true;
    return false;
  }
}

function fallingBackTo(upstream: ServerState | undefined): string {
  return `Falling back to ${upstream?.store.origin}`;
}

/** One server's store, and whether the server works. */
export class ServerState implements Monitor {
  /** It outlasts a reconnection, since a server may accept every stream and then fail it. */
  failure: XdsError | undefined;
  readonly observers = new Set<{ reviewSoon(): void }>();
  /** The types that it has answered for since it failed. It is unset once every type counts as current. */
  private refreshed: Set<string> | undefined;
  private quiet: Timer | undefined;

  constructor(
    readonly store: Store,
    private readonly clock: Clock,
  ) {
    store.monitor = this;
  }

  /** It is false while what we hold of a type may have changed during an outage. */
  isCurrent(typeUrl: string): boolean {
    return this.refreshed?.has(typeUrl) ?? true;
  }

  connected(): void {
    if (!this.refreshed) return;
    // Nothing is asked of it, so it cannot answer. The next subscriber finds out afresh.
    if (!this.store.wanted) this.become(undefined);
    this.quiet ??= this.clock.after(QUIET_MS, () => {
      this.quiet = this.refreshed = undefined;
      this.become(undefined);
    });
  }

  disconnected(error: XdsError | undefined): void {
    this.stopTimer();
    if (!error || error === this.failure) return;
    this.refreshed = new Set();
    this.become(error);
  }

  answered(typeUrl: string, firstForWildcard: boolean): void {
    if (this.isCurrent(typeUrl) && !firstForWildcard) return;
    this.refreshed?.add(typeUrl);
    this.become(undefined);
  }

  stopTimer(): void {
    this.quiet?.cancel();
    this.quiet = undefined;
  }

  private become(failure: XdsError | undefined): void {
    this.failure = failure;
    for (const observer of this.observers) observer.reviewSoon();
  }
}
