import type { Inspection } from '../resources/model/listener';
import { bufferOf, type Chunk, type MeshSocket, type Receiver } from '../upstream/mesh-socket';
import type { Clock, Timer } from '../util/clock';
import { messageOf, XdsError } from '../util/errors';

/** Reads what an application writes until that says where its connection goes, and then gives all of it on. */
export class FirstBytes implements Receiver {
  bytes: Buffer = Buffer.alloc(0);
  /** It looks at the bytes. With `isLast`, no more will come. */
  private look: ((isLast: boolean) => void) | undefined;
  /** The callbacks of the application's write and end, which the next receiver is to complete. */
  private written: (() => void) | undefined;
  private ended: (() => void) | undefined;
  private timer: Timer | undefined;

  constructor(
    private readonly socket: MeshSocket,
    private readonly clock: Clock,
  ) {}

  /**
   * Shows `parse` the bytes until it gives something, which it must do within a bounded number of them.
   * `done` gets undefined if the application ends first, or if time runs out and that is allowed.
   */
  read<T>(
    parse: (start: Buffer) => T | undefined,
    done: (found: T | undefined) => void,
    { timeoutMs = 0, continuesOnTimeout = false }: Partial<Inspection> = {},
  ): void {
    const isFirst = this.look === undefined;
    const look = (this.look = isLast =>
      this.guard(() => {
        const found = this.bytes.length > 0 ? parse(this.bytes) : undefined;
        if (found === undefined && !isLast) return;
        this.timer?.cancel();
        done(found);
      }));
    if (timeoutMs > 0) {
      this.timer = this.clock.after(timeoutMs, () => {
        if (continuesOnTimeout) return look(true);
        const problem = `The application's first bytes did not come within the listener_filters_timeout of ${timeoutMs} ms`;
        this.socket.fail(new XdsError('REQUEST_INVALID', problem));
      });
    }
    if (!isFirst) return look(this.ended !== undefined);
    this.socket.attach(this);
    // Most clients write nothing until they are connected, and none expects that within `connect`.
    process.nextTick(() => this.socket.connected());
  }

  handOver(receiver: Receiver): void {
    const { bytes: chunk, written, ended } = this;
    const early = chunk.length > 0 ? [{ chunk, encoding: 'latin1' as const }] : [];
    this.written = this.ended = undefined;
    this.socket.attach(receiver, early, () => {
      written?.();
      if (ended) receiver.end(ended);
    });
  }

  /** Fails the socket with whatever `step` throws. */
  guard(step: () => void): void {
    try {
      step();
    } catch (cause) {
      const problem = `The connection cannot be routed: ${messageOf(cause)}`;
      this.socket.fail(
        cause instanceof XdsError ? cause : new XdsError('REQUEST_INVALID', problem, { cause }),
      );
    }
  }

  write(chunks: readonly Chunk[], done: () => void): void {
    this.bytes = Buffer.concat([this.bytes, ...chunks.map(bufferOf)]);
    this.written = done;
    this.look?.(false);
    const { written } = this;
    this.written = undefined;
    written?.();
  }

  end(done: () => void): void {
    this.ended = done;
    this.look?.(true);
  }

  resume(): void {
    // There is nothing to read before the connection has somewhere to go.
  }

  closed(): void {
    this.timer?.cancel();
  }
}
