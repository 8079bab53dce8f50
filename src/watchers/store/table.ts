import { type Feed, type Inbox, type Update, WILDCARD } from '../../resources/delivery';
import type { ResourceType } from '../../resources/resource-type';
import type { ValidationContext } from '../../resources/validation';
import { canonicalName } from '../../resources/xdstp';
import type { Environment } from '../../util/environment';
import { isOutage, XdsError, type XdsErrorCode } from '../../util/errors';
import { INSPECT } from '../../util/log';
import { quote } from '../../util/text';
import {
  type Change,
  Entry,
  type Held,
  lifetimeOf,
  type ResourceStatus,
  type Subscriber,
  TableSubscription,
} from './entry';
import { type Aliases, Globs, RecentlyDropped, type UniqueKeys } from './indexes';
import { ResponseHandler } from './response';
import type { Store } from './store';

const ABSENCE_MS = 15_000;
const TRANSIENT_ABSENCE_MS = 30_000;
/** How long the server has to send a resource afresh before its remembered value is served. */
const HEAD_START_MS = 250;

/** Hears how a source is faring. Each of the source's tables reports the same events. */
export interface Monitor {
  connected(): void;
  disconnected(error: XdsError | undefined): void;
  answered(typeUrl: string, firstForWildcard: boolean): void;
}

/** The resources of one type from one source: who wants them, what we hold, and for how long. */
export class Table<T> implements Inbox {
  readonly entries = new Map<string, Entry<T>>();
  version = '';
  /** The version of the last State-of-the-World response that listed every resource. */
  listedAt: string | undefined;
  connectionError: XdsError | undefined;
  recent: RecentlyDropped<T> | undefined;
  /** Whether a response has been applied since the wildcard subscription began. */
  wildcardAnswered = false;
  readonly context: ValidationContext;
  readonly env: Environment;
  readonly feed: Feed;
  readonly globs: Globs<T> | undefined;
  /** These are made when a response first needs them. */
  aliases: Aliases<T> | undefined;
  keys: UniqueKeys<T> | undefined;
  /** Holds the wildcard's subscriptions, if it has any. */
  private everything: Entry<T> | undefined;
  /** Entries whose absence timer starts with the next request. */
  private readonly unrequested = new Set<Entry<T>>();
  /** Entries that lost a subscriber in this tick, and may yet gain another. */
  private readonly unswept = new Set<Entry<T>>();
  private responses = 0;
  private forgotSecret = false;
  /** Whether anything has expired since the last response. What only a wildcard covered leaves no entry. */
  private hasExpiries = false;

  constructor(
    readonly type: ResourceType<T>,
    readonly store: Store,
  ) {
    this.context = store.context;
    this.env = store.env;
    if (type.hasGlobs) this.globs = new Globs(this.entries);
    this.feed = store.source.attach(this);
  }

  get typeUrl(): string {
    return this.type.typeUrl;
  }

  get wildcard(): boolean {
    return this.everything !== undefined;
  }

  get wanted(): boolean {
    return this.wildcard || this.entries.size > 0;
  }

  /**
   * The subscriber hears of changes only; the subscription shows the present state. `timeoutMs`
   * bounds the wait for a first answer, connected or not, and zero means for ever.
   */
  subscribe(asked: string, subscriber: Subscriber<T>, timeoutMs?: number): TableSubscription<T> {
    const name = canonicalName(asked);
    const entry =
      name === WILDCARD
        ? (this.everything ??= new Entry(name, this))
        : (this.entries.get(name) ?? this.addEntry(name));
    const subscription = new TableSubscription(asked, entry);
    const isFirst = !entry.subscriptions;
    // Most entries only ever have one, and a push sets aside room for many.
    if (entry.subscriptions) entry.subscriptions.push(subscription);
    else entry.subscriptions = [subscription];
    if (name !== WILDCARD && entry.status === 'REQUESTED') {
      if (timeoutMs !== undefined) this.limitWait(entry, timeoutMs);
      if (isFirst) this.startWaiting(entry);
    }
    // A remembered value may have been served just now, when the subscriber could not yet read it.
    subscription.subscriber = subscriber;
    if (isFirst) this.feed.subscribe(name);
    return subscription;
  }

  sweepSoon(entry: Entry<T>): void {
    if (this.unswept.size === 0) queueMicrotask(() => this.sweep());
    this.unswept.add(entry);
  }

  /** The entry that a delivered resource belongs in, unless nobody asked for it. */
  entryFor(name: string): Entry<T> | undefined {
    const glob = this.globs?.over(name);
    if (glob) this.settle(glob, 'ACKED', undefined);
    return this.entries.get(name) ?? (this.wildcard || glob ? this.addEntry(name) : undefined);
  }

