// How a socket to an endpoint is made. Requests and health checks use whatever it gives them.
import type { Socket } from 'node:net';
import type { Clock } from '../../util/clock';
import type { XdsError } from '../../util/errors';
import { LeanSocket } from './lean-socket';
import { connectToAny, type SocketSettings } from './tcp';

export interface Dial {
  /**
   * The ALPN names of the HTTP versions that may be spoken, most preferred first. Empty if it is
   * not for HTTP.
   */
  readonly versions: readonly string[];
  /** What to offer, whatever the versions and the cluster's own list. */
  readonly alpn?: readonly string[] | undefined;
  /** What `Dialer.requestName` gave for the requests that it is to carry. */
  readonly requestName?: string | undefined;
  /** Aborted if it takes too long, or is no longer wanted. The dial must then reject. */
  readonly signal: AbortSignal;
}

export interface Dialer {
  readonly scheme: 'http' | 'https';
  /** Connections are replaced when this changes, as when certificates rotate. */
  readonly credentials?: object | undefined;
  /**
   * Set if the handshake depends on the request, whose `headers` are names and values in turn.
   * Requests with different names must not share a connection.
   */
  readonly requestName?: ((headers: readonly string[]) => string) | undefined;
  /**
   * Rejects with an XdsError if the fault is one of identity. The socket must have a listener for
   * `error`. It does not keep the process alive.
   */
  dial(dial: Dial): Promise<Socket>;
  /** Why the server turned us away, if that is what a new socket's `error` means. */
  refusal?(error: Error): XdsError | undefined;
  close(): void;
}

export function plainDialer(
  addresses: readonly string[],
  clock: Clock,
  settings?: SocketSettings,
): Dialer {
  return {
    scheme: 'http',
    // HTTP/2 and TLS take over a socket's reading.
    dial: ({ signal, versions }) =>
      connectToAny(
        addresses,
        signal,
        clock,
        settings,
        versions[0] === 'http/1.1' ? LeanSocket : undefined,
      ),
    close: () => undefined,
  };
}
