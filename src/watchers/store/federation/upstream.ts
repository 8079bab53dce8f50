import type { Clock, Timer } from '../../../util/clock';
import type { XdsError } from '../../../util/errors';
import type { Store } from '../store';
import type { Monitor } from '../table';

/** A server with no news says nothing on a new stream, so one that lasts this long also works. */
const QUIET_MS = 5000;

/** One server's store, and whether the server works. */
export class Upstream implements Monitor {
  /** Outlasts a reconnection, since a server may accept every stream and then fail it. */
  failure: XdsError | undefined;
  readonly observers = new Set<{ reviewSoon(): void }>();
  /** The types that it has answered for since it failed. Unset once all is taken as current. */
  private refreshed: Set<string> | undefined;
  private quiet: Timer | undefined;

  constructor(
    readonly store: Store,
    private readonly clock: Clock,
  ) {
    store.monitor = this;
  }

  /** False while what we hold of a type may have changed during an outage. */
  isCurrent(typeUrl: string): boolean {
    return this.refreshed?.has(typeUrl) ?? true;
  }

  connected(): void {
    if (!this.refreshed) return;
    // Nothing is asked of it, so it cannot answer. The next subscriber finds out afresh.
    if (![...this.store.tables.values()].some(table => table.wanted)) this.become(undefined);
    this.quiet ??= this.clock.after(QUIET_MS, () => {
      this.quiet = this.refreshed = undefined;
      this.become(undefined);
    });
  }

  disconnected(error: XdsError | undefined): void {
    this.stopTimer();
    if (!error || error === this.failure) return;
    this.refreshed = new Set();
    this.become(error);
  }

  answered(typeUrl: string, firstForWildcard: boolean): void {
    if (this.isCurrent(typeUrl) && !firstForWildcard) return;
    this.refreshed?.add(typeUrl);
    this.become(undefined);
  }

  stopTimer(): void {
    this.quiet?.cancel();
    this.quiet = undefined;
  }

  private become(failure: XdsError | undefined): void {
    this.failure = failure;
    for (const observer of this.observers) observer.reviewSoon();
  }
}
