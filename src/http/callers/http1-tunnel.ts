import type { AsyncResource } from 'node:async_hooks';
import { Socket } from 'node:net';
import { type Duplex, finished } from 'node:stream';
import type { MeshSocket, Receiver } from '../../upstream/mesh-socket';
import { Relay } from '../../upstream/tcp/relay';
import type { Clock } from '../../util/clock';
import { messageOf, XdsError } from '../../util/errors';

/**
 * Relays an upgraded connection from the next tick on. `backend` may have been dialled for another
 * request, so whatever the application hears is brought back into `scope`.
 */
export function receiveTunnel(
  socket: MeshSocket,
  backend: Duplex,
  scope: AsyncResource,
  clock: Clock,
): Receiver {
  let isClosed = false;
  const fail = (cause: Error): void => {
    const problem = `The upgraded connection was lost: ${messageOf(cause)}`;
    const error = new XdsError('UPSTREAM_FAILED', problem, { cause });
    if (!isClosed) scope.runInAsyncScope(() => socket.fail(error));
  };
  const near = {
    push: (chunk: Buffer | null) => scope.runInAsyncScope(() => socket.push(chunk)),
    read: (size?: number): unknown => scope.runInAsyncScope((): unknown => socket.read(size)),
    touch: () => socket.touch(),
    tuning: undefined,
  };
  // The application's own socket says whether the process is to stay alive.
  if (backend instanceof Socket) backend.unref();
  const relay = new Relay(near, backend, clock, fail);
  // A timeout destroys it with no error.
  finished(backend, { writable: false }, error => error && fail(error));
  process.nextTick(() => backend.resume());
  return {
    write: (chunks, done) => relay.write(chunks, () => scope.runInAsyncScope(done)),
    end: done => relay.end(() => scope.runInAsyncScope(done)),
    resume: () => relay.resume(),
    closed(isReset = false) {
      isClosed = true;
      relay.close(isReset);
    },
  };
}
