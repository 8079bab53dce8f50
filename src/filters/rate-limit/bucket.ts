export interface BucketConfig {
  readonly maxTokens: number;
  readonly tokensPerFill: number;
  readonly fillMs: number;
}

/** Absorbs the rounding of many small refills. */
const SLACK = 1e-9;

/** Starts full and fills evenly, as Envoy's does. It needs no timer. */
export class Bucket {
  private tokens: number;

  /** With a later `fullAt`, it starts with as few tokens as would fill it by then. */
  constructor(
    readonly config: BucketConfig,
    private at: number,
    fullAt = at,
  ) {
    this.tokens = config.maxTokens - Math.max(fullAt - at, 0) * this.tokensPerMs;
  }

  get tokensPerMs(): number {
    return this.config.tokensPerFill / this.config.fillMs;
  }

  /** This and the two below are as of the last `take`. */
  get remaining(): number {
    return Math.floor(this.tokens + SLACK);
  }

  /** Zero while it has a token. */
  get secondsToNextToken(): number {
    if (this.remaining > 0) return 0;
    return Math.ceil((1 - this.tokens) / this.tokensPerMs / 1000 - SLACK);
  }

  get fullAt(): number {
    return this.at + (this.config.maxTokens - this.tokens) / this.tokensPerMs;
  }

  /** Takes all or none. */
  take(count: number, now: number): boolean {
    const { maxTokens } = this.config;
    this.tokens = Math.min(this.tokens + (now - this.at) * this.tokensPerMs, maxTokens);
    this.at = now;
    if (this.remaining < count || maxTokens === 0) return false;
    this.tokens -= count;
    return true;
  }
}
