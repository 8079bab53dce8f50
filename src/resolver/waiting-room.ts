import { holdProcess, type Timer } from '../util/clock';
import type { Environment } from '../util/environment';
import type { RoutedCall } from './call';
import type { Router } from './route-plan';

/** Never seen, since the call has its status already. */
const ENDED = new Error('The call has ended');

/**
 * Holds the calls that start while a channel has no routes, as when it wakes from idle. grpc-js runs
 * a call's filters before its first pick, so a call that waited in the picker would miss them.
 */
export class WaitingRoom {
  private readonly calls = new Map<RoutedCall, () => void>();
  private hold: Timer | undefined;

  enter(call: RoutedCall): void {
    this.hold ??= holdProcess();
    call.waitingRoom = this;
    call.routed = new Promise((resolve, reject) => {
      // grpc-js would go on to queue an ended call for a pick, which holds it and the process.
      this.calls.set(call, () => (call.ended ? reject(ENDED) : resolve()));
    });
  }

  leave(call: RoutedCall): void {
    this.calls.get(call)?.();
    this.calls.delete(call);
    call.waitingRoom = undefined;
    if (this.calls.size > 0) return;
    this.hold?.cancel();
    this.hold = undefined;
  }

  admit(router: Router, env: Environment): void {
    for (const call of this.calls.keys()) {
      call.begin(router, env);
      this.leave(call);
    }
  }

  /** Lets calls go on with no route. */
  dismiss(which: (call: RoutedCall) => boolean): void {
    for (const call of this.calls.keys()) if (which(call)) this.leave(call);
  }
}
