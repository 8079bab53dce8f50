// Asks an HTTP proxy to carry a connection (RFC 9110, section 9.3.6).
import { once } from 'node:events';
import type { Socket } from 'node:net';
import { quote } from '../../util/text';

const MAX_HEAD_BYTES = 16 * 1024;
const END_OF_HEAD = '\r\n\r\n';

/** Resolves when `socket` leads to `authority`, with any of its bytes still unread. It ends the socket if it fails. */
export async function openTunnel(
  socket: Socket,
  authority: string,
  signal: AbortSignal,
): Promise<void> {
  socket.write(`CONNECT ${authority} HTTP/1.1\r\nhost: ${authority}${END_OF_HEAD}`);
  try {
    const [line = ''] = (await readHead(socket, signal)).split('\r\n');
    if (/^HTTP\/1\.[01] 2\d\d\b/.test(line)) return;
    throw new Error(`it answered a CONNECT to ${authority} with ${quote(line)}`);
  } catch (error) {
    socket.destroy();
    throw signal.aborted ? signal.reason : error;
  }
}

async function readHead(socket: Socket, signal: AbortSignal): Promise<string> {
  let bytes = Buffer.alloc(0);
  while (bytes.length <= MAX_HEAD_BYTES) {
    await once(socket, 'readable', { signal });
    const chunk = socket.read() as Buffer | null;
    if (!chunk) throw new Error('it closed the connection before it had answered a CONNECT');
    bytes = Buffer.concat([bytes, chunk]);
    const end = bytes.indexOf(END_OF_HEAD);
    if (end < 0) continue;
    socket.unshift(bytes.subarray(end + END_OF_HEAD.length));
    return bytes.toString('latin1', 0, end);
  }
  throw new Error(`its answer to a CONNECT is over ${MAX_HEAD_BYTES} bytes`);
}
