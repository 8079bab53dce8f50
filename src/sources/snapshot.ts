import {
  type Delivered,
  type Feed,
  type Inbox,
  type ReportedError,
  type Source,
  WILDCARD,
} from '../resources/delivery';
import { isSameType } from '../resources/type-url';
import { canonicalName } from '../resources/xdstp';
import { runInSlices, systemClock } from '../util/clock';
import { SHORTAGE_RETRY_MS, throwIfShort } from '../util/descriptors';
import type { Environment } from '../util/environment';
import { messageOf, type XdsError } from '../util/errors';
import type { Log } from '../util/log';
import { listSome, quote } from '../util/text';
import { readName } from '../wire/fields';
import { asBuffer } from '../wire/scalars';

/** An error holds its stack, which is far larger than the three bytes that can cause one. */
const MAX_KEPT_FAULTS = 10_000;
const NOT_FOUND = 5;
const VERSION = 'static';

type Item = Delivered | Error;

/** Every resource that a local source has at one time. They are read once, when first needed. */
export class Snapshot {
  readonly items: Item[] = [];
  private readonly byName = new Map<string, Delivered[]>();
  private readonly unread: Iterator<Item>;
  private faults = 0;
  private furtherFault: Error | undefined;

  constructor(
    readonly version: string,
    resources: Iterable<Item>,
    readonly errors: readonly ReportedError[] = [],
  ) {
    this.unread = resources[Symbol.iterator]();
  }

  /** Pauses after each resource. Several readers may take turns. */
  *read(): Generator<void, void> {
    for (let next = this.unread.next(); !next.done; next = this.unread.next()) {
      if (next.value instanceof Error || next.value.invalid) throwIfShort();
      const item = this.lighten(next.value);
      this.items.push(item);
      if (!(item instanceof Error)) {
        for (const name of new Set([nameOf(item), ...item.aliases].map(canonicalName))) {
          const namesakes = this.byName.get(name);
          if (namesakes) namesakes.push(item);
          else this.byName.set(name, [item]);
        }
      }
      yield;
    }
  }

  /** Finds resources of any type, once `read` has finished. */
  named(name: string): readonly Delivered[] {
    return this.byName.get(name) ?? [];
  }

  private lighten(item: Item): Item {
    const isFaulty = item instanceof Error || item.invalid;
    if (!isFaulty || ++this.faults <= MAX_KEPT_FAULTS) return item;
    this.furtherFault ??= new Error(`it is one of over ${MAX_KEPT_FAULTS} faulty resources`);
    return item instanceof Error ? this.furtherFault : { ...item, invalid: this.furtherFault };
  }
}

/** It is empty if the body is unreadable, which the store will report. */
export function nameOf({ name, body }: Pick<Delivered, 'name' | 'body'>): string {
  try {
    return name || (body ? readName(body.bytes) : '');
  } catch {
    return '';
  }
}

/** A source that has all its resources at hand. */
export interface SnapshotSource {
  readonly description: string;
  readonly closed: boolean;
  /** The last good snapshot, and what has gone wrong since. */
  current(): { readonly snapshot?: Snapshot; readonly error?: XdsError };
  /** The snapshot was not read to its end, so the next must be made afresh. */
  discard?(): void;
  /** Whether a resource is for a subscriber to this type to accept or reject. */
  concerns(resource: Delivered, typeUrl: string): boolean;
  /** Why a snapshot that has been read is of no use for this type, if it is not. */
  objection?(snapshot: Snapshot, typeUrl: string): XdsError | undefined;
}

/** Serves one type from a source's snapshots. A new subscription costs only its own resource. */
export class SnapshotFeed implements Feed {
  readonly answersEverySubscription = true;
  private readonly asked = new Set<string>();
  private seen: Snapshot | undefined;
  private served: Snapshot | undefined;
  private objection: XdsError | undefined;
  private reported: XdsError | undefined;
  private busy = false;
  private stale = false;

  constructor(
    private readonly inbox: Inbox,
    private readonly source: SnapshotSource,
    private readonly log: Log,
  ) {}

  subscribe(name: string): void {
    this.asked.add(name);
    this.wake();
  }

  unsubscribe(name: string): void {
    this.asked.delete(name);
  }

  lapsed(): void {}

  refetch(): void {}

  /** Delivers whatever is new, but never inside the caller's `subscribe`. */
  wake(): void {
    this.stale = true;
    if (this.busy) return;
    this.busy = true;
    queueMicrotask(() =>
      runInSlices(
        this.work(),
        () => !this.source.closed,
        () => undefined,
        error => this.startOver(error),
      ),
    );
  }

