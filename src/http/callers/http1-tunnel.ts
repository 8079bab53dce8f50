import type { AsyncResource } from 'node:async_hooks';
import { Socket } from 'node:net';
import { type Duplex, finished } from 'node:stream';
import type { Chunk, MeshSocket, Receiver } from '../../upstream/mesh-socket';
import { messageOf, XdsError } from '../../util/errors';

/** Carries an upgraded connection's bytes both ways, from its first `resume` on. */
export class Tunnel implements Receiver {
  private isClosed = false;

  constructor(
    private readonly socket: MeshSocket,
    private readonly backend: Duplex,
    private readonly scope: AsyncResource,
  ) {
    const onData = (chunk: Buffer): void => {
      if (!socket.push(chunk)) backend.pause();
    };
    const onEnd = (): void => {
      socket.push(null);
      // As Node does, so that the end is noticed though nobody reads.
      socket.read(0);
    };
    // The application's own socket says whether the process is to stay alive.
    if (backend instanceof Socket) backend.unref();
    backend.on('data', chunk => scope.runInAsyncScope(onData, undefined, chunk));
    finished(backend, { writable: false }, error => this.settle(error, onEnd));
  }

  write(chunks: readonly Chunk[], done: () => void): void {
    const { backend } = this;
    const last = chunks.at(-1);
    const onWritten = (error?: Error | null): void => this.settle(error, done);
    backend.cork();
    for (const each of chunks) {
      backend.write(each.chunk, each.encoding, each === last ? onWritten : undefined);
    }
    backend.uncork();
  }

  end(done: () => void): void {
    this.backend.end(() => this.settle(undefined, done));
  }

  resume(): void {
    this.backend.resume();
  }

  closed(): void {
    this.isClosed = true;
    this.backend.destroy();
  }

  private settle(cause: Error | null | undefined, proceed: () => void): void {
    if (this.isClosed) return;
    if (!cause) return this.scope.runInAsyncScope(proceed);
    const problem = `The upgraded connection was lost: ${messageOf(cause)}`;
    const error = new XdsError('UPSTREAM_FAILED', problem, { cause });
    this.scope.runInAsyncScope(() => this.socket.fail(error));
  }
}
