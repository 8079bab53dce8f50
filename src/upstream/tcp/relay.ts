// Carries bytes both ways between an application's socket and an endpoint's.
import type { Socket } from 'node:net';
import { hasLostPeer, keepTcpAlive } from '../../security/tcp';
import type { Clock } from '../../util/clock';
import type { Chunk, MeshSocket } from '../mesh-socket';

/**
 * Node ends no write to a TLS socket at once, though the system takes a plain one so. This much is
 * taken all the same, or an application that writes twice and destroys its socket would lose bytes.
 */
const SEND_BUFFER_BYTES = 16 * 1024;
/** How long those bytes may take to leave once the application's socket has gone. */
const LINGER_MS = 1000;

export class Relay {
  /** When bytes last went either way. */
  activeAt: number;
  private readonly isEncrypted: boolean;
  /** It is set while the application waits for a write. */
  private written: (() => void) | undefined;
  private isPaused = false;

  /** `upstream` must allow half-open connections. */
  constructor(
    private readonly socket: MeshSocket,
    private readonly upstream: Socket,
    private readonly clock: Clock,
    failed: (error: Error) => void,
  ) {
    this.activeAt = clock.now();
    this.isEncrypted = 'encrypted' in upstream;
    upstream.on('error', failed);
    const ended = (): void => {
      if (!upstream.writableEnded && hasLostPeer(upstream))
        return failed(new Error('read ECONNRESET'));
      socket.push(null);
      // As Node does, so that the end is noticed though nobody reads.
      socket.read(0);
    };
    // An endpoint may end its half while the handshake is being reported.
    if (upstream.readableEnded) setImmediate(() => upstream.destroyed || ended());
    else upstream.on('end', ended);
    upstream.on('data', this.received);
  }

  write(chunks: readonly Chunk[], done: () => void): void {
    const { upstream } = this;
    const isCopied = this.isEncrypted && this.hasRoomFor(chunks);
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
    const { noDelay, keepAliveMs } = this.socket.tuning ?? {};
    if (noDelay !== undefined) this.upstream.setNoDelay(noDelay);
    if (keepAliveMs && !ownsKeepalive)
      keepTcpAlive(this.upstream, {
        timeMs: keepAliveMs,
        intervalMs: undefined,
        probes: undefined,
      });
  }

  close(isReset: boolean): void {
    const { upstream } = this;
    upstream.off('data', this.received).removeAllListeners('end');
    if (isReset) return reset(upstream);
    if (this.written || upstream.writableLength === 0) return void upstream.destroy();
    const timer = this.clock.after(LINGER_MS, () => reset(upstream));
    upstream.once('close', () => timer.cancel()).destroySoon();
  }

  private hasRoomFor(chunks: readonly Chunk[]): boolean {
    let length = this.upstream.writableLength;
    for (const { chunk } of chunks) length += chunk.length;
    return length <= SEND_BUFFER_BYTES;
  }

  private readonly received = (chunk: Buffer): void => {
    this.activeAt = this.clock.now();
    if (this.socket.push(chunk)) return;
    this.isPaused = true;
    this.upstream.pause();
  };

  private readonly flushed = (error?: Error | null): void => {
    const { written } = this;
    this.activeAt = this.clock.now();
    if (!written || error || this.upstream.writableLength > 0) return;
    this.written = undefined;
    written();
  };
}

/** Only a TCP socket can be reset, and Node leaks one that is in the middle of ending its half. */
function reset(socket: Socket): void {
  const tcp = (Reflect.get(socket, '_parent') as Socket | null) ?? socket;
  const isEnding = socket.writableEnded && !socket.writableFinished;
  if (!socket.destroyed && !tcp.destroyed && tcp.localPort && !isEnding) tcp.resetAndDestroy();
  socket.destroy();
}
