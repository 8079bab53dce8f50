// Between HTTP/2's form of a request or response, and undici's.
import { createHash } from 'node:crypto';
import type { IncomingHttpHeaders } from 'node:http2';
import { Response } from 'undici';
import { bytesOf } from '../../bytes';
import { CONNECTION_HEADERS } from '../../headers';
import type { Outgoing } from '../sender';

export type Fields = Record<string, string>;
export type Payload = Uint8Array | Iterable<unknown> | AsyncIterable<unknown> | undefined;

/** HTTP/2 forbids them (RFC 9113, 8.2.2). */
const CONNECTION_FIELDS = new Set([...CONNECTION_HEADERS, 'http2-settings']);
/** RFC 6455, 1.3. */
const WEBSOCKET_GUID = '258EAFA5-E914-47DA-95CA-C5AB0DC85B11';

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
  for (let i = 0; i < headers.length; i += 2) {
    const name = headers[i]?.toLowerCase() ?? '';
    const value = headers[i + 1] ?? '';
    if (CONNECTION_FIELDS.has(name) || (name === 'te' && value !== 'trailers')) continue;
    const earlier = fields[name];
    if (name === 'host') fields[':authority'] = value;
    else if (earlier === undefined) fields[name] = value;
    else fields[name] = earlier + (name === 'cookie' ? '; ' : ', ') + value;
  }
  return fields;
}

/** Adds to `fields` what the body tells of itself. */
export function payloadOf(body: unknown, fields: Fields): Payload {
  if (body === null || body === undefined) return undefined;
  const bytes = body instanceof ArrayBuffer ? Buffer.from(body) : bytesOf(body);
  if (bytes) {
    if (bytes.length === 0) return undefined;
    fields['content-length'] ??= String(bytes.length);
    return bytes;
  }
  const kind = (body as { [Symbol.toStringTag]?: string })[Symbol.toStringTag];
  if (kind !== 'FormData' && kind !== 'Blob' && kind !== 'File') return body as Payload;
  const encoded = new Response(body as Blob);
  const type = encoded.headers.get('content-type');
  if (type) fields['content-type'] ??= type;
  return encoded.body ?? undefined;
}

/** Names and values in turn, without the status. */
export function flatten(received: IncomingHttpHeaders): string[] {
  const flat: string[] = [];
  for (const name in received) {
    const value = received[name];
    if (name === ':status' || value === undefined) continue;
    if (typeof value === 'string') flat.push(name, value);
    else for (const each of value) flat.push(name, each);
  }
  return flat;
}

/** Makes the answer to an extended CONNECT into the one that HTTP/1.1 would have given. */
export function addUpgradeFields(headers: IncomingHttpHeaders, request: Fields): void {
  const key = request['sec-websocket-key'];
  headers.connection = 'upgrade';
  headers.upgrade = request[':protocol'];
  if (key === undefined) return;
  headers['sec-websocket-accept'] ??= createHash('sha1')
    .update(key + WEBSOCKET_GUID)
    .digest('base64');
}
