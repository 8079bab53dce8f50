import { EventEmitter } from 'eventemitter3';
import type { ResourceType } from '../resources/resource-type';
import { messageOf, type XdsError } from '../util/errors';
import type { Log } from '../util/log';
import type { Change, ResourceState, Subscriber, Subscription } from './store/entry';
import type { Resources } from './store/store';

export interface WatchEvents<T> {
  /** A new value. One that is sent again unchanged is no update. */
  update: (value: T, name: string) => void;
  /** The value is gone: deleted, or expired. */
  remove: (name: string) => void;
  /** Something is wrong. The last value, if there is one, still stands. */
  error: (error: XdsError) => void;
}

/** @internal Keeps track of open watches. */
export interface WatchOwner {
  readonly log: Log;
  opened(watch: { close(): void }): void;
  closed(watch: { close(): void }): void;
}

type EventName = keyof WatchEvents<unknown>;
type Listener<T, E extends EventName> = EventEmitter.EventListener<WatchEvents<T>, E>;

interface Reader<T> {
  /** The newest unread value of each name, so that a slow reader holds little and skips ahead. */
  readonly unread: Map<string, T>;
  wake?: () => void;
}

/**
 * A subscription, as events or as an async iterable of values. It keeps the process alive until it
 * is closed. Iteration goes on through errors, and leaving the loop closes the watch.
 */
export abstract class Watch<T> extends EventEmitter<WatchEvents<T>> implements AsyncIterable<T> {
  #owner: WatchOwner | undefined;
  #readers: Reader<T>[] | undefined;
  #lastError: XdsError | undefined;
  /** The guarded form of each listener, by which it is found again to be removed. */
  readonly #guards = new WeakMap<object, unknown>();

  /** @internal */
  constructor(owner: WatchOwner) {
    super();
    this.#owner = owner;
    owner.opened(this);
  }

  override on<E extends EventName>(event: E, listener: Listener<T, E>, context?: unknown): this {
    return super.on(event, this.#guard(listener), context);
  }

  override once<E extends EventName>(event: E, listener: Listener<T, E>, context?: unknown): this {
    return super.once(event, this.#guard(listener), context);
  }

  override removeListener<E extends EventName>(
    event: E,
    listener?: Listener<T, E>,
    context?: unknown,
    once?: boolean,
  ): this {
    return super.removeListener(event, this.#guard(listener), context, once);
  }

  override addListener<E extends EventName>(
    event: E,
    listener: Listener<T, E>,
    context?: unknown,
  ): this {
    return this.on(event, listener, context);
  }

  override off<E extends EventName>(
    event: E,
    listener?: Listener<T, E>,
    context?: unknown,
    once?: boolean,
  ): this {
    return this.removeListener(event, listener, context, once);
  }

  /** Ends the watch. No event follows. */
  close(): void {
    if (!this.#owner) return;
    this.#owner.closed(this);
    this.#owner = undefined;
    this.stop();
    for (const reader of this.#readers ?? []) reader.wake?.();
  }

  [Symbol.asyncIterator](): AsyncIterator<T, undefined> {
    const reader: Reader<T> = { unread: new Map(this.#owner ? this.current() : []) };
    (this.#readers ??= []).push(reader);
    const values = this.#read(reader);
    return {
      next: () => values.next(),
      // Closing first wakes a pending `next`, which a generator's own `return` would wait behind.
      return: () => (this.close(), values.return(undefined)),
    };
  }

  /** @internal The values that have been announced and still stand. */
  protected abstract current(): Iterable<[string, T]>;

  /** @internal */
  protected abstract stop(): void;

  /** @internal */
  protected announce(value: T, name: string): void {
    for (const reader of this.#readers ?? []) {
      reader.unread.set(name, value);
      reader.wake?.();
    }
    this.emit('update', value, name);
  }

  /** @internal */
  protected announceRemoval(name: string): void {
    for (const reader of this.#readers ?? []) reader.unread.delete(name);
    this.emit('remove', name);
  }

  /** @internal */
  protected announceError(error: XdsError): void {
    // Every failed retry of one outage carries the same error.
    if (error === this.#lastError) return;
    this.#lastError = error;
    this.emit('error', error);
  }

  async *#read(reader: Reader<T>): AsyncGenerator<T, undefined> {
    while (this.#owner) {
      for (const [name, value] of reader.unread) {
        reader.unread.delete(name);
        yield value;
        if (!this.#owner) return;
      }
      await new Promise<void>(resolve => (reader.wake = resolve));
    }
  }

  /** Wraps a listener so that its failure reaches the log, and not the listeners after it. */
  #guard<L>(listener: L): L {
    if (typeof listener !== 'function') return listener;
    if (this.#guards.has(listener)) return this.#guards.get(listener) as L;
    const ownerNow = (): WatchOwner | undefined => this.#owner;
    function guarded(this: unknown, ...args: unknown[]): void {
      const log = ownerNow()?.log;
      if (!log) return;
      const report = (error: unknown): void =>
        log.warn(`A watch listener threw: ${messageOf(error)}`);
      try {
        const result: unknown = Reflect.apply(listener as () => unknown, this, args);
        if (result instanceof Promise) result.catch(report);
      } catch (error) {
        report(error);
      }
    }
    this.#guards.set(listener, guarded).set(guarded, guarded);
    return guarded as L;
  }
}

/** @internal A watch of one resource, or of all of a type. */
export class ResourceWatch<T> extends Watch<T> implements Subscriber<T> {
  readonly #subscription: Subscription<T>;
  /** False until the state at the start is announced, which waits for listeners to be attached. */
  #live = true;

  constructor(owner: WatchOwner, resources: Resources, type: ResourceType<T>, name: string) {
    super(owner);
    try {
      this.#subscription = resources.subscribe(type, name, this);
    } catch (error) {
      owner.closed(this);
      throw error;
    }
    if (this.#subscription.covered().some(({ value, error }) => value !== undefined || error)) {
      this.#live = false;
      queueMicrotask(() => this.#start());
    }
  }

  changed(change: Change, { name, value, error }: ResourceState<T>): void {
    if (!this.#live) return;
    if (change === 'update') return this.announce(value as T, name);
    if (change === 'remove') this.announceRemoval(name);
    const isPlainRemoval = error?.code === 'RESOURCE_REMOVED' || error?.code === 'RESOURCE_EXPIRED';
    if (error && !(change === 'remove' && isPlainRemoval)) this.announceError(error);
  }

  protected *current(): Iterable<[string, T]> {
    for (const { name, value } of this.#subscription.covered()) {
      if (this.#live && value !== undefined) yield [name, value];
    }
  }

  protected stop(): void {
    this.#subscription.cancel();
  }

  #start(): void {
    this.#live = true;
    const errors = new Set<ResourceState<T>['error']>();
    for (const { name, value, error } of this.#subscription.covered()) {
      if (value !== undefined) this.announce(value, name);
      errors.add(error);
    }
    for (const error of errors) if (error) this.announceError(error);
  }
}
