// Writes one response to a caller, so that it arrives unchanged or is seen to be broken.
import {
  type IncomingMessage,
  type ServerResponse,
  STATUS_CODES,
  validateHeaderName,
  validateHeaderValue,
} from 'node:http';
import { Socket } from 'node:net';
import { TLSSocket } from 'node:tls';
import type { LocalReplies } from '../../resources/model/http-settings';
import { headerLines, HeaderList, withCapitals } from '../../routing/http-headers';
import type { Failure } from '../../routing/http-response';
import { NOT_IN_VALUE } from '../../util/protocol';
import { flagOf, type LocalResponse, mapLocalReply } from '../../routing/local-response';
import { frameBody, hasNoBody } from '../framing';

/** The most that is held for a caller who could not be told that a response was cut. */
const MAX_HELD_BYTES = 16 * 1024 * 1024;

interface Head {
  readonly status: number;
  readonly headers: HeaderList;
  readonly statusText: string | undefined;
}

/** Its methods throw if the response cannot be passed on. */
export class ResponseWriter {
  /** Whether the names of headers are written with capitals. */
  capitalizes = false;
  /** It waits for this turn's bytes, so that a response that is bad from the start can be a 502. */
  private head: Head | undefined;
  private flushing: NodeJS.Immediate | undefined;
  /** How many of the bytes that `content-length` has promised are still to come. */
  private remaining: number | undefined;
  private held: Buffer[] | undefined;
  private heldBytes = 0;

  constructor(
    private readonly req: IncomingMessage,
    private readonly res: ServerResponse,
    private readonly onError: (cause: unknown) => void,
  ) {}

  /** HTTP/1.0 has no interim responses (RFC 9110, section 15.2). */
  inform(status: number, headers: HeaderList): void {
    const { socket } = this.res;
    if (this.req.httpVersionMinor === 0 || !socket || socket.writableNeedDrain) return;
    validate(headers);
    // Node's own `writeEarlyHints` takes only some values of `link`, and only one line of a header.
    const statusLine = `HTTP/1.1 ${status} ${STATUS_CODES[status] ?? ''}\r\n`;
    socket.write(`${statusLine}${headerLines(headers.flat)}\r\n`, 'latin1');
  }

  start(status: number, headers: HeaderList, statusText?: string): void {
    const { req, res } = this;
    const isEmpty = hasNoBody(req.method, status);
    const isChunkable = !isEmpty && res.useChunkedEncodingByDefault;
    this.remaining = frameBody(status, headers, isEmpty, isChunkable);
    this.head = { status, headers, statusText };
    if (isEmpty) return;
    if (this.remaining === undefined && !isChunkable) this.delimitByClosing();
    // A stream of events may say nothing for a long time. A backend's socket that is closed for bad
    // bytes says so after this turn's immediates, hence the second.
    if (!this.held) this.flushing = setImmediate(this.flushSoon);
  }

  /** Gives false if no more should be written until the response emits `drain`. */
  write(chunk: Buffer): boolean {
    if (this.remaining !== undefined && (this.remaining -= chunk.length) < 0) {
      throw new Error('its body is longer than its headers say');
    }
    if (chunk.length === 0) return true;
    if (!this.held) {
      this.writeHead();
      return this.res.write(chunk);
    }
    if ((this.heldBytes += chunk.length) > MAX_HELD_BYTES) {
      throw new Error(
        `it has no length and is over ${MAX_HELD_BYTES} bytes, which is the limit for HTTP/1.0 on a socket that is not TCP`,
      );
    }
    this.held.push(chunk);
    return true;
  }

  end(trailers?: HeaderList): void {
    const { res, held } = this;
    if (this.remaining) throw new Error('its body is shorter than its content-length');
    if (trailers) res.addTrailers(trailers.pairs());
    if (held) this.head?.headers.add('content-length', String(this.heldBytes));
    this.writeHead();
    res.end(held && Buffer.concat(held));
  }

  /** Forgets whatever has not been sent. */
  discard(): void {
    clearImmediate(this.flushing);
    this.head = this.held = undefined;
  }