  /** A fault of ours passes in real time, so the client's clock is not used. */
  private startOver(error: unknown): void {
    const { source } = this;
    this.log.warn(
      `${source.description} could not be applied, and is tried again: ${messageOf(error)}`,
    );
    source.discard?.();
    this.seen = this.served = undefined;
    systemClock.after(SHORTAGE_RETRY_MS, () => {
      this.busy = false;
      this.wake();
    });
  }

  private *work(): Generator<void, void> {
    const { inbox, source } = this;
    while (this.stale) {
      const { snapshot, error } = source.current();
      this.stale = false;
      const before = this.served;
      if (snapshot && snapshot !== this.seen) {
        yield* snapshot.read();
        this.seen = snapshot;
        this.objection = source.objection?.(snapshot, inbox.typeUrl);
        if (!this.objection) this.served = snapshot;
      }
      const fault = error ?? this.objection;
      const asked = [...this.asked];
      this.asked.clear();
      if (!fault && (this.reported || !before)) inbox.connected();
      const { served } = this;
      if (served && (served !== before || asked.includes(WILDCARD))) yield* this.sendAll(served);
      else if (served && asked.length > 0) yield* this.sendSome(served, asked);
      if (fault && fault !== this.reported) inbox.disconnected(fault);
      this.reported = fault;
    }
    this.busy = false;
  }

  private *sendAll(snapshot: Snapshot): Generator<void, void> {
    const { inbox, source } = this;
    const resources = snapshot.items.filter(
      item => item instanceof Error || source.concerns(item, inbox.typeUrl),
    );
    const held = inbox.heldVersions();
    const absent = inbox.names().filter(name => this.find(snapshot, name).length === 0);
    const errors = this.explain(
      snapshot,
      absent.filter(name => !held.has(name)),
    );
    // The store would take an empty list at an unchanged version for a heartbeat.
    const version = resources.length > 0 ? snapshot.version : '';
    yield* inbox.apply({ stateOfTheWorld: true, version, resources, removed: [], errors });

    // As on a stream, leaving out routes or endpoints does not delete them.
    const stillHeld = absent.length > 0 ? inbox.heldVersions() : undefined;
    const kept = absent.filter(name => stillHeld?.has(name));
    if (kept.length === 0) return;
    this.log.warn(
      `${source.description} no longer has ${listSome(kept, quote)}; the last good version is still in use`,
    );
  }

  private *sendSome(snapshot: Snapshot, names: readonly string[]): Generator<void, void> {
    const { inbox } = this;
    const absent = names.filter(name => this.find(snapshot, name).length === 0);
    // The wildcard has brought them already, and sending them again would restart their TTLs.
    const found = inbox.wildcard ? [] : names.flatMap(name => this.find(snapshot, name));
    yield* inbox.apply({
      stateOfTheWorld: false,
      version: inbox.version,
      resources: new Set(found),
      removed: [],
      errors: this.explain(snapshot, absent),
    });
  }

  private find(snapshot: Snapshot, name: string): Delivered[] {
    return snapshot.named(name).filter(item => this.source.concerns(item, this.inbox.typeUrl));
  }

  /** Nothing more is on its way, so a subscriber need not wait to learn that a name is absent. */
  private explain({ errors }: Snapshot, names: readonly string[]): ReportedError[] {
    const given = new Map(errors.map(error => [canonicalName(error.name), error]));
    return names.map(
      name => given.get(name) ?? { name, code: NOT_FOUND, message: 'it lists no such name' },
    );
  }
}

/** The resources that are written in the bootstrap itself. They never change. */
export class StaticSource implements Source, SnapshotSource {
  readonly description = "the bootstrap's static_resources";
  closed = false;
  private readonly snapshot: Snapshot;

  constructor(
    resources: readonly { readonly typeUrl: string; readonly bytes: Uint8Array }[],
    private readonly env: Pick<Environment, 'log'>,
  ) {
    const delivered = resources.map(({ typeUrl, bytes }) => {
      const body = { typeUrl, bytes: asBuffer(bytes) };
      return { name: '', aliases: [], version: VERSION, ttlMs: undefined, body };
    });
    this.snapshot = new Snapshot(VERSION, delivered);
    // `has` must answer at once.
    Array.from(this.snapshot.read());
  }

  has(typeUrl: string, name: string): boolean {
    return this.snapshot.named(canonicalName(name)).some(item => this.concerns(item, typeUrl));
  }

  attach(inbox: Inbox): Feed {
    return new SnapshotFeed(inbox, this, this.env.log);
  }

  current(): { snapshot: Snapshot } {
    return { snapshot: this.snapshot };
  }

  concerns({ body }: Delivered, typeUrl: string): boolean {
    return body !== undefined && isSameType(body.typeUrl, typeUrl);
  }

  close(): void {
    this.closed = true;
  }
}
