import { LRUCache } from 'lru-cache';
import type { Clock, Timer } from '../../util/clock';
import type { Held } from './entry';

const KEEP_MS = 60_000;

/**
 * Resources that were unsubscribed a moment ago. A server that missed the unsubscription believes
 * that we still hold them, and will not send them again if they are watched again.
 */
export class RecentlyDropped<T> {
  private readonly cache = new LRUCache<string, { held: Held<T>; until: number }>({
    max: 256,
    maxSize: 16 * 1024 * 1024,
    sizeCalculation: ({ held }) => held.bytes.length + 1,
  });
  private timer: Timer | undefined;

  constructor(private readonly clock: Clock) {}

  remember(name: string, held: Held<T>): void {
    const until = Math.min(this.clock.now() + KEEP_MS, held.ttl?.expiresAt ?? Infinity);
    this.cache.set(name, { held, until });
    this.timer?.cancel();
    this.timer = this.clock.after(KEEP_MS, () => this.clear());
  }

  get(name: string): Held<T> | undefined {
    const kept = this.cache.get(name);
    return kept && kept.until > this.clock.now() ? kept.held : undefined;
  }

  forget(name: string): void {
    this.cache.delete(name);
  }

  clear(): void {
    this.timer?.cancel();
    this.cache.clear();
  }
}
