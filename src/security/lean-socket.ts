import { Socket, type SocketConstructorOpts } from 'node:net';
import { Duplex } from 'node:stream';

/** Every socket reads into this, and is done with it before the next does. */
const SHARED = Buffer.allocUnsafeSlow(64 * 1024);

/**
 * A socket that behaves as Node's does, at less cost for each small read. Node's allocates 64 kB,
 * shrinks it, and takes two ticks to hand it over.
 */
export class LeanSocket extends Socket {
  /** Set while its reader, such as undici, calls `read()` on `readable` and asks nothing else. */
  isDrained = false;
  /** What `read` gives during a `readable` event, without its having been buffered. */
  private offered: Buffer | undefined = undefined;

  constructor(options: SocketConstructorOpts) {
    const onread = { buffer: SHARED, callback: (length: number) => this.received(length) };
    super({ ...options, onread } as SocketConstructorOpts);
  }

  // With `onread`, Socket's own three would start and stop reading however much is buffered.
  override read(size?: number): unknown {
    if (!this.isDrained || size !== undefined || this.readableLength > 0) {
      return Duplex.prototype.read.call(this, size);
    }
    const chunk = this.offered ?? null;
    this.offered = undefined;
    return chunk;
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
    if (!this.isDrained || this.readableLength > 0) return this.push(chunk);
    this.offered = chunk;
    this.emit('readable');
    const isTaken = this.offered === undefined;
    this.offered = undefined;
    return isTaken || this.push(chunk);
  }
}
