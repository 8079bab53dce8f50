// Requests that ask for an upgrade, which Node hands over with a bare socket.
import { type IncomingMessage, type RequestListener, type Server, ServerResponse } from 'node:http';
import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { watchIdle } from '../../inbound/connection';
import { hasBody } from '../../inbound/request';
import { tokensOf } from '../../routing/hop-by-hop';
import { headerLines } from '../../routing/http-headers';
import type { Clock } from '../../util/clock';
import { mayHaveLostHeaders, serverOf } from './incoming';

const MAX_EARLY_BYTES = 64 * 1024;
/** Before version 26, Node stops parsing at the end of such a request's headers. */
const PARSES_BODY = Number.parseInt(process.versions.node) >= 26;

/** What the last request on a connection asked for. */
export interface Offer {
  readonly protocol: string;
  /**
   * Takes the connection over, and gives what the caller has sent since its request. It is unset
   * if the request has a body.
   */
  readonly accept?: () => Buffer;
}

const offers = new WeakMap<Socket, Offer>();
const received = new WeakSet<IncomingMessage>();
const returned = new WeakSet<Socket>();

/** An offer is withdrawn if middleware has removed its header. */
export function offerOf({ socket, headers }: IncomingMessage): Offer | undefined {
  const offer = offers.get(socket);
  return offer?.accept && headers.upgrade === undefined ? undefined : offer;
}

/**
 * Gives the request to its server's `request` listeners, like any other, so that it reaches a
 * gateway only if the application's middleware lets it. `handle` takes it if there are none.
 */
export function receiveUpgrade(
  req: IncomingMessage,
  stream: Duplex,
  head: Buffer,
  handle: RequestListener,
): void {
  // Each gateway of one server may be listening.
  if (received.has(req)) return;
  received.add(req);
  // From Node 26, `stream` only stands in for the socket while a body is arriving.
  const { socket } = req;
  for (const each of new Set([stream, socket])) each.on('error', ignore);
  const listeners = serverOf(socket)?.listenerCount('upgrade') ?? 0;
  if (listeners < 2 || hasBody(req)) return serve(req, head, handle);
  // Another listener, such as that of a WebSocket server, may answer it or start to read.
  process.nextTick(() => {
    if (socket.writable && socket.listenerCount('data') === 0) serve(req, head, handle);
  });
}

function serve(req: IncomingMessage, head: Buffer, handle: RequestListener): void {
  const { socket, headers } = req;
  const server = serverOf(socket);
  const res = responseOn(req);
  if (!server || !res) return void socket.destroy();

  const protocol = headers.upgrade ?? '';
  // Clients offer h2c on ordinary requests. A tunnel for it would carry requests that no rule sees.
  // An offer in HTTP/1.0 must be ignored (RFC 9110, section 7.8).
  const isDeclined = tokensOf(protocol).includes('h2c') || req.httpVersionMinor === 0;
  const carriesBody = hasBody(req);
  if (carriesBody && !isDeclined) offers.set(socket, { protocol });
  if (carriesBody ? !PARSES_BODY : isDeclined) {
    res.detachSocket(socket);
    return returnToServer(req, server, head);
  }

  // The rest is what the server would have done for a response of its own.
  const onEnd = (): void => void socket.destroy();
  const onFinish = (): void => socket.destroySoon();
  socket.on('drain', () => res.emit('drain')).once('end', onEnd);
  res.once('finish', onFinish);
  if (!carriesBody) {
    const stopReading = readEarly(socket, head);
    const accept = (): Buffer => {
      // A tunnel outlives the response, and may stay half open.
      socket.off('end', onEnd);
      res.off('finish', onFinish);
      return stopReading();
    };
    offers.set(socket, { protocol, accept });
  } else if (headers.expect !== undefined) {
    if (server.emit('checkContinue', req, res)) return;
    res.writeContinue();
  }
  if (!server.emit('request', req, res)) handle(req, res);
}

const ignore = (): void => undefined;

/** Gives undefined if the request was pipelined behind one that is still being answered. */
function responseOn(req: IncomingMessage): ServerResponse | undefined {
  const res = new ServerResponse(req);
  res.shouldKeepAlive = false;
  try {
    res.assignSocket(req.socket);
  } catch {
    return undefined;
  }
  return res;
}

/**
 * Reads what a caller sends before its upgrade is answered, since its leaving would go unnoticed
 * behind unread bytes. Returns a function that stops, and gives `head` with all that followed.
 */
function readEarly(socket: Socket, head: Buffer): () => Buffer {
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

/** Has the server parse the request again, as it would be had it asked for no upgrade. */
function returnToServer(req: IncomingMessage, server: Server, head: Buffer): void {
  const { rawHeaders: raw, socket } = req;
  // A body that has lost its length would be read as the next request.
  if (mayHaveLostHeaders(req)) {
    socket.write('HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n\r\n');
    return socket.destroySoon();
  }
  const fields = raw.filter((_, i) => raw[i - (i % 2)]?.toLowerCase() !== 'upgrade');
  // Each return leaves listeners on the socket, so the second is its last.
  if (returned.has(socket) || offers.has(socket)) fields.unshift('connection', 'close');
  returned.add(socket);
  const text = `${req.method} ${req.url} HTTP/${req.httpVersion}\r\n${headerLines(fields)}\r\n`;
  socket.unshift(Buffer.concat([Buffer.from(text, 'latin1'), head]));
  server.emit('encrypted' in socket ? 'secureConnection' : 'connection', socket);
}

/** Joins two connections until either closes, or neither has sent anything for `idleMs`. */
export function splice(caller: Duplex, backend: Duplex, idleMs: number, clock: Clock): void {
  const destroy = (): void => [caller, backend].forEach(each => each.destroy());
  const timer = idleMs > 0 ? watchIdle(clock, idleMs, destroy) : undefined;
  const join = (from: Duplex, to: Duplex): void => {
    const onClose = (): void => {
      // What was sent before a clean end is still delivered.
      if (from.readableEnded && !to.writableFinished) to.once('finish', () => to.destroy());
      else to.destroy();
      if (to.destroyed) timer?.cancel();
    };
    from.on('error', () => to.destroy()).once('close', onClose);
    from.on('data', () => timer?.touch()).pipe(to);
    if (from.destroyed) onClose();
  };
  join(caller, backend);
  join(backend, caller);
}
