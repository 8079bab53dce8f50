import type { ServerResponse } from 'node:http';
import { Duplex } from 'node:stream';

/** One end of a connection in memory, with as much of a socket as HTTP and frameworks use. */
export class Pipe extends Duplex {
  other: Pipe = this;
  /** On the server's end, the response that was last begun. */
  response: ServerResponse | undefined;
  /** Set while the pipe waits in a pool, where any byte that comes is nobody's answer. */
  isPooled = false;
  private written: (() => void) | undefined;
  private idle: NodeJS.Timeout | undefined;

  override _read(): void {
    const { written } = this.other;
    this.other.written = undefined;
    written?.();
  }

  override _write(chunk: Buffer, _: unknown, done: () => void): void {
    this.idle?.refresh();
    this.other.idle?.refresh();
    // The writer may fill its buffer again once it is called back, before the reader has read it.
    const copy = Buffer.from(chunk);
    // Neither parser may be entered from inside itself.
    process.nextTick(() => {
      if (this.other.isPooled && copy.length > 0) this.other.destroy();
      if (copy.length === 0 || this.other.destroyed || this.other.push(copy)) done();
      else this.written = done;
    });
  }

  override _final(done: () => void): void {
    this.other.push(null);
    done();
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    clearTimeout(this.idle);
    process.nextTick(() => {
      this.other.push(null);
      this.other.read(0);
      this._read();
    });
    done(error);
  }

  setTimeout(ms: number, listener?: () => void): this {
    clearTimeout(this.idle);
    this.idle = ms > 0 ? setTimeout(() => this.emit('timeout'), ms).unref() : undefined;
    if (listener) this.once('timeout', listener);
    return this;
  }

  /** Handlers call this to be sure that a cut response is not taken for whole. */
  resetAndDestroy = (): this => this.destroy();
  setNoDelay = (): this => this;
  setKeepAlive = (): this => this;
  ref = (): this => this;
  unref = (): this => this;
}
