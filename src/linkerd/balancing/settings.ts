/**
 * How one backend is balanced. Plain data: it is compared on every update, and shown in `dump()`.
 */
export interface BalancerSettings {
  /** The latency assumed of an endpoint that has not answered yet. */
  readonly defaultRttMs: number;
  /** How quickly old latencies are forgotten. */
  readonly decayMs: number;
  /** Set for `penalty_peak_ewma`. */
  readonly penalty?: Penalty | undefined;
  readonly failureAccrual?: FailureAccrual | undefined;
}

export interface Penalty {
  /** The least latency that a failure or a rate-limited answer counts as. */
  readonly penaltyMs: number;
  readonly maxRetryAfterMs: number;
}

/** When an endpoint is ejected, and for how long. `consecutive_failures` has no `successRate`. */
export interface FailureAccrual {
  /** How many failures in a row eject it. Zero is never. */
  readonly maxFailures: number;
  /** Set for `unified`, even with a threshold of zero. */
  readonly successRate?: SuccessRate | undefined;
  readonly backoff: {
    readonly minMs: number;
    readonly maxMs: number;
    /** The share of a delay that may be added to it. */
    readonly jitter: number;
    readonly respectRetryAfter?: boolean | undefined;
  };
}

export interface SuccessRate {
  /** From 0 to 1. Zero is never. */
  readonly threshold: number;
  readonly windowMs: number;
  readonly minRequests: number;
}
