import type { Socket } from 'node:net';
import type { Clock, Timer } from '../../../util/clock';
import { MalformedResponse } from '../failures';
import type { Session } from './session';

export interface Watched {
  readonly session: Session;
  readonly hasRequests: boolean;
  fail(error: Error): void;
}

const QUIET_MS = 250;
/** Node writes a frame within two turns of the event loop, and a few more under TLS. */
const WRITE_TURNS = 8;

/**
 * On some protocol errors, nghttp2 sends a GOAWAY and then neither reads nor writes, and Node 20 and
 * 24 tell nobody. So when a connection with requests falls quiet after a write, it is given an empty
 * SETTINGS frame to send. One that does not even write that is dead, however slow its server is. A
 * PING would do, but gRPC servers hang up on those that they did not agree to.
 */
export class Watchdog {
  private timer: Timer | undefined;
  private seenBytes = 0;
  /** How much had been written when it was last found alive. */
  private provenBytes = 0;

  constructor(
    private readonly watched: Watched,
    private readonly clock: Clock,
  ) {}

  requestStarted(): void {
    this.timer ??= this.clock.after(QUIET_MS, () => this.look());
  }

  stop(): void {
    this.timer?.cancel();
  }

  private look(): void {
    const { session, hasRequests } = this.watched;
    const { http2, socket } = session;
    this.timer = undefined;
    if (!hasRequests || http2.destroyed) return;
    this.requestStarted();
    const { bytesRead, bytesWritten } = socket;
    const isQuiet = this.seenBytes === bytesRead + bytesWritten;
    this.seenBytes = bytesRead + bytesWritten;
    if (!isQuiet || bytesWritten === this.provenBytes || isHeldBack(socket)) return;
    this.provenBytes = bytesWritten;
    http2.settings({});
    this.expectWrite(WRITE_TURNS);
  }

  private expectWrite(turns: number): void {
    const { http2, socket } = this.watched.session;
    if (http2.destroyed) return;
    if (socket.bytesWritten !== this.provenBytes) this.provenBytes = socket.bytesWritten;
    else if (turns > 0) setImmediate(() => this.expectWrite(turns - 1));
    else this.watched.fail(new MalformedResponse('the server broke the rules of HTTP/2'));
  }
}

/** Whether a write waits for the server to read. HTTP/2 writes past the socket's public counts. */
function isHeldBack(socket: Socket): boolean {
  return (socket as { _handle?: { writeQueueSize: number } })._handle?.writeQueueSize !== 0;
}
