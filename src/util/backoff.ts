import type { Random } from './clock';

export interface BackoffPolicy {
  readonly initialMs: number;
  readonly maxMs: number;
  readonly multiplier: number;
}

const JITTER = 0.2;

/** Exponentially growing delays, each jittered by up to 20% either way. */
export class Backoff {
  private baseMs: number;

  constructor(
    private readonly policy: BackoffPolicy,
    private readonly random: Random,
  ) {
    this.baseMs = policy.initialMs;
  }

  next(): number {
    const delay = this.baseMs * (1 + JITTER * (2 * this.random() - 1));
    this.baseMs = Math.min(this.baseMs * this.policy.multiplier, this.policy.maxMs);
    return delay;
  }

  reset(): void {
    this.baseMs = this.policy.initialMs;
  }
}
