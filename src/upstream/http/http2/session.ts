import { type ClientHttp2Session, connect } from 'node:http2';
import type { Socket } from 'node:net';
import { outliveStreams } from '../../../util/http2-session';
import type { Dialer } from '../dialer';
import type { PoolSettings } from '../leaf';
import { FrameTap, type TapListener } from './frame-tap';

const STREAM_WINDOW_BYTES = 1024 * 1024;
const SESSION_WINDOW_BYTES = 16 * 1024 * 1024;
/** Node's 10 MB would reset streams once ten large uploads were waiting for a slow server. */
const SESSION_MEMORY_MB = 1024;
/** What HTTP/2 counts for each header, besides its name and value (RFC 9113, 6.5.2). */
const HEADER_OVERHEAD_BYTES = 32;
/** As many as `node:http` takes. Node's HTTP/2 would take only 128. */
const MAX_HEADERS = 2000;
const MAX_SETTING = 2 ** 32 - 1;

/** One HTTP/2 connection. It does not keep the process alive until `socket` is referenced. */
export class Session implements TapListener {
  readonly http2: ClientHttp2Session;
  /** From the server's GOAWAY: it has not processed the streams after this one. */
  lastStreamId = Infinity;
  /** For each stream in use: how many fields were in the header blocks that Node has yet to emit. */
  readonly fieldCounts = new Map<number | undefined, number[]>();
  /** Called if the server has broken the rules of the connection as a whole. */
  onProtocolError = (): void => this.destroy();
  private isDestroyed = false;

  constructor(
    readonly socket: Socket,
    { maxHeadersCount = MAX_HEADERS, maxResponseHeadersBytes }: PoolSettings,
  ) {
    // These leave room for the status, and for our own check to say which limit was passed.
    const maxHeaderListPairs = maxHeadersCount + 2;
    const maxHeaderListSize = maxResponseHeadersBytes + maxHeaderListPairs * HEADER_OVERHEAD_BYTES;
    const options = {
      createConnection: () => new FrameTap(socket, this),
      maxSessionMemory: SESSION_MEMORY_MB,
      maxHeaderListPairs: Math.min(maxHeaderListPairs, MAX_SETTING),
      // Otherwise space around a header's value makes its response malformed, as on Node 20.
      strictFieldWhitespaceValidation: false,
      settings: {
        enablePush: false,
        initialWindowSize: STREAM_WINDOW_BYTES,
        maxHeaderListSize: Math.min(maxHeaderListSize, MAX_SETTING),
      },
    };
    // The URL is never used: each request has its own scheme and authority.
    const http2 = (this.http2 = connect('http://localhost', options));
    outliveStreams(http2);
    // Errors reach the requests through their streams.
    http2.on('error', () => undefined);
    http2.on('goaway', (_code, lastStreamId: number) => (this.lastStreamId = lastStreamId));
    socket.unref();
  }

  /** Whether it takes new streams. */
  get isOpen(): boolean {
    return !this.isDestroyed && !this.http2.closed && !this.http2.destroyed;
  }

  /** Resolves once the server has sent its settings, which shows that it has let us in. */
  handshake(dialer: Dialer, signal: AbortSignal): Promise<void> {
    const { http2 } = this;
    return new Promise((resolve, reject) => {
      const settle = (): void => {
        signal.removeEventListener('abort', aborted);
        http2.off('error', broken).off('close', broken);
      };
      const fail = (error: Error): void => {
        settle();
        this.destroy();
        reject(error);
      };
      const aborted = (): void => fail(signal.reason as Error);
      const broken = (cause?: Error): void => {
        const problem = `the server did not answer in HTTP/2 (${cause?.message ?? 'it hung up'})`;
        fail((cause && dialer.refusal?.(cause)) ?? new Error(problem, { cause }));
      };
      http2.once('error', broken).once('close', broken);
      http2.once('remoteSettings', () => {
        if (http2.destroyed) return;
        settle();
        http2.setLocalWindowSize(SESSION_WINDOW_BYTES);
        resolve();
      });
      if (signal.aborted) aborted();
      else signal.addEventListener('abort', aborted);
    });
  }

  headersReceived(streamId: number, fields: number): void {
    this.fieldCounts.get(streamId)?.push(fields);
  }

  protocolFailed(): void {
    // The write that showed it comes from inside nghttp2.
    setImmediate(() => this.onProtocolError());
  }

  destroy(): void {
    if (this.isDestroyed) return;
    this.isDestroyed = true;
    // Streams emit their events from inside nghttp2, which must not be torn down under itself.
    setImmediate(() => {
      this.http2.destroy();
      // Node would wait for a server that reads no more to take what is still to be written.
      setImmediate(() => this.socket.destroy());
    });
  }
}
