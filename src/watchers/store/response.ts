import type { Delivered, RepeatHolder, ReportedError, Update } from '../../resources/delivery';
import { worthWarning } from '../../resources/listener/gateways';
import { isSameType, wrongType } from '../../resources/type-url';
import {
  FieldError,
  kindOfPath,
  type SharedParts,
  Validation,
  type ValidationContext,
} from '../../resources/validation';
import { canonicalName } from '../../resources/xdstp';
import { throwIfShort } from '../../util/descriptors';
import { messageOf } from '../../util/errors';
import { statusName } from '../../util/protocol';
import { listSome, printable, quote, truncate, truncateMiddle } from '../../util/text';
import { type Entry, Held } from './entry';
import { Aliases, UniqueKeys } from './indexes';
import type { Table } from './table';

/** Keeps a NACK far below the 4 MiB that servers accept. */
const MAX_NACK_LENGTH = 100_000;
const MAX_PROBLEM_LENGTH = 1000;

type Body = NonNullable<Delivered['body']>;

/** Applies one response to a table: its valid resources, even if others are not (gRFC A46). */
export class ResponseHandler<T> implements RepeatHolder {
  private nack = '';
  private unlistedFailures = 0;
  private bodies = 0;
  private valid = 0;
  private invalid = 0;
  /** All of the response's resources count as delivered at this time. */
  private readonly at = Date.now();
  private heartbeats = 0;
  private sawUnnamed = false;
  private readonly parts: SharedParts = new Map();
  private context: ValidationContext | undefined;
  /** Valid values of a type with unique keys, which wait until the whole response has been read. */
  private offered: Map<Entry<T>, Held<T>> | undefined;
  /** What the response says by real name, which reaches the aliases that it does not mention. */
  private readonly byRealName: [Entry<T>, Delivered][] = [];

  constructor(
    private readonly table: Table<T>,
    private readonly update: Update,
    private readonly id: number,
  ) {}

  *run(): Generator<void, string | undefined> {
    const { table, update } = this;
    let index = 0;
    const mayRepeat = this.id > 1 && !table.globs && !this.table.aliases;
    const resources = mayRepeat ? update.resources.without?.(table.typeUrl, this) : undefined;
    for (const resource of resources ?? update.resources) {
      if (typeof resource === 'number') index += resource - 1;
      else if (resource instanceof Error) this.unnamed(index, resource);
      else if (resource.body) this.take(resource, resource.body, index);
      else if (table.type.bodilessIsAbsent) this.markUnknown(resource);
      else this.heartbeat(resource);
      index++;
      yield;
    }
    for (const [entry, resource] of this.byRealName) yield this.passOn(entry, resource);
    if (table.type.keyOf) this.acceptOffered();
    // Whoever hears that a name is missing may look for its stand-in among the others.
    const firstForWildcard = table.received();
    // With no pause, so that nobody sees a key that is on its way from one resource to another.
    if (table.type.keyOf) Array.from(this.removeAbsent());
    else yield* this.removeAbsent();
    table.applied(firstForWildcard);
    const { valid, invalid, unlistedFailures: more } = this;
    const { version } = update;
    const nack = more ? `${this.nack}; and ${more} more` : this.nack || undefined;
    if (!nack && (this.bodies > 0 || this.heartbeats === 0)) table.version = version;
    const outcome = { version, valid, invalid, nack };
    table.env.reporter?.response(table.store.health.server, table.typeUrl, outcome);
    return nack;
  }

  takeRepeat(name: string, bytes: string): boolean {
    const entry = this.table.entries.get(name);
    if (entry?.held?.bytes !== bytes || entry.rejected || entry.seenIn === this.id) return false;
    this.bodies++;
    entry.seenIn = this.id;
    this.offer(entry, entry.held, this.update.version, undefined);
    return true;
  }

