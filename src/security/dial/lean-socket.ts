import { Socket, type SocketConstructorOpts } from 'node:net';
import { Duplex } from 'node:stream';

/** Every socket reads into this, and is done with it before the next does. */
const SHARED = Buffer.allocUnsafeSlow(64 * 1024);

/**
 * A socket that behaves as Node's does, at less cost for each small read. Node's allocates 64 kB,
 * shrinks it, and takes two ticks to hand it over.
 */
export class LeanSocket extends Socket {
  /** What `read` gives during a `readable` event, without its having been buffered. */
  private offered: Buffer | undefined = undefined;

  constructor(options: SocketConstructorOpts) {
    const onread = { buffer: SHARED, callback: (length: number) => this.received(length) };
    super({ ...options, onread } as SocketConstructorOpts);
  }

  // With `onread`, Socket's own three would start and stop reading however much is buffered.
  override read(size?: number): unknown {
    const { offered } = this;
    if (!offered || size !== undefined || this.readableLength > 0) {
      return Duplex.prototype.read.call(this, size);
    }
    this.offered = undefined;
    return offered;
  }

  override pause(): this {
    return Duplex.prototype.pause.call(this) as this;
  }

  override resume(): this {
    return Duplex.prototype.resume.call(this) as this;
  }

  /** False stops reading, until the buffer has room again. */
  private received(length: number): boolean {
    const chunk = Buffer.allocUnsafe(length);
    SHARED.copy(chunk, 0, 0, length);
    const isPulled = this.readableFlowing === false && this.listenerCount('data') === 0;
    if (!isPulled || this.readableLength > 0 || this.readableEncoding) return this.push(chunk);
    this.offered = chunk;
    this.emit('readable');
    const isTaken = this.offered === undefined;
    this.offered = undefined;
    return isTaken || this.push(chunk);
  }
}
