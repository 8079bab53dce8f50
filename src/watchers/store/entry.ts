// One resource of a table, and what its subscribers see of it.
import { WILDCARD } from '../../resources/delivery';
import type { ResourceType } from '../../resources/resource-type';
import { NONE, Validation, type ValidationContext } from '../../resources/validation';
import type { Timer } from '../../util/clock';
import type { XdsError } from '../../util/errors';
import { INSPECT } from '../../util/log';
import type { ResourceStatus } from './dump';
import type { Table } from './table';

/** What is known of one resource. With both fields set, the value is stale but still serves. */
export interface ResourceState<T> {
  readonly name: string;
  readonly value: T | undefined;
  readonly error: XdsError | undefined;
  /** It is false if only a wildcard covers it. */
  readonly isAsked?: boolean;
  /** The last bytes that failed validation, as Latin-1. */
  readonly rejected?: { readonly bytes: string } | undefined;
}

/** A new value, the loss of the value, or an error that leaves the value as it was. */
export type Change = 'update' | 'remove' | 'error';

export interface Subscriber<T> {
  /** Called while a response is being applied. It may subscribe and unsubscribe, but not throw. */
  changed(change: Change, resource: ResourceState<T>): void;
  /** A resource has new bytes, which may not be valid and must not be kept. */
  delivered?(name: string, bytes: Uint8Array, context: ValidationContext): void;
  /** Tells a wildcard's subscriber that a response has been taken in whole, even an empty one. */
  listed?(): void;
  /** It only keeps resources coming, and reads no value, so none need be kept for its sake. */
  readonly isPassive?: boolean | undefined;
  /** Why a value that is valid in itself must be rejected for this subscriber's sake. */
  objection?(value: T): string | undefined;
}

export interface Subscription<T> extends ResourceState<T> {
  /** Whether we have the resource or know why not, or a wildcard has had a response. */
  readonly answered?: boolean;
  /** Lists what a wildcard or a glob covers, and last the resource itself. */
  covered(): ResourceState<T>[];
  cancel(): void;
}

/** An accepted resource. */
export class Held<T> {
  version = '';
  /** When it was last delivered, by `Date.now()`. */
  updatedAt = 0;
  ttl: Lifetime | undefined;
  /** This comes from `staleAfterMs`. Only its body renews this, not a heartbeat. */
  freshness: Lifetime | undefined;

  skipped: readonly string[] = NONE;
  /** This is the value's own `endpoint_stale_after`. */
  staleAfterMs: number | undefined;

  constructor(
    /**
     * Its bytes as a Latin-1 string. A view would pin the whole response, and a small Buffer pins
     * the 8 kB pool that it was cut from.
     */
    readonly bytes: string,
    private readonly type: ResourceType<T>,
    private readonly context: ValidationContext,
    /** It is let go while nothing reads it, since it takes several times the memory of its bytes. */
    private decoded: T | undefined,
  ) {}

  get value(): T {
    return (this.decoded = this.peek());
  }

  /** Gives the value to a reader of every resource, without keeping it. */
  peek(): T {
    const { decoded, type, bytes, context } = this;
    if (decoded !== undefined || !type.isMostlyUnused) return decoded as T;
    return type.decode(Buffer.from(bytes, 'latin1'), new Validation(context));
  }
}

interface Lifetime {
  readonly ms: number;
  readonly expiresAt: number;
}

/** Returns whichever of its two lifetimes ends first. */
export function lifetimeOf({ ttl, freshness }: Held<unknown>): Lifetime | undefined {
  return freshness && freshness.expiresAt < (ttl?.expiresAt ?? Infinity) ? freshness : ttl;
}

export class Entry<T> implements ResourceState<T> {
  held: Held<T> | undefined;
  status: ResourceStatus = 'REQUESTED';
  /** What is wrong with this resource in particular. */
  ownError: XdsError | undefined;
  /** The last bytes that failed validation, so that a resend is not decoded or reported again. */
  rejected: Readonly<{ bytes: string; problem: string; version: string; at: number }> | undefined;
  /** It is unset while only a wildcard covers it. Cancelled ones stay until the table's sweep. */
  subscriptions: TableSubscription<T>[] | undefined;
  /** The last response that mentioned it. */
  seenIn = 0;
  expiryTimer: Timer | undefined;
  /** Runs while we wait for the server to send it. */
  absenceTimer: Timer | undefined;
  /**
   * Envoy's `initial_fetch_timeout`, which takes the place of that wait until the first answer.
   * Once it has passed, `overdue` is what to do if the server turns out not to be there.
   */
  deadline: Readonly<{ at: number; timer: Timer | undefined; overdue?: () => void }> | undefined;

  constructor(
    readonly name: string,
    readonly table: Table<T>,
  ) {}

  get value(): T | undefined {
    return this.held?.value;
  }

  get error(): XdsError | undefined {
    return this.ownError ?? this.table.connectionError;
  }

  get isAsked(): boolean {
    return this.subscriptions !== undefined;
  }

  /** A resource's bytes may hold a key. */
  [INSPECT](): string {
    return `[Entry ${this.status}]`;
  }

  /** Those who subscribe during the calls are not told, and nor are those who have left. */
  tell(change: Change, resource: ResourceState<T>): void {
    this.subscriptions?.forEach(({ subscriber }) => subscriber?.changed(change, resource));
  }

  stopExpiry(): void {
    this.expiryTimer?.cancel();
    this.expiryTimer = undefined;
  }

  stopDeadline(): void {
    this.deadline?.timer?.cancel();
    this.deadline = undefined;
  }

  stopWaiting(): void {
    this.absenceTimer?.cancel();
    this.absenceTimer = undefined;
  }
}

export type { ResourceStatus };

/** One view of one name in a table. A subscriber may have several, and cancels each by itself. */
export class TableSubscription<T> implements Subscription<T> {
  /** It is unset once the subscription is cancelled. */
  subscriber: Subscriber<T> | undefined;

  constructor(
    /** The name as the subscriber spelt it, where the entry's is canonical. */
    readonly name: string,
    readonly entry: Entry<T>,
  ) {}

  get value(): T | undefined {
    return this.entry.value;
  }

  get error(): XdsError | undefined {
    return this.entry.error;
  }

  get rejected(): ResourceState<T>['rejected'] {
    return this.entry.rejected;
  }

  /** What is wrong with the resource, as opposed to the connection. */
  get ownError(): XdsError | undefined {
    return this.entry.ownError;
  }

  get answered(): boolean {
    return this.name === WILDCARD
      ? this.entry.table.wildcardAnswered
      : this.entry.status !== 'REQUESTED';
  }

  covered(): Entry<T>[] {
    if (this.name !== WILDCARD) {
      return [...(this.entry.table.globs?.membersOf(this.entry.name) ?? []), this.entry];
    }
    const others = [...this.entry.table.entries.values()].filter(
      entry => entry.held ?? entry.rejected,
    );
    return [...others, this.entry];
  }

  cancel(): void {
    if (this.subscriber) this.entry.table.sweepSoon(this.entry);
    this.subscriber = undefined;
  }
}
