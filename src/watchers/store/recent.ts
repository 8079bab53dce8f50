import { LRUCache } from 'lru-cache';
import type { Clock, Timer } from '../../util/clock';
import type { Held } from './entry';

const KEEP_MS = 60_000;

/**
 * Resources that were unsubscribed a moment ago. A server that missed the unsubscription believes
 * that we still hold them, and will not send them again if they are watched again.
 */
export class RecentlyDropped<T> {
  private readonly cache = new LRUCache<string, { held: Held<T>; timer: Timer }>({
    max: 256,
    maxSize: 16 * 1024 * 1024,
    sizeCalculation: ({ held }) => held.bytes.length + 1,
    dispose: ({ timer }) => timer.cancel(),
  });

  constructor(private readonly clock: Clock) {}

  remember(name: string, held: Held<T>): void {
    const keepMs = Math.min(KEEP_MS, (held.ttl?.expiresAt ?? Infinity) - this.clock.now());
    const timer = this.clock.after(keepMs, () => this.forget(name));
    if (!this.cache.set(name, { held, timer }).has(name)) timer.cancel();
  }

  get(name: string): Held<T> | undefined {
    return this.cache.get(name)?.held;
  }

  forget(name: string): void {
    this.cache.delete(name);
  }

  clear(): void {
    this.cache.clear();
  }
}
