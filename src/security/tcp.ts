import { isIP, Socket } from 'node:net';
import { parseAddress } from '../resources/address';
import type { ConnectionSettings, TcpKeepalive } from '../resources/model/connections';
import type { Clock, Timer } from '../util/clock';
import { direct } from '../util/direct';

/** How long an address has to itself before the next is tried as well (RFC 8305). */
const HEAD_START_MS = 250;
const KEEPALIVE_MS = 60_000;
/** Linux refuses a longer time, and would then not probe at all. */
const MAX_KEEPALIVE_MS = 32_767_000;
const MAX_PROBES = 127;
const OPTIONS = {
  allowHalfOpen: false,
  noDelay: true,
  keepAlive: true,
  keepAliveInitialDelay: KEEPALIVE_MS,
  highWaterMark: 64 * 1024,
};

export type SocketSettings = Pick<
  ConnectionSettings,
  'tcpKeepalive' | 'sourceAddresses' | 'proxyProtocol'
>;

/** Older versions of Node ignore the interval and the count, and send ten probes a second apart. */
export function keepTcpAlive(socket: Socket, { timeMs, intervalMs, probes }: TcpKeepalive): void {
  const keepAlive: (enable: boolean, ...settings: (number | undefined)[]) => void =
    socket.setKeepAlive.bind(socket);
  keepAlive(
    true,
    Math.min(timeMs ?? KEEPALIVE_MS, MAX_KEEPALIVE_MS),
    intervalMs && Math.min(intervalMs, MAX_KEEPALIVE_MS),
    probes && Math.min(probes, MAX_PROBES),
  );
}

/** Adds the local address that the cluster has for the IP version of `place`. */
export function withSource<T extends { host: string } | { path: string }>(
  place: T,
  { sourceAddresses }: SocketSettings = {},
): T {
  const localAddress = 'host' in place && sourceAddresses?.[isIP(place.host) === 6 ? 6 : 4];
  return localAddress ? { ...place, localAddress } : place;
}

/** The first of `addresses` to answer. It does not keep the process alive. */
export function connectToAny(
  addresses: readonly string[],
  signal: AbortSignal,
  clock: Clock,
  settings?: SocketSettings,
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
      const socket = new Socket(OPTIONS)
        .connect(direct(withSource(parseAddress(address), settings)))
        .unref();
      racing.add(socket);
      socket.once('connect', () => {
        if (settings?.tcpKeepalive) keepTcpAlive(socket, settings.tcpKeepalive);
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

/**
 * libuv reports a reset as an ordinary end if it comes together with the last bytes, but the system
 * then knows of no peer. This holds only while our half is open, and if `remoteAddress` has never
 * been read, since Node remembers it.
 */
export function hasLostPeer(socket: Socket): boolean {
  return Boolean(socket.localAddress) && !socket.remoteAddress;
}

/** Ends a socket in the next turn, since we may be inside the callback of its handshake. */
export function abandon(socket: Socket): void {
  setImmediate(() => socket.destroy());
}
