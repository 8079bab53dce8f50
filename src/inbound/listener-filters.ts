// Runs a Listener's listener filters on a new connection, to learn what its filter chain is chosen by.
import { listenerFiltersFor, UNINSPECTED } from '../resources/listener/chain-match';
import type {
  Inspected,
  ListenerFilter,
  ProxyProtocol,
  SocketListener,
} from '../resources/model/listener';
import type { Timer } from '../util/clock';
import { messageOf } from '../util/errors';
import type { Connection } from './connection';
import { type ClientHello, readClientHello, readHttpVersion } from './inspectors';
import { readProxyHeader } from './proxy-protocol';

/**
 * Istio sets no timeout, so that a pool may open a connection ahead of its first request. Such a
 * connection may stay silent for as long as an idle one, but must finish what it has begun.
 */
export const SILENCE_MS = 3_600_000;
const BEGUN_MS = 15_000;

export interface InspectionListener {
  /** `hello` is set if the TLS inspector has read one. */
  done(inspected: Inspected, hello: ClientHello | undefined): void;
  /** The connection has been closed. */
  failed(reason: string): void;
}

export function runListenerFilters(
  connection: Connection,
  socketListener: SocketListener,
  listener: InspectionListener,
): void {
  const pending = listenerFiltersFor(socketListener, connection.ends.localPort);
  const { timeoutMs = 0, continuesOnTimeout = false } = socketListener.inspection ?? {};
  if (pending.length === 0) return listener.done(UNINSPECTED, undefined);
  // The connection keeps these closures, which must not keep a Listener that has been replaced.
  const { takesRedirected } = socketListener;
  const { clock } = connection.env;
  let inspected = UNINSPECTED;
  let hello: ClientHello | undefined;
  let stopReading: (() => void) | undefined;
  let timer: Timer | undefined;
  let hasBegun = timeoutMs > 0;

  const finish = (): void => {
    timer?.cancel();
    listener.done(inspected, hello);
  };
  const within = (limitMs: number): void => {
    timer?.cancel();
    timer = clock.after(limitMs, () => {
      stopReading?.();
      // A caller that waits out the timeout must not get in without a header that is required.
      const lacksHeader = pending.some(filter => filter.kind === 'proxy' && !filter.isOptional);
      if (timeoutMs > 0 && continuesOnTimeout && !lacksHeader) return finish();
      connection.destroy();
      listener.failed(`it did not ${connection.awaited} within ${limitMs} ms`);
    });
  };

  function parser(filter: ListenerFilter): (start: Buffer, seen: number) => number | undefined {
    if (filter.kind === 'proxy')
      return start => restoreEnds(connection, takesRedirected, filter, start);
    if (filter.kind === 'http') {
      return (start, seen) => {
        const version = readHttpVersion(start, seen);
        if (version) inspected = { ...inspected, applicationProtocols: [version] };
        return version === undefined ? undefined : 0;
      };
    }
    return start => {
      const read = readClientHello(start, filter.maxBytes);
      if (read === undefined) return undefined;
      if (!read && filter.closesIfMalformed) throw new Error('it sent no TLS ClientHello');
      if (!read) return 0;
      const { serverName, protocols: applicationProtocols } = (hello = read);
      inspected = { serverName, transportProtocol: 'tls', applicationProtocols };
      return 0;
    };
  }

  function next(): void {
    // The HTTP inspector cannot see inside TLS.
    while (hello && pending[0]?.kind === 'http') pending.shift();
    const [filter] = pending;
    if (!filter) return finish();
    connection.awaited = filter.kind === 'proxy' ? 'send its PROXY header' : 'send its first bytes';
    const parse = parser(filter);
    let seen = 0;
    stopReading = connection.read(
      start => {
        const consumed = parse(start, seen);
        seen = start.length;
        if (consumed !== undefined) pending.shift();
        else if (!hasBegun) within(BEGUN_MS);
        hasBegun ||= consumed === undefined;
        return consumed;
      },
      next,
      error => listener.failed(messageOf(error)),
    );
  }

  within(timeoutMs || SILENCE_MS);
  connection.onClose(() => timer?.cancel());
  next();
}

function restoreEnds(
  connection: Connection,
  takesRedirected: SocketListener['takesRedirected'],
  filter: ProxyProtocol,
  start: Buffer,
): number | undefined {
  const header = readProxyHeader(start, filter);
  if (!header?.ends) return header?.length;
  const { remoteAddress: directAddress, localAddress, localPort } = connection.ends;
  // Such a Listener has a chain for each port, and a caller must not be able to name a laxer one.
  const destination = takesRedirected && { localAddress, localPort };
  connection.restore({ ...header.ends, ...destination, directAddress, metadata: header.metadata });
  return header.length;
}
