import type { Random } from './clock';

export interface BackoffPolicy {
  readonly initialMs: number;
  readonly maxMs: number;
  readonly multiplier: number;
  /** If it is set, jitter only lengthens a delay, by up to this share. */
  readonly addedJitter?: number;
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
    const { addedJitter } = this.policy;
    const jitter = addedJitter ? addedJitter * this.random() : JITTER * (2 * this.random() - 1);
    const delay = this.baseMs * (1 + jitter);
    this.baseMs = Math.min(this.baseMs * this.policy.multiplier, this.policy.maxMs);
    return delay;
  }

  reset(): void {
    this.baseMs = this.policy.initialMs;
  }
}
