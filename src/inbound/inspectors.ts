// Reads a connection's first bytes as the TLS and HTTP inspectors do, and consumes none of them.
// Each function gives undefined while more bytes could change its answer.

/** What a caller asks for in its TLS ClientHello. */
export interface ClientHello {
  /** It is in lower case, and empty if there is none. */
  readonly serverName: string;
  readonly protocols: readonly string[];
}

export const TLS_HANDSHAKE = 0x16;
const CLIENT_HELLO = 1;
const RECORD_HEADER_BYTES = 5;
const MESSAGE_HEADER_BYTES = 4;
/** A hello comes in a record or two, and each further one is walked again for every byte. */
const MAX_RECORDS = 64;
const SERVER_NAME = 0;
const ALPN = 16;
const HTTP2_PREFACE = 'PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n';
const MAX_REQUEST_LINE_BYTES = 64 * 1024;
const MAX_METHOD_BYTES = 64;
const LINE_FEED = 0x0a;
const START_OF_LINE = /^[\w!#$%&'*+.^`|~-]+(?: |$)/;
const REQUEST_LINE = /^\S+ +[^ ]+ +HTTP\/(\d\.\d)\r?\n$/;

/** Gives null for anything but a ClientHello, and throws for one that is over `maxBytes`. */
export function readClientHello(start: Buffer, maxBytes: number): ClientHello | null | undefined {
  const fragments: Buffer[] = [];
  let received = 0;
  let needed: number | undefined;
  for (let at = 0; needed === undefined || received < needed;) {
    if (at < start.length && start[at] !== TLS_HANDSHAKE) return null;
    if (at + 1 < start.length && start[at + 1] !== 3) return null;
    if (at + RECORD_HEADER_BYTES > start.length) return undefined;
    const end = at + RECORD_HEADER_BYTES + start.readUInt16BE(at + 3);
    if (end > maxBytes || fragments.length === MAX_RECORDS) {
      throw new Error(`its ClientHello is over ${maxBytes} bytes or ${MAX_RECORDS} records`);
    }
    if (end > start.length) return undefined;
    fragments.push(start.subarray(at + RECORD_HEADER_BYTES, end));
    received += end - at - RECORD_HEADER_BYTES;
    at = end;
    if (needed !== undefined || received < MESSAGE_HEADER_BYTES) continue;
    const header = Buffer.concat(fragments, MESSAGE_HEADER_BYTES);
    if (header[0] !== CLIENT_HELLO) return null;
    needed = MESSAGE_HEADER_BYTES + header.readUIntBE(1, 3);
  }
  try {
    return helloOf(new Vectors(Buffer.concat(fragments, needed).subarray(MESSAGE_HEADER_BYTES)));
  } catch {
    return null;
  }
}

/** RFC 8446, section 4.1.2. It throws where a length runs past the end. */
function helloOf(hello: Vectors): ClientHello {
  // The version and the random bytes come first, and then the session, ciphers and compressions.
  hello.take(34);
  for (const lengthBytes of [1, 2, 1]) hello.next(lengthBytes);
  let serverName = '';
  const protocols: string[] = [];
  const extensions = hello.isEmpty ? hello : hello.next(2);
  while (!extensions.isEmpty) {
    const type = extensions.take(2).readUInt16BE();
    const data = extensions.next(2);
    if (type !== SERVER_NAME && type !== ALPN) continue;
    const list = data.next(2);
    if (type === SERVER_NAME && list.take(1)[0] === 0) serverName = list.next(2).text.toLowerCase();
    while (type === ALPN && !list.isEmpty) protocols.push(list.next(1).text);
  }
  return { serverName, protocols };
}

/** TLS writes each vector as its length and then its bytes. */
class Vectors {
  constructor(private rest: Buffer) {}

  get isEmpty(): boolean {
    return this.rest.length === 0;
  }

  get text(): string {
    return this.rest.toString('latin1');
  }

  take(length: number): Buffer {
    if (length > this.rest.length) throw new RangeError('It is cut short');
    const taken = this.rest.subarray(0, length);
    this.rest = this.rest.subarray(length);
    return taken;
  }

  next(lengthBytes: number): Vectors {
    return new Vectors(this.take(this.take(lengthBytes).readUIntBE(0, lengthBytes)));
  }
}

/**
 * Gives the name by which a filter chain matches the version of HTTP, or null for another protocol.
 * The first `seen` bytes have been shown before. It throws for a request line that has no end.
 */
export function readHttpVersion(start: Buffer, seen = 0): string | null | undefined {
  const first = start.toString('latin1', 0, MAX_METHOD_BYTES);
  if (first.startsWith(HTTP2_PREFACE)) return 'h2c';
  if (HTTP2_PREFACE.startsWith(first)) return undefined;
  if (!START_OF_LINE.test(first) || (first.length === MAX_METHOD_BYTES && !first.includes(' '))) {
    return null;
  }
  const end = start.indexOf(LINE_FEED, seen > HTTP2_PREFACE.length ? seen : 0);
  if ((end < 0 ? start.length : end) > MAX_REQUEST_LINE_BYTES) {
    throw new Error(`its request line is over ${MAX_REQUEST_LINE_BYTES} bytes`);
  }
  if (end < 0) return undefined;
  const version = REQUEST_LINE.exec(start.toString('latin1', 0, end + 1))?.[1];
  if (version === undefined) return null;
  return version === '1.1' ? 'http/1.1' : 'http/1.0';
}
