// Between HTTP/2's form of a request or response, and undici's.
import { createHash } from 'node:crypto';
import { CONNECTION_HEADERS, HeaderList } from '../../../routing/http-headers';
import { bytesOf } from '../bytes';
import { MalformedResponse, tooManyHeaders } from '../failures';
import type { PoolSettings } from '../leaf';
import type { Outgoing } from '../sender';
import { errors } from '../undici';

export type Fields = Record<string, string>;
export type Payload = Uint8Array | AsyncIterable<Uint8Array> | undefined;

/** HTTP/2 forbids them (RFC 9113, 8.2.2). */
const CONNECTION_FIELDS = new Set([...CONNECTION_HEADERS, 'http2-settings']);
/** RFC 6455, 1.3. */
const WEBSOCKET_GUID = '258EAFA5-E914-47DA-95CA-C5AB0DC85B11';
/** nghttp2 sends no more than 64 KiB, and Node then closes a connection that others are using. */
const MAX_REQUEST_HEADER_BYTES = 63 * 1024;
/** What nghttp2 reckons for each header, besides its name and value. */
const HEADER_OVERHEAD_BYTES = 12;
const SPACE = 0x20;

export function requestFields(
  { method, path, headers, upgrade }: Outgoing,
  scheme: string,
): Fields {
  const fields = Object.create(null) as Fields;
  // An upgrade becomes an extended CONNECT (RFC 8441).
  fields[':method'] = upgrade ? 'CONNECT' : method;
  if (upgrade) fields[':protocol'] = upgrade;
  if (upgrade || method !== 'CONNECT') {
    fields[':scheme'] = scheme;
    fields[':path'] = path;
  }
  return toFields(headers, fields, method.length + path.length);
}

/** Adds a request's headers or trailers to `fields`, which take `bytes` already. */
export function toFields(
  headers: readonly string[],
  fields = Object.create(null) as Fields,
  bytes = 0,
): Fields {
  for (let i = 0; i < headers.length; i += 2) {
    const name = headers[i]?.toLowerCase() ?? '';
    const value = withoutPadding(headers[i + 1] ?? '');
    if (CONNECTION_FIELDS.has(name) || (name === 'te' && value !== 'trailers')) continue;
    bytes += name.length + value.length + HEADER_OVERHEAD_BYTES;
    const earlier = fields[name];
    if (name === 'host') fields[':authority'] = value;
    else if (earlier === undefined) fields[name] = value;
    else fields[name] = earlier + (name === 'cookie' ? '; ' : ', ') + value;
  }
  if (bytes <= MAX_REQUEST_HEADER_BYTES) return fields;
  throw new errors.InvalidArgumentError(
    `its path and headers are over the ${MAX_REQUEST_HEADER_BYTES} bytes that HTTP/2 can send`,
  );
}

/** HTTP/1.1 ignores space around a value, where HTTP/2 forbids it (RFC 9113, 8.2.1). */
function withoutPadding(value: string): string {
  let start = 0;
  let end = value.length;
  // `trim` would also take the byte 0xa0.
  while (start < end && value.charCodeAt(start) <= SPACE) start++;
  while (start < end && value.charCodeAt(end - 1) <= SPACE) end--;
  return value.slice(start, end);
}

/** Gives `fields` the length of a body that is at hand, and keeps undici's rules for a wrong one. */
export function payloadOf(body: Outgoing['body'], fields: Fields): Payload {
  const bytes = bytesOf(body ?? '');
  if (!bytes) return body as Payload;
  const declared = fields['content-length'];
  if (bytes.length > 0 && declared !== undefined && Number(declared) !== bytes.length) {
    throw new errors.RequestContentLengthMismatchError();
  }
  if (bytes.length > 0 || declared !== undefined) fields['content-length'] = String(bytes.length);
  return bytes.length > 0 ? bytes : undefined;
}

/**
 * A response's headers or trailers as they came, without the status. Node's object would join some
 * repeated ones and drop others. Throws if they are over a limit, or fewer than were `sent`.
 */
export function receivedFields(
  raw: readonly string[],
  sent: number,
  settings: PoolSettings,
): string[] {
  const { maxHeadersCount = Infinity, maxResponseHeadersBytes } = settings;
  if (raw.length < 2 * sent) {
    throw new MalformedResponse('the response has a header that HTTP/2 forbids');
  }
  const flat = raw.slice(raw[0] === ':status' ? 2 : 0);
  if (flat.length > 2 * maxHeadersCount) throw tooManyHeaders(maxHeadersCount);
  if (flat.reduce((bytes, text) => bytes + text.length, 0) > maxResponseHeadersBytes) {
    throw new MalformedResponse(`the response's headers exceed ${maxResponseHeadersBytes} bytes`);
  }
  return flat;
}

/** Makes the answer to an extended CONNECT into the one that HTTP/1.1 would have given. */
export function addUpgradeFields(flat: string[], protocol: string, request: Fields): void {
  const key = request['sec-websocket-key'];
  flat.push('connection', 'upgrade', 'upgrade', protocol);
  if (key === undefined || new HeaderList(flat).get('sec-websocket-accept') !== undefined) return;
  const hash = createHash('sha1').update(key + WEBSOCKET_GUID);
  flat.push('sec-websocket-accept', hash.digest('base64'));
}
