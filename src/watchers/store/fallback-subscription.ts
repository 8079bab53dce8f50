import { WILDCARD } from '../../resources/delivery';
import type { ResourceType } from '../../resources/resource-type';
import { XdsError } from '../../util/errors';
import type {
  Change,
  Entry,
  ResourceState,
  Subscriber,
  Subscription,
  TableSubscription,
} from './entry';
import type { ServerState } from './fallback';

export interface FallbackState {
  readonly upstreams: readonly ServerState[];
  readonly active: number;
  /** Set once every server has failed. */
  readonly outage: XdsError | undefined;
  /** A server has said something about a resource. */
  heard(): void;
  release(subscription: AnySubscription): void;
}

/** What the fallback needs of a subscription, whatever its type. */
export type AnySubscription = Omit<FallbackSubscription<unknown>, keyof Subscription<unknown>>;

/**
 * One subscription, made on the server in use and on each before it. When the server in use
 * changes, it goes on showing the old one's value until the new one has answered.
 */
export class FallbackSubscription<T> implements Subscription<T> {
  /** The key is the server's place in the order of preference. */
  private readonly byServer = new Map<number, TableSubscription<T>>();
  /** The server whose value the subscriber sees. */
  shown: number;
  /** The new server's "not found", which to a subscriber that had a value is a removal. */
  private removal: XdsError | undefined;

  constructor(
    private readonly owner: FallbackState,
    private readonly type: ResourceType<T>,
    readonly name: string,
    private readonly subscriber: Subscriber<T>,
  ) {
    this.shown = owner.active;
    this.resubscribe();
  }

  get value(): T | undefined {
    return this.byServer.get(this.shown)?.value;
  }

  get error(): XdsError | undefined {
    const own = this.byServer.get(this.shown)?.ownError;
    if (!own) return this.owner.outage;
    return this.removal?.cause === own ? this.removal : own;
  }

  get answered(): boolean {
    return this.isAnsweredBy(this.shown);
  }

  covered(): ResourceState<T>[] {
    const entries = this.byServer.get(this.shown)?.covered().slice(0, -1) ?? [];
    return [...entries.map(withoutConnectionError), this];
  }

  cancel(): void {
    for (const subscription of this.byServer.values()) subscription.cancel();
    this.byServer.clear();
    this.owner.release(this);
  }

  /** A wildcard has no deadline, and a Delta server with nothing of its type may never answer. */
  awaits(index: number): boolean {
    return this.name !== WILDCARD && !this.isSettledBy(index);
  }

  /** Whether that server has spoken of it, and not just before an outage. */
  private isSettledBy(index: number): boolean {
    const isCurrent = this.owner.upstreams[index]?.isCurrent(this.type.typeUrl) === true;
    return isCurrent && this.isAnsweredBy(index);
  }

  private isAnsweredBy(index: number): boolean {
    return this.byServer.get(index)?.answered === true;
  }

  isHeldBy(index: number): boolean {
    if (this.name === WILDCARD) return this.isAnsweredBy(index);
    // A glob has no value but those of its members.
    const covered = this.byServer.get(index)?.covered() ?? [];
    return covered.some(({ value }) => value !== undefined);
  }

  /** Whether that server has said all there is to say. A value that ran out needs saying again. */
  isCachedBy(index: number): boolean {
    const code = this.byServer.get(index)?.ownError?.code;
    return this.isAnsweredBy(index) && code !== 'RESOURCE_EXPIRED' && code !== 'RESOURCE_TIMEOUT';
  }

  /** Subscribes as far as the server in use, and lets go of later ones unless one is shown. */
  resubscribe(): void {
    const { byServer, owner } = this;
    owner.upstreams.forEach(({ store }, index) => {
      if (index > owner.active && index !== this.shown) {
        byServer.get(index)?.cancel();
        byServer.delete(index);
      } else if (!byServer.has(index)) {
        const relay: Subscriber<T> = {
          changed: (change, entry) => this.heard(index, change, entry as Entry<T>),
          objection: value => this.subscriber.objection?.(value),
          delivered: (...resource) => this.subscriber.delivered?.(...resource),
          listed: () => (index === this.shown ? this.subscriber.listed?.() : undefined),
        };
        byServer.set(index, store.tableOf(this.type).subscribe(this.name, relay));
      }
    });
  }

  /** Shows the server in use, unless that would lose a value. Returns whether it moved. */
  followActive(): boolean {
    const { active, upstreams } = this.owner;
    let next = active;
    const isHeld = this.isHeldBy(active);
    if (this.isHeldBy(this.shown) && !(isHeld && this.isSettledBy(active))) return false;
    // With the server in use down, what an earlier one left behind is better than nothing.
    if (!isHeld && upstreams[active]?.failure) {
      next = [...this.byServer.keys()].find(index => this.isHeldBy(index)) ?? active;
    }
    return this.show(next);
  }

  /** Gives up the old server's value if the new one has none. An invalid one displaces nothing. */
  acceptAbsence(): void {
    const { active } = this.owner;
    const cause = this.byServer.get(active)?.ownError;
    if (active === this.shown || !this.isSettledBy(active)) return;
    if (cause?.code !== 'RESOURCE_NOT_FOUND' && cause?.code !== 'RESOURCE_REMOVED') return;
    this.removal = new XdsError('RESOURCE_REMOVED', cause.message, { cause });
    this.show(active);
  }

  reportOutage(): void {
    if (this.byServer.size > 0 && this.error === this.owner.outage) {
      this.subscriber.changed('error', this);
    }
  }

  private heard(index: number, change: Change, entry: Entry<T>): void {
    const { owner } = this;
    // One server's failure is the fallback's to judge.
    if (change === 'error' && !entry.ownError) return;
    if (index === this.shown) {
      const isOwn = entry === this.byServer.get(index)?.entry;
      this.subscriber.changed(change, isOwn ? this : withoutConnectionError(entry));
    }
    owner.heard();
  }

  private show(index: number): boolean {
    if (index === this.shown || this.byServer.size === 0) return false;
    const lost = new Set(this.covered().flatMap(old => (old.value === undefined ? [] : old.name)));
    this.shown = index;
    this.resubscribe();
    const tell = (change: Change, state: ResourceState<T>): void => {
      if (this.byServer.size > 0) this.subscriber.changed(change, state);
    };
    for (const state of this.covered()) {
      const had = lost.delete(state.name);
      if (state.value !== undefined) tell('update', state);
      else if (had) tell('remove', state);
      else if (state.error && state.error !== this.owner.outage) tell('error', state);
    }
    for (const name of lost) tell('remove', { name, value: undefined, error: undefined });
    return true;
  }
}

function withoutConnectionError<T>(entry: Entry<T>): ResourceState<T> {
  const { name, value, ownError: error, isAsked, rejected } = entry;
  return { name, value, error, isAsked, rejected };
}
