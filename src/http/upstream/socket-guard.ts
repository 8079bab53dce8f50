import type { Socket } from 'node:net';
import { TLSSocket } from 'node:tls';

/** The unassigned status that undici is shown in place of 100. */
export const DISGUISED_CONTINUE = 109;

const CR = 0x0d;
const LF = 0x0a;
const SPACE = 0x20;
const ZERO = 0x30;
/** Where the status is in `HTTP/1.1 200`. */
const STATUS_START = 9;
const STATUS_END = 12;
const EMPTY = Buffer.alloc(0);
const REQUEST_LINE = /^\S+ \S+ HTTP\/1\.1\r\n/;

type Written = (error?: Error | null) => void;

/**
 * Stands between undici and an HTTP/1.1 socket, where undici would fail a legal response or accept
 * a cut one:
 *
 * - It closes the connection on a `100 Continue` that it did not ask for (RFC 9110, 15.2).
 * - It drops an early response unread if the server's close makes the upload fail (RFC 9112, 9.5).
 * - It takes a reset for the end of a body that has no length (RFC 9112, 8).
 */
export class SocketGuard {
  private awaitsStatus = false;
  private isStatusLine = true;
  private column = 0;
  private status = 0;
  private isTunnel = false;
  private writeFailure: string | undefined = undefined;

  constructor(readonly socket: Socket) {
    const read = socket.read.bind(socket);
    const write = socket._write.bind(socket);
    const writev = socket._writev?.bind(socket);
    socket.read = size => {
      const chunk = read(size) as Buffer | null;
      if (chunk && this.awaitsStatus) this.disguiseContinue(chunk);
      return chunk;
    };
    socket._write = (chunk, encoding, done) => write(chunk, encoding, this.sparingReads(done));
    if (writev) socket._writev = (chunks, done) => writev(chunks, this.sparingReads(done));
  }

  /** undici names some headers itself. It writes a request's head as one string, and a body as bytes. */
  capitalizeHeaders(): void {
    const write = this.socket.write.bind(this.socket);
    this.socket.write = (chunk: string | Uint8Array, ...rest: []) => {
      const isHead = !this.isTunnel && typeof chunk === 'string' && REQUEST_LINE.test(chunk);
      return write(isHead ? chunk.replace(/\n[^:\n]+:/g, capitalize) : chunk, ...rest);
    };
  }

  requestStarted(): void {
    this.awaitsStatus = this.isStatusLine = true;
    this.column = 0;
  }

  upgraded(): void {
    this.isTunnel = true;
  }

  /** Whether the server ended the connection in order, and so has sent all that it meant to. */
  endedCleanly(): boolean {
    const { socket } = this;
    if (socket.destroyed) return false;
    // libuv reports a reset as an ordinary end if it comes together with the last bytes. The system
    // then fails the next write, which TLS hides, and knows of no peer.
    if (socket instanceof TLSSocket) return !socket.localAddress || !!socket.remoteAddress;
    socket.write(EMPTY);
    return this.writeFailure !== 'ECONNRESET';
  }

  /** A write that finds the server gone never ends, so that reading goes on until it does. */
  private sparingReads(done: Written): Written {
    return error => {
      const code = error && 'code' in error ? error.code : undefined;
      if (this.isTunnel || (code !== 'EPIPE' && code !== 'ECONNRESET')) return done(error);
      this.writeFailure = code;
    };
  }

  /** Reads as far as the final status, past the heads of any interim responses. */
  private disguiseContinue(chunk: Buffer): void {
    for (let i = 0; i < chunk.length && this.awaitsStatus; i++) {
      const byte = chunk[i] as number;
      if (byte === LF) {
        this.isStatusLine = this.column === 0;
        this.column = 0;
      } else if (byte !== CR && ++this.column <= STATUS_END && this.isStatusLine) {
        if (this.column === STATUS_START) this.awaitsStatus = byte === SPACE;
        this.status = this.column > STATUS_START ? this.status * 10 + byte - ZERO : 0;
        if (this.column < STATUS_END) continue;
        if (this.status === 100) chunk[i] = ZERO + DISGUISED_CONTINUE - 100;
        this.awaitsStatus = this.status < 200 && this.status !== 101;
      }
    }
  }
}

function capitalize(name: string): string {
  return name.replace(/(?<![a-z\d])[a-z]/g, letter => letter.toUpperCase());
}
