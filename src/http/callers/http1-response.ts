import { STATUS_CODES } from 'node:http';
import { type HeaderList, respelt } from '../../routing/http-headers';
import { NOT_IN_VALUE, TOKEN } from '../../util/protocol';
import { quote } from '../../util/text';
import { frameBody, hasNoBody } from '../framing';
import type { RequestHead } from './http1-parser';

/** A smaller piece of a body costs less to copy in among its neighbours than to deliver apart. */
const MAX_JOINED_BYTES = 2048;

/** Turns one response into HTTP/1.1 bytes. Its methods throw if the response cannot be passed on. */
export class ResponseEncoder {
  isEnded = false;
  /** How much of the body waits to be taken. */
  waitingBytes = 0;
  /** Whether the connection ends with this response. It may be set until the head is taken. */
  closes: boolean;
  private interim = '';
  /** It lacks the `connection` header and the empty line, until it is taken. */
  private head = '';
  private pieces: Buffer[] = [];
  /** It follows `pieces`, and has a character for each byte. */
  private text = '';
  private isChunked = false;
  private isEmpty = false;
  /** How many of the bytes that `content-length` has promised are still to come. */
  private remaining: number | undefined = undefined;

  constructor(
    private readonly request: RequestHead,
    keepsAlive: boolean,
  ) {
    this.closes = !keepsAlive;
  }

  /** HTTP/1.0 has no interim responses (RFC 9110, section 15.2). */
  inform(status: number, headers: HeaderList): void {
    if (this.request.isHttp10) return;
    const text = `${statusLine(status)}${fieldLines(headers)}\r\n`;
    this.interim += text;
    this.waitingBytes += text.length;
  }

  start(status: number, headers: HeaderList, statusText?: string): void {
    const { method, isHttp10 } = this.request;
    this.isEmpty = hasNoBody(method, status);
    const isChunkable = !this.isEmpty && !isHttp10;
    this.remaining = frameBody(status, headers, this.isEmpty, isChunkable);
    const isSized = headers.get('content-length') !== undefined;
    this.isChunked = isChunkable && !isSized;
    if (this.isChunked) headers.add('transfer-encoding', 'chunked');
    else if (!isSized && !this.isEmpty) this.closes = true;
    const head = statusLine(status, statusText) + fieldLines(headers);
    this.head = headers.spellings ? respelt(head, headers.spellings) : head;
  }

  write(chunk: Buffer): void {
    const { length } = chunk;
    if (length === 0 || this.isEmpty) return;
    if (this.remaining !== undefined && (this.remaining -= length) < 0) {
      throw new Error('its body is longer than its content-length');
    }
    this.waitingBytes += length;
    if (this.isChunked) this.text += `${length.toString(16)}\r\n`;
    if (length <= MAX_JOINED_BYTES) this.text += chunk.toString('latin1');
    else this.seal().push(chunk);
    if (this.isChunked) this.text += '\r\n';
  }

  end(trailers: HeaderList | undefined): void {
    if (this.remaining) throw new Error('its body is shorter than its content-length');
    if (this.isChunked) this.text += `0\r\n${trailers ? fieldLines(trailers) : ''}\r\n`;
    this.isEnded = true;
  }

  /** Gives the bytes that are ready. Those that would make it look whole wait until it has ended well. */
  take(): Buffer[] {
    const isHeld = this.remaining === 0 && !this.isEnded;
    let before = this.interim;
    this.interim = '';
    this.waitingBytes = 0;
    if (isHeld) return before ? [Buffer.from(before, 'latin1')] : [];
    if (this.head) before += `${this.head}${this.connectionLine()}\r\n`;
    this.head = '';
    if (this.pieces.length === 0) this.text = before + this.text;
    else if (before) this.pieces.unshift(Buffer.from(before, 'latin1'));
    const pieces = this.seal();
    this.pieces = [];
    return pieces;
  }

  private seal(): Buffer[] {
    if (this.text) this.pieces.push(Buffer.from(this.text, 'latin1'));
    this.text = '';
    return this.pieces;
  }

  private connectionLine(): string {
    if (!this.closes) return this.request.isHttp10 ? 'connection: keep-alive\r\n' : '';
    // After this header, some versions of undici take a reset for the end of a chunked body.
    return this.isChunked && !this.isEnded ? '' : 'connection: close\r\n';
  }
}

function statusLine(status: number, given?: string): string {
  const text = given && !NOT_IN_VALUE.test(given) ? given : (STATUS_CODES[status] ?? '');
  return `HTTP/1.1 ${status} ${text}\r\n`;
}

/** A filter may have set any text at all. */
function fieldLines({ flat }: HeaderList): string {
  let lines = '';
  for (let i = 0; i < flat.length; i += 2) {
    const name = flat[i] as string;
    const value = flat[i + 1] as string;
    if (!TOKEN.test(name) || NOT_IN_VALUE.test(value)) {
      throw new Error(`its header ${quote(name)} is not valid`);
    }
    lines += `${name}: ${value}\r\n`;
  }
  return lines;
}
