import type { Clock, Timer } from '../../util/clock';

const GRACE_MS = 250;

/**
 * A server that replaces one resource with another may send the removal before the change that
 * stops naming it. This is the moment that we wait for that change before failing calls.
 */
export class Grace {
  over = false;
  private readonly timer: Timer;

  constructor(clock: Clock, onOver: () => void) {
    this.timer = clock.after(GRACE_MS, () => {
      this.over = true;
      onOver();
    });
  }

  cancel(): void {
    this.timer.cancel();
  }
}
