import type { Host } from '../../lb/host';
import type { HttpRetry } from '../../resources/model/http';
import type { Environment } from '../../util/environment';
import type { HeaderList } from '../headers';
import { wholeNumber } from './controls';

interface RetryBudget<Key> {
  /** The function that gives the place back, or undefined if there is none. */
  reserveRetry(key: Key): (() => void) | undefined;
}

/** What one request has used of its retries, and how long it waits for the next. */
export class Retries {
  /** The hosts to avoid. */
  readonly tried: Host[] = [];
  private used = 0;
  private giveBack: (() => void) | undefined;

  constructor(
    readonly policy: HttpRetry,
    private readonly env: Environment,
  ) {}

  /** Whether the attempt under way can be followed by no other. */
  get exhausted(): boolean {
    return this.used >= this.policy.retries;
  }

  /** The request has ended in a way that asks for no retry. */
  unneeded(): void {
    this.policy.rules?.budget?.earn(this.env.clock.now());
  }

  /** Takes a retry, if the policy and the budget both have one. It is held until `release`. */
  take<Key>(budget: RetryBudget<Key>, key: Key, failed: Host | undefined): boolean {
    this.release();
    if (this.exhausted) return false;
    const { rules } = this.policy;
    if (rules) {
      if (rules.budget?.spend(this.env.clock.now()) === false) return false;
    } else {
      this.giveBack = budget.reserveRetry(key);
      if (!this.giveBack) return false;
    }
    this.used++;
    if (failed && this.policy.repicks > 0 && !this.tried.includes(failed)) this.tried.push(failed);
    return true;
  }

  release(): void {
    this.giveBack?.();
    this.giveBack = undefined;
  }

  /** Up to half as long again as the response asks, or else anywhere below a doubling ceiling. */
  delayMs(response: HeaderList | undefined): number {
    const { random } = this.env;
    if (this.policy.rules) return this.policy.rules.delayMs(this.used, random);
    const asked = response && this.askedMs(response);
    if (asked) return asked * (1 + random() / 2);
    const { baseBackoffMs, maxBackoffMs } = this.policy;
    return random() * Math.min(baseBackoffMs * 2 ** Math.min(this.used - 1, 64), maxBackoffMs);
  }

  private askedMs(response: HeaderList): number | undefined {
    const backoff = this.policy.rateLimitedBackoff;
    if (!backoff) return undefined;
    for (const { name, format } of backoff.headers) {
      const value = wholeNumber(response.all(name)[0]);
      if (value === undefined) continue;
      const ms = 1000 * (format === 'unix' ? value - Math.floor(Date.now() / 1000) : value);
      if (ms >= 0 && ms <= backoff.maxMs) return ms;
    }
    return undefined;
  }
}