  private *removeAbsent(): Generator<void> {
    const { table, update } = this;
    // In this order, so that a server may remove a resource and also say why.
    for (const name of update.removed) yield this.remove(canonicalName(name));
    for (const error of update.errors) yield this.report(error);
    if (!this.listsEverything()) return;
    table.listedAt = update.version;
    for (const entry of [...table.entries.values()].filter(({ seenIn }) => seenIn !== this.id)) {
      // Absence says nothing of a name never received: the response may predate our request.
      if (!(entry.held ?? entry.rejected)) continue;
      // It may have been dropped during a pause.
      if (table.entries.get(entry.name) !== entry) continue;
      // A reported error explains the absence until the resource is sent again (gRFC A88).
      if (entry.status !== 'RECEIVED_ERROR') yield table.remove(entry);
    }
  }

  private listsEverything(): boolean {
    const { table, update } = this;
    if (!update.stateOfTheWorld || !table.type.fullState || this.sawUnnamed) return false;
    if (this.bodies > 0) return true;
    // go-control-plane's heartbeats leave out whatever has no TTL, and may thus be empty.
    const { version } = update;
    const isRepeat = version !== '' && (version === table.version || version === table.listedAt);
    return this.heartbeats === 0 && !isRepeat;
  }

  private take(resource: Delivered, body: Body, index: number): void {
    const { table } = this;
    this.bodies++;
    let name: string;
    try {
      name = canonicalName(resource.name || table.type.nameOf(body.bytes));
      if (!name) throw new Error('it has no name');
    } catch (error) {
      return this.unnamed(index, error);
    }
    const entry = table.entryFor(name);
    if (entry) this.store(entry, resource, body);
    else if (resource.invalid ?? isSameType(body.typeUrl, table.typeUrl))
      this.updateDropped(name, resource, body);
    else this.unnamed(index, this.mismatch(body), 'does not belong');
    if (entry) this.table.aliases?.unbind(entry);
    for (const holder of this.table.aliases?.holders(name) ?? [])
      this.byRealName.push([holder, resource]);
    for (const spelling of resource.aliases) {
      const alias = canonicalName(spelling);
      const aliased = alias === name ? undefined : table.entries.get(alias);
      if (!aliased) continue;
      (table.aliases ??= new Aliases(table.entries)).bind(aliased, name);
      this.store(aliased, resource, body);
    }
  }

  private passOn(entry: Entry<T>, resource: Delivered): void {
    if (entry.seenIn === this.id) return;
    if (resource.body) this.store(entry, resource, resource.body);
    else if (this.table.type.bodilessIsAbsent) this.table.remove(entry);
    else this.renew(entry, resource);
  }

  /** A resource with no body is the server's way of saying that it knows no such virtual host. */
  private markUnknown(resource: Delivered): void {
    const name = canonicalName(resource.name);
    const named = [name, ...resource.aliases].map(n => this.table.entries.get(canonicalName(n)));
    this.table.recent?.forget(name);
    for (const entry of [...named, ...(this.table.aliases?.holders(name) ?? [])]) {
      if (entry) this.byRealName.push([entry, resource]);
    }
  }

  private acceptOffered(): void {
    const { table, offered } = this;
    if (!offered) return;
    const removed = new Set(this.update.removed.map(canonicalName));
    const listsEverything = this.listsEverything();
    const conflicts = (table.keys ??= new UniqueKeys(table)).findConflicts(
      offered,
      ({ name, seenIn }) => seenIn !== this.id && (listsEverything || removed.has(name)),
    );
    for (const [entry, held] of offered) {
      const owner = conflicts.get(entry);
      if (owner === undefined) this.accept(entry, held);
      // Its bytes are not remembered, since they are good once the other has gone.
      else
        this.reject(entry, held, '', new FieldError(`key conflicts with that of ${quote(owner)}`));
    }
  }

  private store(entry: Entry<T>, resource: Delivered, body: Body): void {
    if (!this.claim(entry, 'appears more than once in the response')) return;
    const { table } = this;
    if (resource.invalid) return this.reject(entry, resource, '', resource.invalid);
    const bytes = body.bytes.toString('latin1');
    if (!isSameType(body.typeUrl, table.typeUrl)) {
      // A response that is about something else says nothing of what it leaves out.
      this.sawUnnamed = true;
      return this.reject(entry, resource, '', new FieldError(this.mismatch(body)));
    }
    if (hasNegativeTtl(resource))
      return this.reject(entry, resource, '', new FieldError('ttl is negative'));
    if (bytes && entry.rejected?.bytes === bytes) {
      entry.rejected = { ...entry.rejected, version: resource.version, at: this.at };
      return this.refuse(entry, entry.rejected.problem);
    }
    if (entry.rejected || entry.held?.bytes !== bytes) table.delivered(entry, body.bytes);

    let held = entry.held ?? table.recent?.get(entry.name);
    try {
      if (held?.bytes !== bytes) held = this.decode(entry, body.bytes, bytes);
    } catch (error) {
      return this.reject(entry, resource, bytes, error);
    }
    this.offer(entry, held, resource.version, this.ttlOf(resource));
  }