  names(): string[] {
    const names: string[] = [];
    for (const entry of this.entries.values()) if (entry.subscriptions) names.push(entry.name);
    return names;
  }

  isNamed(name: string): boolean {
    return this.entries.get(canonicalName(name))?.subscriptions !== undefined;
  }

  /** Whether any subscriber is going to read its value. */
  isRead({ subscriptions }: Entry<T>): boolean {
    const reads = ({ subscriber }: TableSubscription<T>): boolean => !subscriber?.isPassive;
    return Boolean(subscriptions?.some(reads) || this.everything?.subscriptions?.some(reads));
  }

  awaitsAny(): boolean {
    for (const { status } of this.entries.values()) if (status === 'REQUESTED') return true;
    return false;
  }

  needsServer(): boolean {
    if (this.wildcard && (!this.wildcardAnswered || this.hasExpiries)) return true;
    for (const { held, status, absenceTimer } of this.entries.values()) {
      if (held ? absenceTimer : status !== 'ACKED') return true;
    }
    return this.holdsExpiring();
  }

  holdsExpiring(): boolean {
    for (const { held } of this.entries.values()) if (held && lifetimeOf(held)) return true;
    return false;
  }

  lacks(name: string): boolean {
    const entry = this.entries.get(canonicalName(name));
    if (!entry) return this.wildcard || this.globs?.over(canonicalName(name)) !== undefined;
    return !entry.held && entry.status !== 'NACKED' && entry.status !== 'RECEIVED_ERROR';
  }

  heldVersions(): Map<string, string> {
    const versions = new Map<string, string>();
    for (const { name, held } of this.entries.values()) if (held) versions.set(name, held.version);
    return versions;
  }

  trust(name: string): void {
    const entry = this.entries.get(name);
    entry?.stopDeadline();
    if (entry) this.unrequested.delete(entry);
  }

  doubt(name: string): void {
    const entry = this.entries.get(name);
    if (entry) this.unrequested.add(entry);
  }

  requested(): void {
    const { resourceTimerIsTransient } = this.context.features;
    const waitMs = resourceTimerIsTransient ? TRANSIENT_ABSENCE_MS : ABSENCE_MS;
    for (const entry of this.unrequested) {
      if (entry.deadline) continue;
      entry.absenceTimer ??= this.env.clock.after(waitMs, () => this.suspect(entry, waitMs));
    }
    this.unrequested.clear();
  }

  apply(update: Update): Generator<void, string | undefined> {
    return new ResponseHandler(this, update, ++this.responses).run();
  }

  /** A response's resources have all been taken in. Gives whether it is the wildcard's first. */
  received(): boolean {
    const firstForWildcard = this.wildcard && !this.wildcardAnswered;
    this.wildcardAnswered = this.wildcard;
    return firstForWildcard;
  }

  /** Its removals have too. */
  applied(firstForWildcard: boolean): void {
    this.hasExpiries = false;
    this.store.health.answered();
    this.store.monitor?.answered(this.typeUrl, firstForWildcard);
    for (const { subscriber } of this.everything?.subscriptions ?? []) subscriber?.listed?.();
  }

  delivered(entry: Entry<T>, bytes: Uint8Array): void {
    for (const each of [this.everything, entry]) {
      for (const { subscriber } of each?.subscriptions ?? []) {
        subscriber?.delivered?.(entry.name, bytes, this.context);
      }
    }
  }

  opened(): void {
    this.connectionError = undefined;
  }

  connected(): void {
    this.opened();
    if (this.wanted) this.store.health.connected();
    this.store.monitor?.connected();
  }

  disconnected(error?: XdsError): void {
    this.store.health.disconnected(error);
    this.store.monitor?.disconnected(error);
    this.unrequested.clear();
    for (const entry of this.entries.values()) {
      entry.stopWaiting();
      if (entry.held) entry.stopDeadline();
      if (entry.status === 'REQUESTED' || isOutage(entry.ownError)) this.unrequested.add(entry);
    }
    if (error) this.connectionError = error;
    for (const { deadline } of [...this.entries.values()]) deadline?.overdue?.();
    if (!error) return;
    for (const entry of [...this.entries.values()]) {
      this.revive(entry);
      if (!entry.ownError) entry.tell('error', entry);
    }
    this.everything?.tell('error', this.everything);
  }

  /** Serves `held`, and restarts its TTL. */
  accept(entry: Entry<T>, held: Held<T>): void {
    const isNew = entry.held !== held;
    if (entry.ownError) this.env.log.forget(entry.ownError.message);
    this.settle(entry, 'ACKED', undefined);
    this.hold(entry, held);
    if (isNew) this.notify('update', entry);
  }

