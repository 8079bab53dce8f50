import type { LeaseWatcher, Outcome, Trailers } from '../../lb/lease';
import type { Clock } from '../../util/clock';
import type { Breaker } from './breaker';
import type { BalancerSettings } from './settings';
import { retryAfterMs, verdictOf } from './verdict';

/**
 * One endpoint's latency, as a moving average that jumps to any peak, and its unanswered requests.
 */
export class EndpointLoad {
  pending = 0;
  private rttMs: number;
  private updatedAt: number;

  constructor(
    readonly settings: BalancerSettings,
    readonly clock: Clock,
    readonly breaker: Breaker | undefined,
  ) {
    this.rttMs = settings.defaultRttMs;
    this.updatedAt = clock.now();
  }

  /**
   * Looking counts as a latency of zero, so an endpoint that is passed over is tried again in time.
   */
  cost(now: number): number {
    this.observe(0, now);
    return this.rttMs * (this.pending + 1);
  }

  observe(rttMs: number, now: number): void {
    const kept = Math.exp((this.updatedAt - now) / Math.max(this.settings.decayMs, 1));
    this.rttMs = rttMs > this.rttMs ? rttMs : this.rttMs * kept + rttMs * (1 - kept);
    this.updatedAt = now;
  }
}

/**
 * One request. Its latency runs to the first of its response's body, so a long stream is not slow.
 */
export class Flight implements LeaseWatcher {
  private readonly pickedAt: number;
  private readonly turn: number;
  private isSent = false;
  private isPending = true;

  constructor(private readonly load: EndpointLoad) {
    load.pending++;
    this.pickedAt = load.clock.now();
    this.turn = load.breaker?.admit() ?? 0;
  }

  started(): void {
    this.isSent = true;
  }

  answered(): void {
    if (!this.settle()) return;
    const now = this.load.clock.now();
    this.load.observe(now - this.pickedAt, now);
  }

  ended(_ok: boolean, trailers: Trailers, outcome?: Outcome): void {
    this.answered();
    const { load } = this;
    const { penalty } = load.settings;
    if (!penalty && !load.breaker) return;
    const verdict = verdictOf(outcome, trailers);
    const isBad = verdict === 'failure' || verdict === 'limited';
    const hintMs = isBad ? retryAfterMs(outcome, trailers) : 0;
    if (penalty && isBad) {
      const ms = Math.max(penalty.penaltyMs, Math.min(hintMs, penalty.maxRetryAfterMs));
      load.observe(ms, load.clock.now());
    }
    load.breaker?.record(this.turn, verdict, hintMs);
  }

  released(): void {
    if (!this.isSent && this.settle()) this.load.breaker?.record(this.turn, 'none', 0);
  }

  /** False if it had stopped being pending already. */
  private settle(): boolean {
    if (!this.isPending) return false;
    this.isPending = false;
    this.load.pending--;
    return true;
  }
}
