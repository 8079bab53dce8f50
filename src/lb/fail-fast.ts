import type { Clock, Timer } from '../util/clock';
import { XdsError } from '../util/errors';
import { quote } from '../util/text';

/**
 * Lets requests wait out a short spell with no ready endpoint, as during a rollout. Once it has
 * lasted `limitMs` they fail, and new ones fail at once until it ends.
 */
export class FailFast {
  private timer: Timer | undefined;

  /**
   * `expired` is set for a cluster that is empty from the start, and has been waited for already.
   */
  constructor(
    private readonly cluster: string,
    public limitMs: number,
    private expired: boolean,
    private readonly clock: Clock,
    private readonly onExpiry: () => void,
  ) {}

  /** Takes and gives what a pick does that has no lease: an error, or undefined for "wait". */
  judge(error: XdsError | undefined): XdsError | undefined {
    if (error && error.stage !== 'endpoint') return error;
    if (this.expired) {
      const problem = `Cluster ${quote(this.cluster)} has had no ready endpoint for ${this.limitMs} ms`;
      return error ?? new XdsError('ENDPOINTS_UNREACHABLE', problem);
    }
    this.timer ??= this.clock.after(this.limitMs, () => {
      this.expired = true;
      this.onExpiry();
    });
    return undefined;
  }

  reset(): void {
    this.timer?.cancel();
    this.timer = undefined;
    this.expired = false;
  }
}
