import type { Clock, Timer } from '../../util/clock';
import { type Held, lifetimeOf } from './entry';

const KEEP_MS = 60_000;
const MAX_RESOURCES = 256;
const MAX_BYTES = 16 * 1024 * 1024;

/**
 * Resources that were unsubscribed a moment ago. A server that missed the unsubscription believes
 * that we still hold them, and will not send them again if they are watched again.
 */
export class RecentlyDropped<T> {
  /** Oldest first. Loading `lru-cache` for this would stall the first change of a route. */
  private readonly kept = new Map<string, { held: Held<T>; until: number }>();
  private bytes = 0;
  private timer: Timer | undefined;

  constructor(private readonly clock: Clock) {}

  remember(name: string, held: Held<T>): void {
    this.forget(name);
    if (held.bytes.length > MAX_BYTES) return;
    const until = Math.min(this.clock.now() + KEEP_MS, lifetimeOf(held)?.expiresAt ?? Infinity);
    this.kept.set(name, { held, until });
    this.bytes += held.bytes.length;
    for (const oldest of this.kept.keys()) {
      if (this.kept.size <= MAX_RESOURCES && this.bytes <= MAX_BYTES) break;
      this.forget(oldest);
    }
    this.timer?.cancel();
    this.timer = this.clock.after(KEEP_MS, () => this.clear());
  }

  get(name: string): Held<T> | undefined {
    const kept = this.kept.get(name);
    return kept && kept.until > this.clock.now() ? kept.held : undefined;
  }

  forget(name: string): void {
    const kept = this.kept.get(name);
    if (!kept) return;
    this.kept.delete(name);
    this.bytes -= kept.held.bytes.length;
  }

  clear(): void {
    this.timer?.cancel();
    this.kept.clear();
    this.bytes = 0;
  }
}
