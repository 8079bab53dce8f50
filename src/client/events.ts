import { messageOf, type XdsError } from '../util/errors';
import type { Log } from '../util/log';

/** What an `XdsClient` emits. `server` is an ADS server's URI, or describes another source. */
export interface XdsClientEvents {
  /** A server has started or stopped working. Further failed attempts are not news. */
  connection: { readonly server: string; readonly connected: boolean; readonly error?: XdsError };
  /** A response was refused. `message` is what the server is told. */
  nack: {
    readonly server: string;
    readonly typeUrl: string;
    readonly version: string;
    readonly message: string;
  };
  /** A resource was dropped, because its TTL ran out. */
  expiry: {
    readonly server: string;
    readonly typeUrl: string;
    readonly name: string;
    readonly error: XdsError;
  };
}

type Name = keyof XdsClientEvents;
type Listener = (event: never) => unknown;

/**
 * @internal Calls each listener outside the work that caused the event, and survives its faults.
 */
export class ClientEvents {
  private readonly listeners = new Map<Name, Set<{ listener: Listener; once: boolean }>>([
    ['connection', new Set()],
    ['nack', new Set()],
    ['expiry', new Set()],
  ]);

  constructor(private readonly log: Log) {}

  add(name: Name, listener: Listener, once: boolean): void {
    const entries = this.listeners.get(name);
    if (!entries) throw new TypeError('The event must be "connection", "nack" or "expiry"');
    if (typeof listener !== 'function') throw new TypeError('The listener must be a function');
    entries.add({ listener, once });
  }

  remove(name: Name, listener: Listener): void {
    const entries = this.listeners.get(name);
    for (const entry of entries ?? []) if (entry.listener === listener) entries?.delete(entry);
  }

  emit<E extends Name>(name: E, event: XdsClientEvents[E]): void {
    const entries = this.listeners.get(name);
    if (!entries?.size) return;
    Object.freeze(event);
    for (const entry of entries) {
      Promise.resolve()
        .then(() => {
          const isListening = entry.once ? entries.delete(entry) : entries.has(entry);
          return isListening && entry.listener(event as never);
        })
        .catch((error: unknown) => {
          this.log.warn(`A listener for "${name}" threw: ${messageOf(error)}`);
        });
    }
  }

  clear(): void {
    for (const entries of this.listeners.values()) entries.clear();
  }
}
