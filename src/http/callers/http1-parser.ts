// Reads HTTP/1.x requests (RFC 9112). Node's parser comes only with a server, which announces each
// request to tracers as one that the process is serving, and which refuses methods that it does not know.
import { HeaderList } from '../../routing/http-headers';
import type { Chunk } from '../../upstream/mesh-socket';
import { XdsError } from '../../util/errors';
import { NOT_IN_VALUE, TOKEN } from '../../util/protocol';
import { quote } from '../../util/text';

/** The limit on a request's head, on its trailers, and on the line before a chunk. */
const MAX_TEXT_BYTES = 1024 * 1024;
/** A large write is given out in pieces, so that only a little of it is copied at a time. */
export const MAX_PIECE_BYTES = 64 * 1024;

const REQUEST_LINE = /^([\w!#$%&'*+.^`|~-]+) ([!-~\x80-\xff]+) HTTP\/1\.([01])$/;
/** Other protocols may never send a line break, so they are told by their first byte. */
const REQUEST_START = /^[\w!#$%&'*+.^`|~\r-]/;
const CHUNK_LINE = /^0*([\da-f]{1,13})[\t ]*(?:;[\t -~\x80-\xff]*)?$/i;
const LENGTH = /^\d{1,15}$/;
const NOT_HTTP = 'does not begin with an HTTP/1.0 or HTTP/1.1 request line';
const EMPTY = Buffer.alloc(0);
const LF = 0x0a;

export interface RequestHead {
  readonly method: string;
  readonly target: string;
  readonly isHttp10: boolean;
  readonly headers: HeaderList;
  /** The size of its body, which is NaN if that is chunked. */
  length: number;
}

/**
 * It reads only as far as it is asked to, which is how back-pressure reaches the writer. Its methods
 * throw an XdsError for a malformed request, after which it must not be used.
 */
export class RequestParser {
  /** The names and values of the last request's trailers, once its body has ended. */
  trailers: string[] = [];
  private state: 'head' | 'sized' | 'chunk size' | 'chunk' | 'trailers' = 'head';
  private chunks: readonly Chunk[] = [];
  private position = 0;
  private bytes: Buffer = EMPTY;
  private offset = 0;
  /** The start of a line that has not ended yet. */
  private partial = '';
  private textBytes = 0;
  private head: RequestHead | undefined = undefined;
  /** How much is to come of a sized body, or of a chunk. */
  private remaining = 0;

  /** Whether all that it was given has been read. */
  get isEmpty(): boolean {
    while (this.offset === this.bytes.length) {
      const next = this.chunks[this.position];
      this.offset = 0;
      if (!next) {
        this.chunks = [];
        this.bytes = EMPTY;
        return true;
      }
      this.position++;
      const { chunk, encoding } = next;
      if (typeof chunk !== 'string') this.bytes = chunk;
      else this.bytes = chunk ? Buffer.from(chunk, encoding) : EMPTY;
    }
    return false;
  }

  get isMidRequest(): boolean {
    return this.state !== 'head' || this.head !== undefined || this.partial !== '';
  }

  /** It must be empty. */
  feed(chunks: readonly Chunk[]): void {
    this.chunks = chunks;
    this.position = 0;
  }

  /** Gives undefined if it needs more. Unless the head's `length` is zero, `readBody` comes next. */
  readHead(): RequestHead | undefined {
    for (let line; (line = this.readLine()) !== undefined;) {
      const { head } = this;
      if (!head) {
        if (line) this.head = parseRequestLine(line);
      } else if (line) {
        addField(head.headers, line);
      } else {
        this.head = undefined;
        this.remaining = head.length = lengthOf(head);
        this.enter(head.length > 0 ? 'sized' : head.length === 0 ? 'head' : 'chunk size');
        if (this.trailers.length > 0) this.trailers = [];
        return head;
      }
    }
    if (!this.head && this.partial && !REQUEST_START.test(this.partial)) throw invalid(NOT_HTTP);
    return undefined;
  }

  /** Gives a view of what was written, or undefined if it needs more. */
  readBody(): Buffer | 'end' | undefined {
    while (this.state !== 'head') {
      if (this.remaining > 0) return this.isEmpty ? undefined : this.readPiece();
      const line = this.readLine();
      if (line === undefined) return undefined;
      if (this.state === 'chunk size') {
        const size = CHUNK_LINE.exec(line)?.[1];
        if (size === undefined) throw invalid('has a chunk whose size is not valid');
        this.remaining = Number.parseInt(size, 16);
        this.enter(this.remaining > 0 ? 'chunk' : 'trailers');
      } else if (this.state === 'chunk') {
        if (line) throw invalid('has a chunk that is longer than its size');
        this.enter('chunk size');
      } else if (line) {
        addField(new HeaderList(this.trailers), line);
      } else {
        this.enter('head');
      }
    }
    return 'end';
  }

  /** Gives up what it has not read, once the connection speaks another protocol. */
  takeRest(): Chunk[] {
    if (this.isEmpty) return [];
    const first: Chunk = { chunk: this.bytes.subarray(this.offset), encoding: 'latin1' };
    return [first, ...this.chunks.slice(this.position)];
  }

  private enter(state: RequestParser['state']): void {
    this.state = state;
    this.textBytes = 0;
  }

  private readPiece(): Buffer {
    const { bytes, offset } = this;
    const size = Math.min(this.remaining, bytes.length - offset, MAX_PIECE_BYTES);
    this.offset += size;
    this.remaining -= size;
    if (this.remaining === 0 && this.state === 'sized') this.enter('head');
    return bytes.subarray(offset, this.offset);
  }

  private readLine(): string | undefined {
    while (!this.isEmpty) {
      const { bytes, offset } = this;
      const end = bytes.indexOf(LF, offset);
      this.offset = end < 0 ? bytes.length : end + 1;
      if ((this.textBytes += this.offset - offset) > MAX_TEXT_BYTES) {
        throw invalid(`has over ${MAX_TEXT_BYTES} bytes of headers, trailers or chunk extensions`);
      }
      const text = this.partial + bytes.toString('latin1', offset, end < 0 ? bytes.length : end);
      this.partial = end < 0 ? text : '';
      if (end < 0) continue;
      if (text.endsWith('\r')) return text.slice(0, -1);
      // A head is written afresh for the endpoint, so a bare LF there cannot mislead anyone.
      if (this.state === 'head') return text;
      throw invalid('has a line in its chunked body that does not end with CRLF');
    }
    return undefined;
  }
}

/** `problem` completes a sentence about a request. It quotes no value, which may be a token. */
export function invalid(problem: string): XdsError {
  return new XdsError('REQUEST_INVALID', `The request ${problem}`);
}

function parseRequestLine(line: string): RequestHead {
  const match = REQUEST_LINE.exec(line);
  if (!match) throw invalid(NOT_HTTP);
  const method = match[1] as string;
  const target = match[2] as string;
  return { method, target, isHttp10: match[3] === '0', headers: new HeaderList(), length: 0 };
}

function addField(fields: HeaderList, line: string): void {
  const colon = line.indexOf(':');
  const name = line.slice(0, colon);
  if (colon < 0 || !TOKEN.test(name)) throw invalid('has a header whose name is not valid');
  // `trim` would also take the byte 0xa0, which ends some characters in UTF-8.
  let start = colon + 1;
  let end = line.length;
  while (isBlank(line[start])) start++;
  while (end > start && isBlank(line[end - 1])) end--;
  const value = line.slice(start, end);
  if (NOT_IN_VALUE.test(value)) throw invalid(`has a control character in ${quote(name)}`);
  fields.add(fields.nameOf(name), value);
}

const isBlank = (character: string | undefined): boolean => character === ' ' || character === '\t';

function lengthOf({ headers, isHttp10 }: RequestHead): number {
  const coding = headers.get('transfer-encoding');
  const length = headers.get('content-length');
  if (coding === undefined) {
    if (length === undefined) return 0;
    if (LENGTH.test(length)) return Number(length);
    throw invalid('has a content-length that is not one number');
  }
  if (length !== undefined) throw invalid('has both a content-length and a transfer-encoding');
  if (isHttp10) throw invalid('has a transfer-encoding, which HTTP/1.0 lacks');
  if (coding.toLowerCase() === 'chunked') return NaN;
  throw invalid(`has the transfer encoding ${quote(coding)}`);
}
