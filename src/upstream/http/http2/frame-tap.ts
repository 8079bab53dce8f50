// Node's HTTP/2 keeps two faults of a server's to itself, so the frames are read on their way past.
import type { Socket } from 'node:net';
import { Duplex } from 'node:stream';
import { TLSSocket } from 'node:tls';
import { catchWritesToClosedPeer } from '../http1/socket-guard';
import type { Session } from './session';

// These sizes, frame types and flags are those of RFC 9113, sections 3.4, 4.1 and 6.
const PREFACE_BYTES = 24;
const FRAME_HEAD_BYTES = 9;
const HEADERS = 1;
const GOAWAY = 7;
const CONTINUATION = 9;
const END_HEADERS = 0x04;
const PADDED = 0x08;
const PRIORITY = 0x20;
const PRIORITY_BYTES = 5;
const EMPTY = Buffer.alloc(0);

type Done = (error?: Error | null) => void;

/** Stands between a session and its socket, and changes nothing. */
export class FrameTap extends Duplex {
  private block: Buffer[] = [];
  private readonly sent = watchForFailure('client', () => this.session.protocolFailed());

  constructor(
    private readonly socket: Socket,
    private readonly session: Session,
  ) {
    super();
    const received = new FrameReader(0, [HEADERS, CONTINUATION], (head, payload) =>
      this.readHeaders(head, payload),
    );
    socket.on('data', (chunk: Buffer) => {
      received.read(chunk);
      if (!this.push(chunk)) socket.pause();
    });
    socket.on('error', error => this.endOnceRead(error));
    for (const event of ['end', 'close']) socket.on(event, () => this.endOnceRead());
    catchWritesToClosedPeer(socket, (_error, done) => done());
    // Node does this for a socket that it is given directly (RFC 9113, 9.2.1).
    if (socket instanceof TLSSocket) socket.disableRenegotiation();
    socket.resume();
  }

  override _read(): void {
    this.socket.resume();
  }

  /** A write that fails is not reported, since the socket's own error or end follows. */
  override _writev(chunks: { chunk: Buffer }[], done: Done): void {
    const bytes = Buffer.concat(chunks.map(({ chunk }) => chunk));
    this.socket.write(bytes, () => done());
    this.sent.read(bytes);
  }

  override _final(done: Done): void {
    done();
    this.destroy();
  }

  override _destroy(error: Error | null, done: Done): void {
    this.socket.destroy();
    done(error);
  }

  /** A session that has paused may hold the end of a response, which it would drop if told now. */
  private endOnceRead(error?: Error): void {
    if (this.destroyed) return;
    const retry = (): void => void setImmediate(() => this.endOnceRead(error));
    if (this.isPaused()) this.once('resume', retry);
    else if (this.readableLength > 0) retry();
    else if (error) this.destroy(error);
    else this.push(null);
  }

  private readHeaders(head: Buffer, payload: Buffer): void {
    const flags = head.readUInt8(4);
    if (head.readUInt8(3) === HEADERS) {
      const padding = flags & PADDED ? (payload[0] ?? 0) : 0;
      const start = (flags & PADDED ? 1 : 0) + (flags & PRIORITY ? PRIORITY_BYTES : 0);
      this.block = [payload.subarray(start, payload.length - padding)];
    } else this.block.push(payload);
    if (!(flags & END_HEADERS)) return;
    const streamId = head.readUInt32BE(5) & 0x7fffffff;
    this.session.headersReceived(streamId, countFields(Buffer.concat(this.block.splice(0))));
  }
}

/** Reads what a session sends, for the GOAWAY by which nghttp2 gives up its connection. */
export function watchForFailure(
  side: 'client' | 'server',
  onFailure: () => void,
): Pick<FrameReader, 'read'> {
  return new FrameReader(side === 'client' ? PREFACE_BYTES : 0, [GOAWAY], (_head, payload) => {
    if (payload.readUInt32BE(4) !== 0) onFailure();
  });
}

/** Finds the frames of some types in a run of bytes, and passes over the rest without copying. */
class FrameReader {
  /** The start of a frame that is not whole yet. */
  private partial: Buffer = EMPTY;

  constructor(
    private bytesToSkip: number,
    private readonly types: readonly number[],
    private readonly onFrame: (head: Buffer, payload: Buffer) => void,
  ) {}

  read(chunk: Buffer): void {
    const bytes = this.partial.length > 0 ? Buffer.concat([this.partial, chunk]) : chunk;
    let start = this.bytesToSkip;
    while (start + FRAME_HEAD_BYTES <= bytes.length) {
      const middle = start + FRAME_HEAD_BYTES;
      const end = middle + bytes.readUIntBE(start, 3);
      if (this.types.includes(bytes.readUInt8(start + 3))) {
        if (end > bytes.length) break;
        this.onFrame(bytes.subarray(start, middle), bytes.subarray(middle, end));
      }
      start = end;
    }
    this.bytesToSkip = Math.max(start - bytes.length, 0);
    this.partial = start < bytes.length ? bytes.subarray(start) : EMPTY;
  }
}

/** Counting needs neither of HPACK's tables (RFC 7541, sections 5 and 6). */
function countFields(block: Buffer): number {
  let at = 0;
  const integer = (prefixBits: number): number => {
    const most = (1 << prefixBits) - 1;
    let value = (block[at++] ?? 0) & most;
    for (let more = value === most, scale = 1; more; scale *= 128) {
      const byte = block[at++] ?? 0;
      value += (byte & 0x7f) * scale;
      more = byte >= 0x80;
    }
    return value;
  };
  const skipString = (): void => {
    const length = integer(7);
    at += length;
  };
  let count = 0;
  while (at < block.length) {
    const first = block.readUInt8(at);
    const isTableSize = first >> 5 === 1;
    if (!isTableSize) count++;
    if (isTableSize) integer(5);
    else if (first >= 0x80) integer(7);
    else {
      const isNameIndexed = integer(first >= 0x40 ? 6 : 4) > 0;
      if (!isNameIndexed) skipString();
      skipString();
    }
  }
  return count;
}
