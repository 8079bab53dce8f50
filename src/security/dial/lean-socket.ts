import { type OnReadOpts, Socket, type SocketConstructorOpts } from 'node:net';
import { Duplex } from 'node:stream';

/** Every socket reads into this, and is done with it before the next does. */
const SHARED = Buffer.allocUnsafeSlow(64 * 1024);

/**
 * A socket that copies what it reads out of one shared buffer. For each read Node would allocate
 * 64 kB and shrink it, which for a small response costs as much as parsing it.
 */
export class LeanSocket extends Socket {
  constructor(options: SocketConstructorOpts) {
    const onread: OnReadOpts = {
      buffer: SHARED,
      callback: length => {
        const chunk = Buffer.allocUnsafe(length);
        SHARED.copy(chunk, 0, 0, length);
        return this.push(chunk);
      },
    };
    super({ ...options, onread } as SocketConstructorOpts);
  }

  // With `onread`, Socket's own would start and stop reading however much is buffered.
  override read(size?: number): unknown {
    return Duplex.prototype.read.call(this, size);
  }

  override pause(): this {
    return Duplex.prototype.pause.call(this) as this;
  }

  override resume(): this {
    return Duplex.prototype.resume.call(this) as this;
  }
}