  /** Records what is wrong with a resource. Its value goes only if `drop` is set. */
  fail(entry: Entry<T>, status: ResourceStatus, error: XdsError, drop: boolean): void {
    const loses = drop && entry.held !== undefined;
    const isRepeat = entry.ownError?.message === error.message;
    this.settle(entry, status, error);
    if (drop) this.release(entry);
    // Unless the server deleted it, the server believes that we still hold it.
    if (loses && error.code !== 'RESOURCE_REMOVED') this.feed.lapsed();
    if (entry.held && !isRepeat) {
      this.env.log.warn(`${error.message}; the last good version is still in use`, error.message);
    }
    if (loses || !isRepeat) this.notify(loses ? 'remove' : 'error', entry);
    if (!entry.held && !entry.subscriptions && status !== 'NACKED') this.evict(entry);
  }

  /** The server no longer has it, or never did. */
  remove(entry: Entry<T>, detail = '', keep = false): void {
    const { ignoreResourceDeletion, failOnDataErrors } = this.context.features;
    if (entry.status === 'DOES_NOT_EXIST') return;
    const error = entry.held
      ? this.error('RESOURCE_REMOVED', entry, `was removed by ${this.origin}${detail}`)
      : this.error('RESOURCE_NOT_FOUND', entry, `does not exist on ${this.origin}${detail}`);
    this.fail(
      entry,
      'DOES_NOT_EXIST',
      error,
      failOnDataErrors || !!this.type.isSecret || !(ignoreResourceDeletion || keep),
    );
  }

  /** Starts or cancels the TTL of the value that `entry` now holds. */
  hold(entry: Entry<T>, held: Held<T>): void {
    entry.held = held;
    entry.stopExpiry();
    const ttl = lifetimeOf(held);
    if (!ttl) return;
    const limit = ttl === held.ttl ? 'TTL' : 'policy.endpoint_stale_after';
    const { clock } = this.env;
    const expire = (): void => {
      const problem = `expired: ${this.origin} did not renew it within its ${limit} of ${ttl.ms / 1000} s`;
      const error = this.error('RESOURCE_EXPIRED', entry, problem);
      this.hasExpiries = true;
      this.env.reporter?.expired(this.store.health.server, this.typeUrl, entry.name, error);
      this.fail(entry, 'DOES_NOT_EXIST', error, true);
    };
    entry.expiryTimer = clock.after(ttl.expiresAt - clock.now(), () => {
      entry.expiryTimer = this.feed.afterLateRenewal?.(expire);
      if (!entry.expiryTimer) expire();
    });
  }

  get origin(): string {
    return this.store.origin;
  }

  error(code: XdsErrorCode, { name }: Entry<T>, problem: string, cause?: unknown): XdsError {
    return new XdsError(code, `${this.type.label} ${quote(name)} ${problem}`, { cause });
  }

  close(): void {
    for (const entry of this.entries.values()) this.evict(entry);
    this.everything = undefined;
    this.recent?.clear();
  }

  /** The bytes that it keeps may hold keys. */
  [INSPECT](): string {
    return `[Table ${this.type.label}]`;
  }

  private addEntry(name: string): Entry<T> {
    const entry = new Entry<T>(name, this);
    this.entries.set(name, entry);
    this.globs?.add(entry);
    return entry;
  }

  private startWaiting(entry: Entry<T>): void {
    this.unrequested.add(entry);
    if (this.forgotSecret) {
      // The server may have missed that we left it, and believe that we still hold it.
      entry.expiryTimer = this.env.clock.after(HEAD_START_MS, () => {
        if (entry.status === 'REQUESTED') this.feed.rejoin?.(entry.name);
      });
    }
    if (!this.recent?.get(entry.name)) return;
    if (this.connectionError) this.revive(entry);
    // With nothing held, the expiry timer is free to time the server's head start.
    else entry.expiryTimer = this.env.clock.after(HEAD_START_MS, () => this.revive(entry));
  }

