import type { Socket } from 'node:net';
import { TLSSocket } from 'node:tls';
import { hasLostPeer } from '../../../security/tcp';
import { headerLines, respelt, withCapitals } from '../../../routing/http-headers';

/** The unassigned status that undici is shown in place of 100. */
export const DISGUISED_CONTINUE = 109;
export const MAX_STATUS_TEXT = 16 * 1024;

const CR = 0x0d;
const LF = 0x0a;
const ZERO = 0x30;
/** Where the status is in `HTTP/1.1 200`. */
const STATUS_START = 9;
const STATUS_END = 12;
const EMPTY = Buffer.alloc(0);
const REQUEST_LINE = /^\S+ \S+ HTTP\/1\.1\r\n/;
const KEEP_ALIVE = '\r\nconnection: keep-alive\r\n';
const LAST_CHUNK = '\r\n0\r\n\r\n';
const END_OF_HEAD = /(?<=\n)(content-length: 0\r\n)?\r\n$/;

type Written = (error?: NodeJS.ErrnoException | null) => void;

/**
 * Stands between undici and an HTTP/1.1 socket, where undici would fail or change a legal
 * message, or accept a cut one:
 *
 * - It closes the connection on a `100 Continue` that it did not ask for (RFC 9110, 15.2).
 * - It drops an early response unread if the server's close makes the upload fail (RFC 9112, 9.5).
 * - It takes a reset for the end of a body that has no length (RFC 9112, 8).
 * - It decodes a status text as UTF-8, and keeps only the part that came in the last read.
 * - It cannot send a request's trailers.
 * - It adds `connection: keep-alive`, by which an endpoint could tell us from a sidecar.
 */
export class SocketGuard {
  /** The current response's reason phrase has a character for each byte. */
  statusText = '';
  private awaitsStatus = false;
  private isStatusLine = true;
  private column = 0;
  private status = 0;
  private isTunnel = false;
  private writeFailure: string | undefined = undefined;
  private trailers: readonly string[] | undefined = undefined;
  private editsWrites = false;
  private upgradeOption: string | undefined = undefined;
  private spellings: readonly string[] | undefined = undefined;

  constructor(
    readonly socket: Socket,
    private readonly capitalizes: boolean,
    private readonly isSidecar: boolean,
  ) {
    if (capitalizes || isSidecar) this.editWrites();
    this.watchReads();
    // Such a write never ends, so that undici sends no more.
    catchWritesToClosedPeer(socket, (error, done) => {
      if (this.isTunnel) done(error);
      else this.writeFailure = error.code;
    });
  }

  /** `upgradeOption` is the caller's spelling of that word, if the request asks for an upgrade. */
  requestStarted(
    upgradeOption: string | undefined,
    spellings: readonly string[] | undefined,
  ): void {
    this.spellings = spellings;
    if (spellings) this.editWrites();
    this.upgradeOption = upgradeOption;
    this.awaitsStatus = this.isStatusLine = true;
    this.column = 0;
    this.trailers = undefined;
  }

  /** They go with the write that ends the request. */
  sendTrailers(flat: readonly string[]): void {
    this.trailers = flat;
    this.editWrites();
  }

  upgraded(): void {
    this.isTunnel = true;
  }

  /** Whether the server ended the connection in order, and so has sent all that it meant to. */
  endedCleanly(): boolean {
    const { socket } = this;
    if (socket.destroyed) return false;
    // After a reset that looked like an end, the system fails the next write, which TLS hides.
    if (socket instanceof TLSSocket) return !hasLostPeer(socket);
    socket.write(EMPTY);
    return this.writeFailure !== 'ECONNRESET';
  }

