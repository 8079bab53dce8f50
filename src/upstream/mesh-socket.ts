// The socket that an application holds when the mesh carries its connection.
import { type AddressInfo, isIP, Socket } from 'node:net';
import { setImmediate, setInterval } from 'node:timers';
import { MAX_TIMEOUT_MS } from '../util/clock';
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
  closed(isReset?: boolean): void;
  /** The socket's `tuning` has changed. */
  tune?(): void;
}

export interface SocketEnds {
  readonly remoteAddress: string;
  readonly remotePort: number;
  readonly localAddress?: string | undefined;
  readonly localPort?: number | undefined;
}

/** What the application has asked of TCP. What is unset is left as the mesh has it. */
interface Tuning {
  readonly noDelay?: boolean;
  /** How long the connection is silent before the first probe. Zero leaves that as it is. */
  readonly keepAliveMs?: number;
}

type Callback = (error?: Error | null) => void;

/** How many sockets keep the process alive. They share a timer, since pools count one in and out for each request. */
let holders = 0;
let hold: NodeJS.Timeout | undefined;

/**
 * A `net.Socket` with no descriptor, whose bytes go to a `Receiver` in this process. It has no
 * private fields and no initialisers, because `auto` turns an application's own socket into one.
 */
export class MeshSocket extends Socket {
  declare tuning: Tuning | undefined;
  /** Opens it again, when `connect` is called after it has closed. */
  declare reopen: (() => void) | undefined;
  declare private receiver: Receiver | undefined;
  /** The write or end that came before there was a receiver that could take it. */
  declare private waiting: ((receiver: Receiver) => void) | undefined;
  /** The callback of the write that is under way, and the function by which a receiver ends it. */
  declare private writing: Callback | undefined;
  declare private written: () => void;
  /** Whether the receiver is busy with what an earlier one had consumed. */
  declare private isReplaying: boolean;
  declare private ends: SocketEnds;
  declare private isUnreferenced: boolean;
  declare private isReading: boolean;
  declare private holdsProcess: boolean;
  declare private isReset: boolean;
  /** Whether it is destroyed and has yet to emit `close`, which a new connection must not hear. */
  declare private isClosing: boolean;
  declare private wasAskedForHandle: boolean;
  declare private received: number;
  declare private sent: number;

  /** It is `connecting` from here on, until `connected`. Like any socket, it may have closed before. */
  open(ends: SocketEnds): this {
    if (this.destroyed) {
      (this as unknown as { _undestroy(): void })._undestroy();
      // Node gives a socket a `write` of its own that fails, once the peer has ended.
      Reflect.deleteProperty(this, 'write');
    }
    this.receiver = this.waiting = this.writing = undefined;
    this.isReplaying = this.isReset = this.wasAskedForHandle = false;
    this.isReading = true;
    // This is how Node remembers an `unref` that came before `connect`.
    this.isUnreferenced = this.listenerCount('connect', UNREF) > 0;
    this.off('connect', UNREF);
    this.ends = ends;
    this.received = this.sent = 0;
    this.written = () => {
      const { writing } = this;
      this.writing = undefined;
      this.updateHold();
      this.touch();
      writing?.();
    };
    Reflect.set(this, 'connecting', true);
    this.updateHold();
    return this;
  }

  /** Takes the place of any receiver before it. `early` is what that one has consumed. */
  attach(receiver: Receiver, early: readonly Chunk[] = [], done?: () => void): void {
    if (this.destroyed) return receiver.closed();
    this.receiver = receiver;
    const proceed = (): void => {
      const { waiting } = this;
      this.waiting = undefined;
      this.isReplaying = false;
      if (this.receiver) waiting?.(this.receiver);
      done?.();
    };
    if (early.length === 0) return proceed();
    this.isReplaying = true;
    receiver.write(early, proceed);
  }

  /** Tells the application that it is connected, unless it has been told. */
  connected(ends?: Partial<SocketEnds>): void {
    if (!this.connecting || this.destroyed) return;
    if (ends) this.ends = { ...this.ends, ...ends };
    Reflect.set(this, 'connecting', false);
    this.updateHold();
    this.touch();
    this.announce();
    // As Node does, so that the end of a connection is noticed though nobody reads.
    if (!this.isPaused()) this.read(0);
  }

