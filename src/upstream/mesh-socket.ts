// The socket that an application holds when the mesh carries its connection.
import { type AddressInfo, isIP, Socket } from 'node:net';
import { holdProcess, type Timer } from '../util/clock';
import type { XdsError } from '../util/errors';

/** What the application has written. A string comes with its encoding, as in `_writev`. */
export interface Chunk {
  readonly chunk: Buffer | string;
  readonly encoding: BufferEncoding;
}

/** The mesh's end of a `MeshSocket`. It answers with the socket's `push` and `fail`. */
export interface Receiver {
  /** The application may reuse a Buffer once `done` is called, and nothing more comes until then. */
  write(chunks: readonly Chunk[], done: () => void): void;
  /** The application has ended its half. */
  end(done: () => void): void;
  /** The application has room for more, since `push` last gave false. */
  resume(): void;
  /** The socket is destroyed, and all that was held for it must be freed. */
  closed(): void;
}

export interface SocketEnds {
  readonly remoteAddress: string;
  readonly remotePort: number;
  readonly localAddress?: string | undefined;
  readonly localPort?: number | undefined;
}

/** How many sockets keep the process alive. They share a timer, since pools count one in and out for each request. */
let holders = 0;
let hold: Timer | undefined;

/**
 * A `net.Socket` with no descriptor, whose bytes go to a `Receiver` in this process. It has no
 * private fields and no initialisers, because `auto` turns an application's own socket into one.
 */
export class MeshSocket extends Socket {
  declare private receiver: Receiver | undefined;
  /** The write or end that came before there was a receiver. */
  declare private waiting: ((receiver: Receiver) => void) | undefined;
  declare private ends: SocketEnds;
  declare private holdsProcess: boolean;
  declare private received: number;
  declare private sent: number;

  /** It is `connecting` from here on, until `connected`. */
  open(ends: SocketEnds): this {
    this.receiver = this.waiting = undefined;
    this.ends = ends;
    this.received = this.sent = 0;
    Reflect.set(this, 'connecting', true);
    return this.ref();
  }

  /** Takes the place of any receiver before it. `early` is what that one has consumed. */
  attach(receiver: Receiver, early: readonly Chunk[] = [], done?: () => void): void {
    if (this.destroyed) return receiver.closed();
    this.receiver = receiver;
    const { waiting } = this;
    this.waiting = undefined;
    if (early.length > 0) receiver.write(early, () => (done ?? waiting)?.(receiver));
    else waiting?.(receiver);
  }

  /** Tells the application that it is connected, unless it has been told. */
  connected(ends = this.ends): void {
    if (!this.connecting || this.destroyed) return;
    this.ends = ends;
    Reflect.set(this, 'connecting', false);
    this.emit('connect');
    this.emit('ready');
    // As Node does, so that the end of a connection is noticed though nobody reads.
    if (!this.isPaused()) this.read(0);
  }

  /** Destroys it with the error that Node would give, whose cause says what the mesh found. */
  fail(cause: XdsError): void {
    this.destroy(socketError(cause, this.connecting ? 'connect' : 'read'));
  }

  override push(chunk: Buffer | null): boolean {
    if (chunk) this.received += chunk.length;
    this.touch();
    return super.push(chunk);
  }

  override _read(): void {
    this.receiver?.resume();
  }

  override _write(chunk: Chunk['chunk'], encoding: BufferEncoding, done: () => void): void {
    this._writev([{ chunk, encoding }], done);
  }

  override _writev(chunks: Chunk[], done: () => void): void {
    for (const { chunk, encoding } of chunks) this.sent += Buffer.byteLength(chunk, encoding);
    this.touch();
    if (this.receiver) this.receiver.write(chunks, done);
    else this.waiting = receiver => receiver.write(chunks, done);
  }

  override _final(done: () => void): void {
    if (this.receiver) this.receiver.end(done);
    else this.waiting = receiver => receiver.end(done);
  }

  override _destroy(error: Error | null, done: (error?: Error | null) => void): void {
    const { receiver } = this;
    this.receiver = this.waiting = undefined;
    this.unref().setTimeout(0);
    Reflect.set(this, 'connecting', false);
    receiver?.closed();
    done(error);
    process.nextTick(() => this.emit('close', error !== null));
  }

  override ref(): this {
    if (this.holdsProcess || this.destroyed) return this;
    this.holdsProcess = true;
    if (holders++ === 0) hold = holdProcess();
    return this;
  }

  override unref(): this {
    if (!this.holdsProcess) return this;
    this.holdsProcess = false;
    if (--holders === 0) hold?.cancel();
    return this;
  }

  override resetAndDestroy(): this {
    return this.destroy();
  }

  override address(): AddressInfo {
    const { localAddress: address = '0.0.0.0', localPort: port = 0 } = this.ends;
    return { address, port, family: `IPv${isIP(address)}` };
  }

  /** Puts off the socket's `timeout` event, by the method that Node's own reads and writes call. */
  private touch(): void {
    if (this.timeout) (this as unknown as { _unrefTimer(): void })._unrefTimer();
  }

  static {
    // Node's types call these fields, though they are accessors that read the descriptor.
    const getters: Record<string, (socket: MeshSocket) => unknown> = {
      pending: socket => socket.connecting,
      bytesRead: socket => socket.received,
      bytesWritten: socket => socket.sent,
      bufferSize: socket => socket.writableLength,
      remoteAddress: socket => socket.ends.remoteAddress,
      remotePort: socket => socket.ends.remotePort,
      remoteFamily: socket => `IPv${isIP(socket.ends.remoteAddress) || 4}`,
      localAddress: socket => socket.address().address,
      localPort: socket => socket.address().port,
      localFamily: socket => socket.address().family,
    };
    for (const [name, read] of Object.entries(getters)) {
      Object.defineProperty(this.prototype, name, {
        get(this: MeshSocket) {
          return read(this);
        },
      });
    }
  }
}

/** Client libraries decide by `code` whether to try again, and know only the system's codes. */
export function socketError(cause: XdsError, syscall: 'connect' | 'read'): NodeJS.ErrnoException {
  const isRefusal = syscall === 'connect' || !cause.code.startsWith('UPSTREAM_');
  const code =
    cause.code === 'UPSTREAM_TIMEOUT' ? 'ETIMEDOUT' : isRefusal ? 'ECONNREFUSED' : 'ECONNRESET';
  return Object.assign(new Error(`${syscall} ${code}: ${cause.message}`, { cause }), {
    code,
    syscall,
  });
}
