import type { Socket } from 'node:net';

export type Protocol = 'tls' | 'http1' | 'http2';

const TLS_HANDSHAKE = 0x16;
const HTTP2_PREFACE = Buffer.from('PRI * HTTP/2.0');

function protocolOf(start: Buffer): Protocol | undefined {
  if (start[0] === TLS_HANDSHAKE) return 'tls';
  const length = Math.min(start.length, HTTP2_PREFACE.length);
  if (HTTP2_PREFACE.compare(start, 0, length, 0, length) !== 0) return 'http1';
  return length === HTTP2_PREFACE.length ? 'http2' : undefined;
}

/**
 * Looks at a socket's first bytes, and leaves them to be read. Closes one that ends before that.
 */
export function detect(socket: Socket, done: (protocol: Protocol) => void): void {
  let start: Buffer = Buffer.alloc(0);
  const ended = (): void => void socket.destroy();
  const read = (): void => {
    const more = socket.read() as Buffer | null;
    if (!more) return;
    start = Buffer.concat([start, more]);
    const protocol = protocolOf(start);
    if (!protocol) return;
    socket.off('readable', read).off('end', ended).unshift(start);
    // What takes the socket over takes its handle too, which must not be in the middle of a read.
    setImmediate(() => {
      if (!socket.destroyed) done(protocol);
    });
  };
  socket.on('readable', read).on('end', ended);
}
