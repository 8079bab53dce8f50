import { holdProcess, type Timer } from '../util/clock';
import type { RoutedCall } from './call';
import type { ChannelRouter } from './channel-router';

/** Never seen, since the call has its status already. */
const ENDED = new Error('The call has ended');

/**
 * Holds the calls that start with no route, as when a channel wakes from idle or a scope is loaded
 * on demand. grpc-js runs a call's filters and reads its retry policy before its first pick, so a
 * call that waited in the picker would miss them.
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

  admit(channel: ChannelRouter): void {
    for (const call of this.calls.keys()) {
      const router = channel.routerFor(call);
      if (!router || !call.begin(router, channel.env)) continue;
      // grpc-js has fixed the call's deadline by now.
      if (call.plan && call.methodConfig.timeout) {
        call.startTimeouts(call.plan, channel).endWithin(call.plan.timeoutMs);
      }
      this.leave(call);
    }
  }

  /** Lets calls go on with no route. */
  dismiss(which: (call: RoutedCall) => boolean): void {
    for (const call of this.calls.keys()) if (which(call)) this.leave(call);
  }
}