  private mismatch({ typeUrl }: Body): string {
    return `it ${wrongType(typeUrl, `not ${this.table.type.label}`)}`;
  }

  /** Takes a value that is valid in itself. */
  private offer(entry: Entry<T>, held: Held<T>, version: string, ttl: Held<T>['ttl']): void {
    for (const { subscriber } of entry.subscriptions ?? []) {
      const objection = subscriber?.objection?.(held.value);
      // These bytes are not remembered as bad, since they may suit the next subscriber.
      if (objection) return this.reject(entry, { version }, '', new FieldError(objection));
    }
    held.version = version;
    held.updatedAt = this.at;
    held.ttl = ttl;
    held.freshness = this.ttlOf({ ttlMs: held.staleAfterMs });
    if (this.table.type.keyOf) (this.offered ??= new Map()).set(entry, held);
    else this.accept(entry, held);
  }

  private accept(entry: Entry<T>, held: Held<T>): void {
    this.valid++;
    this.table.accept(entry, held);
  }

  private decode(entry: Entry<T>, body: Buffer, bytes: string): Held<T> {
    const { name } = entry;
    const { type, context, env } = this.table;
    const isAds = context.server !== undefined && !context.source;
    this.context ??= isAds ? { ...context, adsIsDelta: !this.update.stateOfTheWorld } : context;
    const check = new Validation(this.context, name);
    check.held = entry.held;
    check.parts = this.parts;
    const value = type.decode(body, check);
    throwIfShort();
    const { skipped } = check;
    const news = worthWarning(check).filter(path =>
      env.log.isNew(`${type.label} ${kindOfPath(path)}`),
    );
    if (news.length > 0) {
      const settings = listSome(news, String);
      env.log.warn(`${type.label} ${quote(name)} has settings that are skipped: ${settings}`);
    }
    const isKept = !type.isMostlyUnused || !check.isRepeatable || this.table.isRead(entry);
    const held = new Held(bytes, type, this.context, isKept ? value : undefined);
    held.skipped = skipped;
    held.staleAfterMs = type.staleAfter?.(value);
    return held;
  }

  private reject(
    entry: Entry<T>,
    { version }: { version: string },
    bytes: string,
    cause: unknown,
  ): void {
    throwIfShort(cause);
    const { table } = this;
    const problem = truncateMiddle(messageOf(cause), MAX_PROBLEM_LENGTH);
    const text = `from ${table.origin} was rejected: ${problem}`;
    const error = table.error('RESOURCE_INVALID', entry, text, cause);
    table.fail(entry, 'NACKED', error, table.context.features.failOnDataErrors);
    if (!entry.held) table.env.log.warn(error.message);
    entry.rejected = { bytes, problem, version, at: this.at };
    this.refuse(entry, problem);
  }

  private heartbeat(resource: Delivered): void {
    const { table } = this;
    this.heartbeats++;
    const name = canonicalName(resource.name);
    const entry = table.entries.get(name);
    if (entry) this.renew(entry, resource);
    else if (table.lacks(name)) table.feed.refetch(resource.name);
    for (const holder of this.table.aliases?.holders(name) ?? [])
      this.byRealName.push([holder, resource]);
  }

  /** A heartbeat renews the version that we hold, and no other. */
  private renew(entry: Entry<T>, resource: Delivered): void {
    const { table, update } = this;
    entry.seenIn = this.id;
    if (hasNegativeTtl(resource)) return this.refuseResponse(entry, 'ttl is negative');
    const { held } = entry;
    if (!held) {
      // It may also have expired before this watch began. Delta would have sent it again for that.
      const isOwed = update.stateOfTheWorld
        ? table.lacks(entry.name)
        : entry.ownError?.code === 'RESOURCE_EXPIRED';
      if (isOwed) table.feed.refetch(entry.name);
    } else if (
      resource.version === held.version ||
      (update.stateOfTheWorld && resource.version === table.version)
    ) {
      held.ttl = this.ttlOf(resource);
      entry.stopDeadline();
      entry.stopWaiting();
      table.hold(entry, held);
    }
  }

