import type { Duplex } from 'node:stream';
import type { Clock, Timer } from '../../util/clock';

/** Joins two connections until either closes, or neither has sent anything for `idleMs`. */
export function splice(caller: Duplex, backend: Duplex, idleMs: number, clock: Clock): void {
  let lastActive = clock.now();
  let timer: Timer | undefined;
  const watch = (): void => {
    const left = lastActive + idleMs - clock.now();
    if (left > 0) return void (timer = clock.after(left, watch));
    caller.destroy();
    backend.destroy();
  };
  if (idleMs > 0) watch();
  const join = (from: Duplex, to: Duplex): void => {
    const onClose = (): void => {
      // What was sent before a clean end is still delivered.
      if (from.readableEnded && !to.writableFinished) to.once('finish', () => to.destroy());
      else to.destroy();
      if (to.destroyed) timer?.cancel();
    };
    from.on('error', () => to.destroy()).once('close', onClose);
    from.on('data', () => (lastActive = clock.now())).pipe(to);
    if (from.destroyed) onClose();
  };
  join(caller, backend);
  join(backend, caller);
}
