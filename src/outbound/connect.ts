import type { Socket } from 'node:net';
import type { MeshClient } from '../client/base-client';

export interface ConnectOptions {
  /**
   * An XdsClient or a LinkerdClient. By default, the one given to `register()`, or else one made
   * from the environment's bootstrap.
   */
  readonly client?: MeshClient;
  /** Destroys the socket with an AbortError. */
  readonly signal?: AbortSignal;
  /** The socket emits `timeout` after this many milliseconds of silence, as with `setTimeout`. */
  readonly timeout?: number;
  /** Whether the socket may still be written to once the endpoint has ended its half. */
  readonly allowHalfOpen?: boolean;
}

/**
 * Opens a TCP connection through the mesh, to a Listener's name or to a host and port. As with
 * `net.connect`, the socket comes at once, and emits `connect` or `error` later.
 */
export function connect(target: string, options: ConnectOptions = {}): Socket {
  if (typeof target !== 'string' || !target)
    throw new TypeError('`target` must be a non-empty string');
  if (options.signal !== undefined && typeof options.signal?.aborted !== 'boolean')
    throw new TypeError('`signal` must be an AbortSignal');
  return (require('./open') as typeof import('./open')).open(target, options);
}