  /** Keeps the memory of a dropped resource true while the server goes on sending it. */
  private updateDropped(name: string, { version }: Delivered, body: Body): void {
    const held = this.table.recent?.get(name);
    if (held?.bytes === undefined) return;
    if (held.bytes === body.bytes.toString('latin1')) held.version = version;
    else this.table.recent?.forget(name);
  }

  private report({ name, code, message }: ReportedError): void {
    const { table } = this;
    const entry = name ? table.entryFor(canonicalName(name)) : undefined;
    if (!entry || !this.claim(entry, 'is both sent and reported as an error')) return;
    const status = statusName(code);
    const detail = ` (${status}: ${quote(message)})`;
    if (status === 'NOT_FOUND') return table.remove(entry, detail);
    const problem = `was withheld by ${table.origin}${detail}`;
    const drop = status === 'PERMISSION_DENIED' && table.context.features.failOnDataErrors;
    table.fail(entry, 'RECEIVED_ERROR', table.error('RESOURCE_UNAVAILABLE', entry, problem), drop);
  }

  private remove(name: string): void {
    const { entries, type, context } = this.table;
    const entry = entries.get(name);
    const outlives = context.rules.keepsRemovedWhileNamed && type.outlivesRemoval;
    const keep = outlives && !!entry?.subscriptions;
    this.table.recent?.forget(name);
    if (entry?.seenIn === this.id) this.refuseResponse(entry, 'it is both sent and removed');
    else if (entry) this.table.remove(entry, '', keep);
    // An alias that this response has given to another resource stays.
    for (const holder of this.table.aliases?.holders(name) ?? []) {
      if (holder.seenIn !== this.id) this.table.remove(holder, '', outlives);
    }
  }

  /** Returns false, and NACKs, if this response has already spoken of the entry. */
  private claim(entry: Entry<T>, otherwise: string): boolean {
    const isFirst = entry.seenIn !== this.id;
    entry.seenIn = this.id;
    if (!isFirst) this.refuseResponse(entry, `it ${otherwise}`);
    return isFirst;
  }

  private ttlOf({ ttlMs }: Pick<Delivered, 'ttlMs'>): Held<T>['ttl'] {
    if (ttlMs === undefined) return undefined;
    return { ms: ttlMs, expiresAt: this.table.env.clock.now() + ttlMs };
  }

  /** It might be any resource, so nothing may be deleted for being absent. */
  private unnamed(index: number, error: unknown, verdict = 'is unreadable'): void {
    throwIfShort(error);
    const { table } = this;
    this.sawUnnamed = true;
    // With no subscription there is nothing to refuse, and istiod crashes on such a NACK.
    if (!table.wanted) return;
    const failure = `resources[${index}] ${verdict}: ${truncate(messageOf(error), 200)}`;
    if (!this.nack) table.env.log.warn(`${table.type.label} from ${table.origin}: ${failure}`);
    this.addFailure(failure);
  }

  /** NACKs for a fault in the response rather than in the resource, whose state it leaves alone. */
  private refuseResponse(entry: Entry<T>, problem: string): void {
    const { type, origin, env } = this.table;
    env.log.warn(`${type.label} ${quote(entry.name)} from ${origin}: ${problem}`);
    this.refuse(entry, problem);
  }

  private refuse({ name }: Entry<T>, problem: string): void {
    this.addFailure(`${this.table.type.label} ${quote(name)}: ${problem}`);
  }

  private addFailure(failure: string): void {
    this.invalid++;
    if (this.nack.length > MAX_NACK_LENGTH) this.unlistedFailures++;
    else this.nack += (this.nack ? '; ' : '') + printable(failure);
  }
}

function hasNegativeTtl({ ttlMs }: Delivered): boolean {
  return ttlMs !== undefined && ttlMs < 0;
}
