import { type ClientHttp2Session, connect } from 'node:http2';
import type { Socket } from 'node:net';
import type { Dialer } from '../dialer';
import { MAX_HEADER_BYTES } from '../http1';

const STREAM_WINDOW_BYTES = 1024 * 1024;
const SESSION_WINDOW_BYTES = 16 * 1024 * 1024;
/** Node's 10 MB would reset streams once ten large uploads were waiting for a slow server. */
const SESSION_MEMORY_MB = 1024;

/** Resolves once the server has sent its settings, which shows that it has let us in. */
export function openSession(
  socket: Socket,
  dialer: Dialer,
  signal: AbortSignal,
): Promise<ClientHttp2Session> {
  return new Promise((resolve, reject) => {
    // The URL is never used: each request has its own scheme and authority.
    const session = connect('http://localhost', {
      createConnection: () => socket,
      maxSessionMemory: SESSION_MEMORY_MB,
      settings: {
        enablePush: false,
        initialWindowSize: STREAM_WINDOW_BYTES,
        maxHeaderListSize: MAX_HEADER_BYTES,
      },
    });
    const settle = (): void => {
      signal.removeEventListener('abort', aborted);
      session.off('error', broken).off('close', broken);
    };
    const fail = (error: Error): void => {
      settle();
      session.destroy();
      socket.destroy();
      reject(error);
    };
    const aborted = (): void => fail(signal.reason as Error);
    const broken = (cause?: Error): void => {
      const problem = `the server did not answer in HTTP/2 (${cause?.message ?? 'it hung up'})`;
      fail((cause && dialer.refusal?.(cause)) ?? new Error(problem, { cause }));
    };
    // Later errors reach the requests through their streams.
    session.on('error', () => undefined);
    // Node only half-closes it, and says nothing of the session's end until the rest has closed.
    socket.once('finish', () => socket.destroy());
    socket.on('error', () => socket.destroy());
    session.once('error', broken).once('close', broken);
    session.once('remoteSettings', () => {
      if (session.destroyed) return;
      settle();
      session.setLocalWindowSize(SESSION_WINDOW_BYTES);
      resolve(session);
    });
    session.unref();
    if (signal.aborted) aborted();
    else signal.addEventListener('abort', aborted);
  });
}
