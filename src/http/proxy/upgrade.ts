// Requests that ask for an upgrade, which Node hands over with a bare socket.
import {
  type IncomingMessage,
  ServerResponse,
  validateHeaderName,
  validateHeaderValue,
} from 'node:http';
import type { Socket } from 'node:net';
import type { HeaderList } from '../headers';
import { serverOf } from './body';

const MAX_EARLY_BYTES = 64 * 1024;
/** How many Node keeps by default. */
const MAX_HEADERS = 1000;

const returned = new WeakSet<Socket>();

/** Node gives an upgrade no response object, but most that are refused need an ordinary answer. */
export function responseOn(req: IncomingMessage, socket: Socket): ServerResponse | undefined {
  const res = new ServerResponse(req);
  res.shouldKeepAlive = false;
  try {
    res.assignSocket(socket);
  } catch {
    // It was pipelined behind a request that is still being answered.
    return undefined;
  }
  return res;
}

/** Does for the response what its server would have done. */
export function attend(res: ServerResponse, socket: Socket): void {
  socket.on('drain', () => res.emit('drain'));
  // Once upgraded, the socket is no longer the response's, and may stay half open.
  socket.once('end', () => res.socket?.destroy());
  res.once('finish', () => socket.destroySoon());
}

/**
 * Reads what a caller sends before its upgrade is answered, since its leaving would go unnoticed
 * behind unread bytes. Returns a function that stops, and gives `head` with all that followed.
 */
export function readEarly(socket: Socket, head: Buffer): () => Buffer {
  const chunks = [head];
  let size = 0;
  const keep = (chunk: Buffer): void => {
    chunks.push(chunk);
    if ((size += chunk.length) > MAX_EARLY_BYTES) socket.pause();
  };
  socket.on('data', keep);
  return () => {
    socket.off('data', keep).pause();
    return Buffer.concat(chunks.splice(0));
  };
}

/**
 * Gives the connection back to its server, with the request as it would be had it asked for no
 * upgrade. Node has stopped parsing it, body and all.
 */
export function declineUpgrade(req: IncomingMessage, socket: Socket, head: Buffer): void {
  const server = serverOf(socket);
  if (!server) return void socket.destroy();
  const { rawHeaders: raw } = req;
  const fields = raw.filter((_, i) => raw[i - (i % 2)]?.toLowerCase() !== 'upgrade');
  // Each return leaves listeners on the socket, so the second is its last. So is one whose headers
  // Node may have cut short, since a body that lost its length would be read as the next request.
  const mayBeCut = raw.length / 2 >= (server.maxHeadersCount || MAX_HEADERS);
  if (mayBeCut || returned.has(socket)) fields.unshift('connection', 'close');
  returned.add(socket);
  const text = headOf(`${req.method} ${req.url} HTTP/${req.httpVersion}`, fields);
  socket.unshift(Buffer.concat([text, head]));
  server.emit('encrypted' in socket ? 'secureConnection' : 'connection', socket);
}

/** Throws if a header is not valid. */
export function switchingProtocols({ flat }: HeaderList): Buffer {
  flat.forEach((text, i) =>
    i % 2 ? validateHeaderValue('value', text) : validateHeaderName(text),
  );
  return headOf('HTTP/1.1 101 Switching Protocols', flat);
}

function headOf(line: string, flat: readonly string[]): Buffer {
  const fields = flat.map((text, i) => (i % 2 ? `${text}\r\n` : `${text}: `)).join('');
  return Buffer.from(`${line}\r\n${fields}\r\n`, 'latin1');
}