  /** Of several subscribers' limits, the first to pass ends the wait for all. */
  private limitWait(entry: Entry<T>, timeoutMs: number): void {
    const { clock } = this.env;
    const at = timeoutMs ? clock.now() + timeoutMs : Infinity;
    if (entry.deadline && entry.deadline.at <= at) return;
    const timeOut = (): void => {
      entry.deadline = undefined;
      if (entry.held) return;
      const known = this.connectionError;
      const problem =
        `did not come from ${this.origin} within the initial_fetch_timeout of ` +
        `${timeoutMs / 1000} s${known ? `. ${known.message}` : ''}`;
      const cause = known ?? new XdsError('SERVER_UNREACHABLE', `${this.origin} has not answered`);
      this.fail(entry, 'TIMEOUT', this.error('RESOURCE_TIMEOUT', entry, problem, cause), false);
      // Only a server that has been asked can show that there is no such resource.
      if (this.entries.get(entry.name) === entry) this.unrequested.add(entry);
    };
    const expire = (): void => {
      if (this.unrequested.has(entry) || this.connectionError) return timeOut();
      entry.deadline = { at, timer: undefined, overdue: timeOut };
      this.suspect(entry, timeoutMs);
    };
    entry.stopDeadline();
    entry.deadline = { at, timer: timeoutMs ? clock.after(timeoutMs, expire) : undefined };
  }

  private revive(entry: Entry<T>): void {
    const held = entry.status === 'REQUESTED' ? this.recent?.get(entry.name) : undefined;
    // A later full listing went by without it, so it may have been deleted meanwhile.
    if (!held || held.version !== (this.listedAt ?? held.version)) return;
    this.recent?.forget(entry.name);
    entry.status = 'ACKED';
    // Where the server is bound to answer, its silence will still mean that the resource is gone.
    if (!this.feed.answersEverySubscription) this.settle(entry, 'ACKED', undefined);
    this.hold(entry, held);
    this.notify('update', entry);
  }

  /** The wait is over, but a server that is frozen or gone has not said that there is nothing. */
  private suspect(entry: Entry<T>, waitedMs: number): void {
    const giveUp = (): void => this.giveUp(entry, waitedMs);
    entry.stopWaiting();
    if (this.feed.whenResponsive) entry.absenceTimer = this.feed.whenResponsive(waitedMs, giveUp);
    else giveUp();
  }

  private giveUp(entry: Entry<T>, waitedMs: number): void {
    const silence = `was not sent by ${this.origin} within ${waitedMs / 1000} s`;
    if (this.context.features.resourceTimerIsTransient) {
      this.fail(entry, 'TIMEOUT', this.error('RESOURCE_TIMEOUT', entry, silence), false);
    } else if (entry.held) {
      this.remove(entry);
    } else {
      const problem =
        `${silence}, so it does not exist. Check its name and the node id. A snapshot cache in ` +
        'ADS mode also withholds resources until all of their type are requested';
      this.fail(entry, 'DOES_NOT_EXIST', this.error('RESOURCE_NOT_FOUND', entry, problem), true);
    }
  }

  private settle(entry: Entry<T>, status: ResourceStatus, error: XdsError | undefined): void {
    entry.status = status;
    entry.ownError = error;
    entry.rejected = undefined;
    entry.stopDeadline();
    entry.stopWaiting();
    this.unrequested.delete(entry);
    this.recent?.forget(entry.name);
  }

  private release(entry: Entry<T>): void {
    entry.held = undefined;
    entry.stopExpiry();
  }

  private evict(entry: Entry<T>): void {
    entry.stopDeadline();
    entry.stopWaiting();
    entry.stopExpiry();
    this.unrequested.delete(entry);
    this.entries.delete(entry.name);
    this.globs?.delete(entry);
    for (const member of this.globs?.membersOf(entry.name) ?? []) {
      if (!member.subscriptions && !this.wildcard) this.evict(member);
    }
  }

  private notify(change: Change, entry: Entry<T>): void {
    entry.tell(change, entry);
    this.globs?.over(entry.name)?.tell(change, entry);
    this.everything?.tell(change, entry);
  }

  private sweep(): void {
    for (const entry of this.unswept) {
      const { name } = entry;
      const left = entry.subscriptions?.filter(({ subscriber }) => subscriber);
      entry.subscriptions = left?.length ? left : undefined;
      if (entry.subscriptions) continue;
      if (entry === this.everything) {
        this.everything = undefined;
        this.wildcardAnswered = false;
        for (const other of this.entries.values()) if (!other.subscriptions) this.evict(other);
        this.feed.unsubscribe(name);
      } else if (entry === this.entries.get(name)) {
        if (!(this.wildcard || this.globs?.over(name)) || !entry.held) this.drop(entry);
        this.feed.unsubscribe(name);
      }
    }
    this.unswept.clear();
    if (!this.store.wanted) this.store.onUnused?.();
  }

  private drop(entry: Entry<T>): void {
    this.evict(entry);
    if (!entry.held || entry.status === 'DOES_NOT_EXIST') return;
    if (this.type.isSecret) {
      this.forgotSecret = true;
      return this.feed.lapsed();
    }
    this.recent ??= new RecentlyDropped(this.env.clock);
    this.recent.remember(entry.name, entry.held);
  }
}
