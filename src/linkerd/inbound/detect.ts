// What a sidecar finds out from the first bytes that it is to forward, for a server that speaks TCP
// or TLS of its own. Such a server may speak first, so a silent caller is not closed.
import type { Connection } from '../../inbound/connection';
import { readClientHello, readHttpVersion } from '../../inbound/inspectors';
import { canonicalDnsName } from '../identity/names';

/** 'http' is for a server whose requests we cannot see. */
export type Payload = 'http' | 'opaque';

const DETECT_TIMEOUT_MS = 10_000;
const MAX_INSPECTED_BYTES = 16 * 1024;

/** Only TLS that asks for our identity by name is the mesh's. Any other is the application's. */
export function detectMeshTls(
  connection: Connection,
  identity: string,
  timeoutMs: number | undefined,
  done: (isMesh: boolean) => void,
): void {
  const isMesh = (start: Buffer): boolean | undefined => {
    try {
      const hello = readClientHello(start, MAX_INSPECTED_BYTES);
      if (hello === undefined) return undefined;
      return hello !== null && canonicalDnsName(hello.serverName) === canonicalDnsName(identity);
    } catch {
      // No sidecar sends a hello that large.
      return false;
    }
  };
  detect(connection, isMesh, timeoutMs, done);
}

/** It reads once, since a short command may be all that comes. What may yet be HTTP counts as such. */
export function detectHttp(
  connection: Connection,
  timeoutMs: number | undefined,
  done: (isHttp: boolean) => void,
): void {
  const isHttp = (start: Buffer): boolean => {
    // A server skips empty lines before a request.
    const first = start.findIndex(byte => byte !== 0x0d && byte !== 0x0a);
    return (
      first < 0 || readHttpVersion(start.subarray(first, first + MAX_INSPECTED_BYTES)) !== null
    );
  };
  detect(connection, isHttp, timeoutMs, done);
}

/** `test` gives undefined while it needs more bytes. When the time is up, the answer is no. */
function detect(
  connection: Connection,
  test: (start: Buffer) => boolean | undefined,
  timeoutMs: number | undefined,
  done: (isFound: boolean) => void,
): void {
  let isFound: boolean | undefined;
  const finish = (): void => {
    timer.cancel();
    if (!connection.socket.destroyed) done(isFound ?? false);
  };
  connection.clearOpening();
  const timer = connection.env.clock.after(timeoutMs || DETECT_TIMEOUT_MS, () => {
    stop();
    // Node takes a tick to notice that nothing reads the socket any more.
    process.nextTick(finish);
  });
  connection.onClose(() => timer.cancel());
  const stop = connection.read(
    start => ((isFound = test(start)) === undefined ? undefined : 0),
    finish,
  );
}
