// Carries bytes both ways between an application's socket and an endpoint's.
import { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { hasLostPeer, keepTcpAlive } from '../../security/tcp';
import type { Clock, Timer } from '../../util/clock';
import { bufferOf, type Chunk, type MeshSocket } from '../mesh-socket';

/**
 * Node ends no write to a TLS socket or an HTTP/2 stream at once, though the system takes a plain one so. This much is
 * taken all the same, or an application that writes twice and destroys its socket would lose bytes.
 */
const SEND_BUFFER_BYTES = 16 * 1024;
/** How long those bytes may take to leave once the application's socket has gone. */
const LINGER_MS = 1000;
/** A longer write goes in pieces, since only the end of one shows the timeouts that bytes are moving. */
const PIECE_BYTES = 1024 * 1024;
/** Reading the clock for every small message would show, so after this many it is left for a while. */
const TIMED_CHUNKS = 64;
const REST_MS = 100;

export class Relay {
  private touchedAt: number;
  private touches = 0;
  private rest: Timer | undefined;
  private readonly writesLate: boolean;
  /** It is set while the application waits for a write. */
  private written: (() => void) | undefined;
  private hasWritten = false;
  private isPaused = false;
  private isClosed = false;

  /** `upstream` must allow half-open connections. */
  constructor(
    private readonly socket: Pick<MeshSocket, 'push' | 'read' | 'tuning'> & { touch?(): void },
    private readonly upstream: Duplex,
    private readonly clock: Clock,
    private readonly failed: (error: Error) => void,
  ) {
    this.touchedAt = clock.now();
    this.writesLate = 'encrypted' in upstream || !(upstream instanceof Socket);
    upstream.on('error', failed);
    // The application must first hear that it is connected.
    process.nextTick(() => this.startReading());
  }

  /** When bytes last went either way. For a busy connection it may be up to `REST_MS` later. */
  get activeAt(): number {
    return this.touches > TIMED_CHUNKS ? this.clock.now() : this.touchedAt;
  }

  write(chunks: readonly Chunk[], done: () => void): void {
    const { upstream } = this;
    const length = chunks.reduce(addLength, 0);
    if (length > PIECE_BYTES) return this.writePieces(piecesOf(chunks), done);
    const isCopied = this.writesLate && upstream.writableLength + length <= SEND_BUFFER_BYTES;
    this.hasWritten = true;
    if (chunks.length > 1) upstream.cork();
    for (const { chunk, encoding } of chunks) {
      const bytes = isCopied && typeof chunk !== 'string' ? Buffer.from(chunk) : chunk;
      upstream.write(bytes, encoding, this.flushed);
    }
    if (chunks.length > 1) upstream.uncork();
    if (upstream.errored) return;
    if (isCopied || upstream.writableLength === 0) done();
    else this.written = done;
  }

  end(done: () => void): void {
    this.upstream.end((error?: Error) => error ?? done());
  }

  resume(): void {
    if (!this.isPaused) return;
    this.isPaused = false;
    this.upstream.resume();
  }

  /** `ownsKeepalive` is set if the cluster says how to probe, which the application cannot change. */
  tune(ownsKeepalive: boolean): void {
    if (!(this.upstream instanceof Socket)) return;
    const { noDelay, keepAliveMs: timeMs } = this.socket.tuning ?? {};
    if (noDelay !== undefined) this.upstream.setNoDelay(noDelay);
    if (!timeMs || ownsKeepalive) return;
    keepTcpAlive(this.upstream, { timeMs, intervalMs: undefined, probes: undefined });
  }

  close(isReset: boolean): void {
    const { upstream, written } = this;
    this.isClosed = true;
    this.rest?.cancel();
    this.written = undefined;
    if (isReset) return reset(upstream);
    const lingers = this.mayGetTickets || upstream.writableLength > 0;
    if (written || upstream.destroyed || !lingers) return void upstream.destroy();
    const timer = this.clock.after(LINGER_MS, () =>
      upstream.writableLength > 0 ? reset(upstream) : upstream.destroy(),
    );
    upstream.once('close', () => timer.cancel());
    // Node closes it once the endpoint has ended its half too.
    if (this.mayGetTickets) (upstream as Socket).ref().resume().end();
    else upstream.end(() => upstream.destroy());
  }

  /**
   * A TLS 1.3 server sends its session tickets after the handshake, ahead of any data. If they met a
   * closed socket, the system would reset the connection and drop what it had yet to send.
   */
  private get mayGetTickets(): boolean {
    const { upstream } = this;
    if (!(upstream instanceof Socket && 'encrypted' in upstream)) return false;
    return this.hasWritten && upstream.bytesRead === 0 && !upstream.readableEnded;
  }

  private writePieces(pieces: Iterator<readonly Chunk[], void>, done: () => void): void {
    const { value: piece } = pieces.next();
    if (!piece) return done();
    this.socket.touch?.();
    this.write(piece, () => this.writePieces(pieces, done));
  }

  /** An endpoint may have sent bytes, or ended its half, while its handshake was being reported. */
  private startReading(): void {
    const { upstream } = this;
    upstream.on('data', (chunk: Buffer) => this.received(chunk));
    if (upstream.readableEnded) this.ended();
    else upstream.on('end', () => this.ended());
  }

  private received(chunk: Buffer): void {
    this.touch();
    if (this.isClosed) return void (this.upstream.writableLength > 0 || this.upstream.destroy());
    if (this.socket.push(chunk)) return;
    this.isPaused = true;
    this.upstream.pause();
  }

  private touch(): void {
    if (this.touches > TIMED_CHUNKS || this.isClosed) return;
    this.touchedAt = this.clock.now();
    if (++this.touches <= TIMED_CHUNKS) return;
    this.rest = this.clock.after(REST_MS, () => {
      this.touches = 0;
      this.touch();
    });
  }

  private ended(): void {
    const { socket, upstream } = this;
    if (this.isClosed) return;
    if (!upstream.writableEnded && upstream instanceof Socket && hasLostPeer(upstream)) {
      const details = { code: 'ECONNRESET', syscall: 'read' };
      return this.failed(Object.assign(new Error('read ECONNRESET'), details));
    }
    this.isPaused = false;
    socket.push(null);
    // As Node does, so that the end is noticed though nobody reads.
    socket.read(0);
  }

  private readonly flushed = (error?: Error | null): void => {
    const { written } = this;
    this.touch();
    if (!written || error || this.upstream.writableLength > 0) return;
    this.written = undefined;
    written();
  };
}

function addLength(sum: number, { chunk }: Chunk): number {
  return sum + chunk.length;
}

function* piecesOf(chunks: readonly Chunk[]): Generator<readonly Chunk[], void> {
  let piece: Chunk[] = [];
  let room = PIECE_BYTES;
  for (const each of chunks) {
    const { encoding } = each;
    let rest = bufferOf(each);
    while (rest.length > room) {
      yield [...piece, { chunk: rest.subarray(0, room), encoding }];
      [piece, rest, room] = [[], rest.subarray(room), PIECE_BYTES];
    }
    piece.push({ chunk: rest, encoding });
    room -= rest.length;
  }
  yield piece;
}

/** Only a TCP socket can be reset, and Node leaks one that is in the middle of ending its half. */
function reset(socket: Duplex): void {
  if (!(socket instanceof Socket)) return void socket.destroy();
  const tcp = (Reflect.get(socket, '_parent') as Socket | null) ?? socket;
  const isEnding = socket.writableEnded && !socket.writableFinished;
  if (!socket.destroyed && !tcp.destroyed && tcp.localPort && !isEnding) tcp.resetAndDestroy();
  socket.destroy();
}
