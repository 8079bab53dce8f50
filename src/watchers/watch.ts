import { EventEmitter } from 'eventemitter3';
import { messageOf, type XdsError } from '../util/errors';
import type { Log } from '../util/log';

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

  /** @internal */
  constructor(owner: WatchOwner) {
    super();
    this.#owner = owner;
    owner.opened(this);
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
    this.#guard(() => this.emit('update', value, name));
  }

  /** @internal */
  protected announceRemoval(name: string): void {
    for (const reader of this.#readers ?? []) reader.unread.delete(name);
    this.#guard(() => this.emit('remove', name));
  }

  /** @internal */
  protected announceError(error: XdsError): void {
    this.#guard(() => this.emit('error', error));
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

  #guard(emit: () => void): void {
    const owner = this.#owner;
    try {
      if (owner) emit();
    } catch (error) {
      owner?.log.warn(`A watch listener threw: ${messageOf(error)}`);
    }
  }
}
