import { holdProcess, type Timer } from '../../util/clock';

/**
 * A request's wait for an endpoint, for new routes or for a backoff. No socket is at work for it
 * meanwhile, so this keeps the process alive.
 */
export class Wait {
  /** Changes whenever a wait ends, which tells whether one ended before it could `begin`. */
  turn = 0;
  private hold: Timer | undefined = undefined;
  private stop: (() => void) | undefined = undefined;

  /** `turn` is as it was before the call that gave `stop`. */
  begin(turn: number, stop: (() => void) | undefined): void {
    if (!stop || turn !== this.turn) return;
    this.hold = holdProcess();
    this.stop = stop;
  }

  end(): void {
    this.turn++;
    this.hold?.cancel();
    this.hold = this.stop = undefined;
  }

  cancel(): void {
    this.stop?.();
    this.end();
  }
}
