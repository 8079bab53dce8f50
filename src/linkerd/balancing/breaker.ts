import type { Host } from '../../lb/host';
import type { Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import type { FailureAccrual } from './settings';
import { SuccessWindow } from './success-window';
import type { Verdict } from './verdict';

/** The least time that a probe has to itself, however short the backoff. */
const MIN_PROBE_MS = 1000;

/**
 * One endpoint's failure accrual. It ejects the endpoint, waits, and lets one request through,
 * whose answer either restores the endpoint or doubles the wait.
 */
export class Breaker {
  private state: 'serving' | 'waiting' | 'trial' | 'probing' | 'closed' = 'serving';
  /** Changes with the state, so that answers to requests from before are not counted. */
  private turn = 0;
  private streak = 0;
  private window: SuccessWindow | undefined;
  private delayMs = 0;
  private reason = '';
  private timer: Timer | undefined;

  constructor(
    private readonly host: Host,
    private readonly settings: FailureAccrual,
    private readonly env: Environment,
  ) {}

  /** A request has been given to the endpoint. Returns what to pass to `record`. */
  admit(): number {
    if (this.state === 'trial') {
      this.enter('probing');
      // A probe may be a stream that never ends.
      this.trialAfter(Math.max(this.settings.backoff.maxMs, MIN_PROBE_MS));
    }
    return this.turn;
  }

  record(turn: number, verdict: Verdict, retryAfterMs: number): void {
    if (turn !== this.turn) return;
    const { successRate, backoff } = this.settings;
    const degrades = verdict === 'failure' || (verdict === 'limited' && !!successRate?.threshold);
    if (this.state === 'probing') {
      if (verdict === 'none') this.enter('trial');
      else if (degrades) this.eject(this.delayMs * 2, retryAfterMs);
      else this.enter('serving');
    } else if (this.state === 'serving' && verdict !== 'none') {
      const reason = this.countStreak(verdict === 'failure') ?? this.countRate(!degrades);
      if (reason === undefined) return;
      this.reason = `ejected by failure accrual after ${reason}`;
      this.eject(backoff.minMs, retryAfterMs);
    }
  }

  close(): void {
    this.enter('closed');
  }

  private countStreak(failed: boolean): string | undefined {
    this.streak = failed ? this.streak + 1 : 0;
    if (!failed || this.streak !== this.settings.maxFailures) return undefined;
    return this.streak === 1 ? 'a failure' : `${this.streak} failures in a row`;
  }

  private countRate(success: boolean): string | undefined {
    const rule = this.settings.successRate;
    if (!rule?.threshold) return undefined;
    const now = this.env.clock.now();
    (this.window ??= new SuccessWindow(rule.windowMs, now)).record(success, now);
    const { successes, total } = this.window;
    if (total < rule.minRequests || successes / total >= rule.threshold) return undefined;
    return `${total - successes} of ${total} requests failed`;
  }

  private eject(delayMs: number, retryAfterMs: number): void {
    const { maxMs, jitter, respectRetryAfter } = this.settings.backoff;
    this.delayMs = Math.min(Math.max(delayMs, 1), maxMs);
    this.streak = 0;
    this.window = undefined;
    this.enter('waiting');
    const jittered = this.delayMs * (1 + jitter * this.env.random());
    this.trialAfter(Math.min(Math.max(jittered, respectRetryAfter ? retryAfterMs : 0), maxMs));
  }

  private trialAfter(ms: number): void {
    this.timer = this.env.clock.after(ms, () => this.enter('trial'));
  }

  private enter(state: Breaker['state']): void {
    this.state = state;
    this.turn++;
    this.timer?.cancel();
    const isOut = state === 'waiting' || state === 'probing';
    if (isOut !== this.host.ejected) this.host.setEjected(isOut, isOut ? this.reason : undefined);
  }
}
