import { Socket } from 'node:net';
import { parseAddress } from '../../resources/address';
import type { Clock, Timer } from '../../util/clock';

/** How long an address has to itself before the next is tried as well (RFC 8305). */
const HEAD_START_MS = 250;
const OPTIONS = {
  allowHalfOpen: false,
  noDelay: true,
  keepAlive: true,
  keepAliveInitialDelay: 60_000,
  highWaterMark: 64 * 1024,
};

/** The first of `addresses` to answer. It does not keep the process alive. */
export function connectToAny(
  addresses: readonly string[],
  signal: AbortSignal,
  clock: Clock,
  Kind: new (options: typeof OPTIONS) => Socket = Socket,
): Promise<Socket> {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const untried = [...addresses];
    const racing = new Set<Socket>();
    let headStart: Timer | undefined;
    const finish = (): void => {
      headStart?.cancel();
      signal.removeEventListener('abort', aborted);
      for (const socket of racing) socket.destroy();
      racing.clear();
    };
    const fail = (error: Error): void => {
      finish();
      reject(error);
    };
    const aborted = (): void => fail(signal.reason as Error);
    const tryNext = (): void => {
      headStart?.cancel();
      const address = untried.shift();
      if (address === undefined) return;
      const socket = new Kind(OPTIONS).connect(parseAddress(address)).unref();
      racing.add(socket);
      socket.once('connect', () => {
        racing.delete(socket);
        finish();
        resolve(socket);
      });
      socket.on('error', error => {
        if (!racing.delete(socket)) return;
        if (racing.size + untried.length === 0) fail(error);
        else tryNext();
      });
      if (untried.length > 0) headStart = clock.after(HEAD_START_MS, tryNext);
    };
    signal.addEventListener('abort', aborted);
    tryNext();
  });
}