  /**
   * undici only calls `read()` on `readable`, so a chunk is offered to it as it arrives, which saves
   * the stream's buffering and two ticks. What it does not take, being paused, is buffered as usual.
   */
  private watchReads(): void {
    const { socket } = this;
    const read = socket.read.bind(socket);
    const push = socket.push.bind(socket);
    const isBuffering = (): boolean => this.isTunnel || socket.readableLength > 0;
    let offered: Buffer | null = null;
    const take = (): Buffer | null => {
      const chunk = offered;
      offered = null;
      return chunk;
    };
    socket.push = (chunk: Buffer | null) => {
      if (!chunk || isBuffering()) return push(chunk);
      offered = chunk;
      socket.emit('readable');
      return !take() || push(chunk);
    };
    socket.read = size => {
      const chunk = size !== undefined || isBuffering() ? (read(size) as Buffer | null) : take();
      if (chunk && this.awaitsStatus) this.readStatus(chunk);
      return chunk;
    };
  }

  /** undici writes a request's head and framing as strings, and its body as bytes. */
  private editWrites(): void {
    if (this.editsWrites) return;
    this.editsWrites = true;
    const write = this.socket.write.bind(this.socket);
    this.socket.write = (chunk: string | Uint8Array, ...rest: []) =>
      write(typeof chunk === 'string' && !this.isTunnel ? this.edited(chunk) : chunk, ...rest);
  }

  private edited(given: string): string {
    const plain = this.isSidecar ? this.asSidecar(given) : given;
    const text = this.trailers ? withTrailers(plain, this.trailers) : plain;
    // undici names some headers itself, so they cannot be given to it with capitals.
    if (this.spellings && REQUEST_LINE.test(text)) return respelt(text, this.spellings);
    const isCapitalized = this.capitalizes && REQUEST_LINE.test(text);
    return isCapitalized ? text.replace(/\n[^:\n]+:/g, withCapitals) : text;
  }

  private asSidecar(text: string): string {
    const { upgradeOption: option } = this;
    if (!option) return text.replace(KEEP_ALIVE, '\r\n');
    return text.replace('\r\nconnection: upgrade\r\n', `\r\nconnection: ${option}\r\n`);
  }

  /** Reads to the end of the final status line, past the heads of any interim responses. */
  private readStatus(chunk: Buffer): void {
    for (let i = 0; i < chunk.length && this.awaitsStatus; i++) {
      const byte = chunk[i] as number;
      if (byte === LF) {
        const endsStatusLine = this.isStatusLine && this.column > 0;
        if (endsStatusLine) this.awaitsStatus = this.status < 200 && this.status !== 101;
        this.isStatusLine = this.column === 0;
        this.column = 0;
      } else if (byte !== CR && ++this.column >= STATUS_START && this.isStatusLine) {
        if (this.column === STATUS_START) {
          this.status = 0;
          this.statusText = '';
        } else if (this.column <= STATUS_END) {
          this.status = this.status * 10 + byte - ZERO;
          if (this.status === 100) chunk[i] = ZERO + DISGUISED_CONTINUE - 100;
        } else if (this.column > STATUS_END + 1 && this.statusText.length <= MAX_STATUS_TEXT) {
          this.statusText += String.fromCharCode(byte);
        }
      }
    }
  }
}

/** Node would destroy the socket for such a write, and with it a response that is yet to be read. */
export function catchWritesToClosedPeer(
  socket: Socket,
  caught: (error: NodeJS.ErrnoException, done: Written) => void,
): void {
  const write = socket._write.bind(socket);
  const writev = socket._writev?.bind(socket);
  const checked =
    (done: Written): Written =>
    error =>
      error?.code === 'EPIPE' || error?.code === 'ECONNRESET' ? caught(error, done) : done(error);
  socket._write = (chunk, encoding, done) => write(chunk, encoding, checked(done));
  if (writev) socket._writev = (chunks, done) => writev(chunks, checked(done));
}

/** `end` is the last chunk, or else the head of a request whose body was empty. */
function withTrailers(end: string, flat: readonly string[]): string {
  const before =
    end === LAST_CHUNK ? '\r\n' : end.replace(END_OF_HEAD, 'transfer-encoding: chunked\r\n\r\n');
  return `${before}0\r\n${headerLines(flat)}\r\n`;
}