  /** Destroys it with the error that Node would give, whose cause says what the mesh found. */
  fail(cause: XdsError): void {
    if (!this.connecting) return void this.destroy(socketError(cause, 'read'));
    // An application that dials again on each error must not keep the event loop from turning.
    const { written } = this;
    setImmediate(() => {
      if (this.written === written) this.destroy(socketError(cause, 'connect'));
    });
  }

  /**
   * A library that is handed a socket may connect it, as pg does. The mesh has chosen where it leads,
   * so the address is ignored.
   */
  override connect(...given: unknown[]): this {
    const listener = given.at(-1);
    if (typeof listener === 'function') this.once('connect', listener as () => void);
    if (this.isClosing) this.once('close', () => this.destroyed && this.reopen?.());
    else if (this.destroyed) this.reopen?.();
    else if (!this.connecting) process.nextTick(() => this.destroyed || this.announce());
    return this;
  }

  /**
   * `tls.connect` takes a socket with no handle for one that has yet to connect, and would wait for
   * ever. So whoever has just looked for the handle hears of the connection, late as that is.
   */
  // eslint-disable-next-line @typescript-eslint/no-explicit-any -- Each event has arguments of its own.
  override once(event: string, listener: (...given: any[]) => void): this {
    if (event !== 'connect' || !this.wasAskedForHandle) return super.once(event, listener);
    this.wasAskedForHandle = false;
    process.nextTick(() => this.destroyed || listener.call(this));
    return this;
  }

  override push(chunk: Buffer | null): boolean {
    if (chunk) this.received += chunk.length;
    this.touch();
    if (super.push(chunk)) return true;
    this.isReading = false;
    this.updateHold();
    return false;
  }

  override _read(): void {
    if (!this.isReading) {
      this.isReading = true;
      this.updateHold();
    }
    this.receiver?.resume();
  }

  override _write(chunk: Chunk['chunk'], encoding: BufferEncoding, done: Callback): void {
    this._writev([{ chunk, encoding }], done);
  }

  override _writev(chunks: Chunk[], done: Callback): void {
    for (const each of chunks) this.sent += lengthOf(each);
    this.touch();
    this.writing = done;
    if (this.receiver && !this.isReplaying) this.receiver.write(chunks, this.written);
    else this.waiting = writeLater(chunks, this.written);
    this.updateHold();
  }

  override _final(done: () => void): void {
    if (this.receiver && !this.isReplaying) this.receiver.end(done);
    else this.waiting = receiver => receiver.end(done);
  }

  override _destroy(error: Error | null, done: Callback): void {
    const { receiver, writing, connecting } = this;
    this.receiver = this.waiting = this.writing = undefined;
    this.isReading = false;
    this.isClosing = true;
    Reflect.set(this, 'connecting', false);
    this.updateHold();
    receiver?.closed(this.isReset);
    done(error);
    writing?.(error ?? cancelled(connecting));
    // Node, too, lets the event loop turn first.
    setImmediate(() => {
      this.isClosing = false;
      this.emit('close', Boolean(error));
    });
  }

  /** The timer is stopped here, since `setTimeout` does nothing by the time of `_destroy`. */
  override destroy(...given: [Error?]): this {
    if (this.timeout) this.setTimeout(0);
    return super.destroy(...given);
  }

  override resetAndDestroy(): this {
    this.isReset = true;
    return this.destroy();
  }

  override ref(): this {
    this.isUnreferenced = false;
    this.updateHold();
    return this;
  }

  override unref(): this {
    this.isUnreferenced = true;
    this.updateHold();
    return this;
  }

  override setNoDelay(noDelay = true): this {
    return this.tuning?.noDelay === noDelay ? this : this.retune({ noDelay });
  }

  /** The mesh keeps probing its own connections, so turning this off does nothing. */
  override setKeepAlive(
    enable: boolean | { enable?: boolean; initialDelay?: number } = false,
    keepAliveMs = 0,
  ): this {
    if (enable instanceof Object) return this.setKeepAlive(enable.enable, enable.initialDelay);
    return !enable || this.tuning?.keepAliveMs === keepAliveMs
      ? this
      : this.retune({ keepAliveMs });
  }