  /** Ending the connection cleanly would pass part of a response off as the whole. */
  readonly cut = (): void => {
    const { req, res } = this;
    if (res.writableEnded) return;
    // Node cannot reset a socket that it has begun to shut down.
    if (req.httpVersionMinor === 0 && req.socket.writable) tcpOf(req.socket)?.resetAndDestroy();
    res.destroy();
  };

  /** To a caller that speaks HTTP/1.0, only a reset can tell a cut response from a whole one. */
  private delimitByClosing(): void {
    const { socket } = this.req;
    // Node closes a connection cleanly as soon as the caller has closed its own half.
    if (tcpOf(socket)) socket.prependOnceListener('end', this.cut);
    else this.held = [];
  }

  private readonly flushSoon = (): void => {
    this.flushing = setImmediate(() => this.flush());
  };

  private flush(): void {
    try {
      this.writeHead();
      // `flushHeaders` would write them as UTF-8.
      this.res.write('', 'latin1');
    } catch (cause) {
      this.onError(cause);
    }
  }

  private writeHead(): void {
    const { res, head } = this;
    if (!head) return;
    this.head = undefined;
    clearImmediate(this.flushing);
    const { status, headers, statusText: given } = head;
    const text = given && !NOT_IN_VALUE.test(given) ? given : (STATUS_CODES[status] ?? 'unknown');
    const flat = this.capitalizes ? headers.flat.map(capitalizeName) : headers.flat;
    if (res.getHeaderNames().length === 0) return void res.writeHead(status, text, flat);
    // Those of a response that turns out to be bad must not stay for the 502.
    validate(headers);
    // A length that middleware has set is not that of this body.
    if (res.hasHeader('content-length')) res.removeHeader('content-length');
    // Once middleware has set a header, some versions of Node keep only the last of a repeated one.
    for (const [name] of headers.pairs()) {
      if (name !== 'set-cookie' && name !== 'vary') res.removeHeader(name);
    }
    for (let i = 0; i < flat.length; i += 2)
      res.appendHeader(flat[i] as string, flat[i + 1] as string);
    res.writeHead(status, text);
  }
}

/** The socket that can be reset, if there is one. Under TLS it is the one beneath. */
function tcpOf(socket: Socket): Socket | undefined {
  const tcp = socket instanceof TLSSocket ? (socket as { _parent?: unknown })._parent : socket;
  const isPlain = tcp instanceof Socket && !(tcp instanceof TLSSocket);
  return isPlain && tcp.localPort ? tcp : undefined;
}

const capitalizeName = (text: string, position: number): string =>
  position % 2 ? text : withCapitals(text);

function validate(headers: HeaderList): void {
  for (const [name, value] of headers.pairs()) {
    validateHeaderName(name);
    validateHeaderValue(name, value);
  }
}

/** Makes the response to a request that has failed. It tells the status alone, and never the cause. */
export function answerTo(
  failure: Failure,
  req: IncomingMessage,
  localReplies: LocalReplies | undefined,
): LocalResponse {
  const { error, status, headers = new HeaderList() } = failure;
  const isSilent = (error.stage === 'route' && status !== 431) || error.stage === 'resource';
  const text = isSilent ? '' : (STATUS_CODES[status] ?? '');
  const plain = { status, headers, body: Buffer.from(text) };
  if (text) headers.set('content-type', 'text/plain');
  const header = (name: string): string | undefined => headerOf(req, name);
  const answer = localReplies
    ? mapLocalReply(localReplies, plain, { header }, flagOf(failure))
    : plain;
  const { length } = answer.body;
  if (length > 0 && !headers.get('content-type')) headers.set('content-type', 'text/plain');
  if (length > 0 || req.method !== 'HEAD') headers.set('content-length', String(length));
  return hasNoBody(req.method, answer.status) ? { ...answer, body: Buffer.alloc(0) } : answer;
}

/** Gives a header as it was sent, since a request may fail before it has been read. */
function headerOf({ method, url, headers }: IncomingMessage, name: string): string | undefined {
  if (name === ':method') return method;
  if (name === ':path') return url;
  return headers[name === ':authority' ? 'host' : name]?.toString();
}