  override address(): AddressInfo {
    const { localAddress: address = '0.0.0.0', localPort: port = 0 } = this.ends;
    return { address, family: `IPv${isIP(address)}`, port };
  }

  private retune(change: Tuning): this {
    this.tuning = { ...this.tuning, ...change };
    this.receiver?.tune?.();
    return this;
  }

  private announce(): void {
    this.emit('connect');
    this.emit('ready');
  }

  /** As Node's own, it keeps the process alive while it connects or writes, or is referenced and reads. */
  private updateHold(): void {
    const isBusy = this.connecting || this.writing !== undefined;
    const holds = isBusy || (this.isReading === true && !this.isUnreferenced);
    if (holds === Boolean(this.holdsProcess) || (holds && this.destroyed)) return;
    this.holdsProcess = holds;
    hold ??= setInterval(() => undefined, MAX_TIMEOUT_MS);
    if (holds && holders++ === 0) hold.ref();
    else if (!holds && --holders === 0) hold.unref();
  }

  /** Puts off the socket's `timeout` event, by the method that Node's own reads and writes call. */
  touch(): void {
    if (this.timeout) (this as unknown as { _unrefTimer(): void })._unrefTimer();
  }

  static {
    // Node's types call these fields, though they are accessors that read the descriptor.
    const remote = (socket: MeshSocket) => (socket.connecting ? undefined : socket.ends);
    const getters: Record<string, (socket: MeshSocket) => unknown> = {
      pending: socket => socket.connecting || socket.destroyed,
      bytesRead: socket => socket.received,
      bytesWritten: socket =>
        (Reflect.get(socket, 'writableBuffer') as Chunk[]).reduce(
          (sum, each) => sum + lengthOf(each),
          socket.sent,
        ),
      bufferSize: socket => socket.writableLength,
      remoteAddress: socket => remote(socket)?.remoteAddress,
      remotePort: socket => remote(socket)?.remotePort,
      remoteFamily: socket => remote(socket) && `IPv${isIP(socket.ends.remoteAddress) || 4}`,
      localAddress: socket => socket.address().address,
      localPort: socket => socket.address().port,
      localFamily: socket => socket.address().family,
      _handle(socket) {
        if (socket.connecting || socket.wasAskedForHandle) return null;
        socket.wasAskedForHandle = true;
        process.nextTick(() => (socket.wasAskedForHandle = false));
        return null;
      },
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

const UNREF = Reflect.get(Socket.prototype, 'unref') as () => void;

/** Made in the method that writes, this closure would cost every write an allocation. */
export function writeLater(chunks: readonly Chunk[], done: () => void) {
  return (receiver: Pick<Receiver, 'write'>): void => receiver.write(chunks, done);
}

export function bufferOf({ chunk, encoding }: Chunk): Buffer {
  return typeof chunk === 'string' ? Buffer.from(chunk, encoding) : chunk;
}

function lengthOf({ chunk, encoding }: Chunk): number {
  return typeof chunk === 'string' ? Buffer.byteLength(chunk, encoding) : chunk.length;
}

/** What Node gives the callback of a write that `destroy` has overtaken. */
function cancelled(wasConnecting: boolean): Error {
  const code = wasConnecting ? 'ERR_SOCKET_CLOSED_BEFORE_CONNECTION' : 'ECANCELED';
  return Object.assign(new Error(`write ${code}: The socket was destroyed`), { code });
}

/** Client libraries decide by `code` whether to try again, and know only the system's codes. */
export function socketError(
  cause: XdsError,
  syscall: 'connect' | 'read',
  code = systemCodeOf(cause, syscall),
): NodeJS.ErrnoException {
  return Object.assign(new Error(`${syscall} ${code}: ${cause.message}`, { cause }), {
    code,
    syscall,
  });
}

function systemCodeOf({ code }: XdsError, syscall: 'connect' | 'read'): string {
  if (code === 'UPSTREAM_TIMEOUT') return 'ETIMEDOUT';
  // A refusal invites a resend, and after any of these an endpoint may have had the request.
  const isCutOff = /^(UPSTREAM_|CLIENT_CLOSED|FILTER_FAILED)/.test(code);
  return syscall === 'connect' || !isCutOff ? 'ECONNREFUSED' : 'ECONNRESET';
}
