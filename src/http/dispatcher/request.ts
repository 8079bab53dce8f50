// From undici's dispatch options to our request. What undici would refuse is refused here, so that
// a caller's mistake is never counted against an endpoint.
import { Blob } from 'node:buffer';
import { randomUUID } from 'node:crypto';
import { stringify } from 'node:querystring';
import type { Dispatcher } from 'undici';
import { HeaderList } from '../../routing/http-headers';
import { HttpRequest, type RequestBody } from '../../routing/http-request';
import { errors } from '../../upstream/http/undici';
import { NOT_IN_VALUE, TOKEN } from '../../util/protocol';
import { quote } from '../../util/text';
import type { CallerTimeouts } from './caller-timeouts';

const PATH = /^\/[\x21-\xff]*$/;

export function toRequest(
  host: string,
  options: Dispatcher.DispatchOptions,
  timeouts: CallerTimeouts | undefined,
): HttpRequest {
  const { method, path, query, upgrade } = options;
  if (method !== 'GET' && method !== 'POST' && !isToken(method))
    throw invalid('invalid request method');
  if (method === 'CONNECT') throw new errors.NotSupportedError('CONNECT is not routed by the mesh');
  if (typeof path !== 'string' || !PATH.test(path)) throw invalid('invalid request path');
  if (upgrade && (typeof upgrade !== 'string' || NOT_IN_VALUE.test(upgrade))) {
    throw invalid('invalid upgrade header');
  }
  const headers = toHeaders(options.headers);
  const authority = headers.get('host');
  if (authority !== undefined) headers.remove('host');
  const given = toBody(options.body, headers);
  const body = timeouts ? timeouts.watch(given) : given;
  const target = query ? withQuery(path, query) : path;
  const request = new HttpRequest(method, authority ?? host, target, headers, body);
  if (request.authority !== host) request.dialled = host;
  if (upgrade) request.upgrade = upgrade;
  return request;
}

function isToken(text: unknown): text is string {
  return typeof text === 'string' && TOKEN.test(text);
}

function withQuery(path: string, query: NonNullable<Dispatcher.DispatchOptions['query']>): string {
  if (/[?#]/.test(path)) throw invalid('query cannot be given with a path that has "?" or "#"');
  const text = stringify(query);
  return text ? `${path}?${text}` : path;
}

function toHeaders(given: unknown): HeaderList {
  const headers = new HeaderList();
  if (given == null) return headers;
  if (typeof given !== 'object') throw invalid('headers must be an object or an array');
  if (Array.isArray(given) && !Array.isArray(given[0])) {
    if (given.length % 2 !== 0) throw invalid('headers array must be even');
    for (let i = 0; i < given.length; i += 2) add(headers, given[i], given[i + 1]);
  } else if (isIterable(given)) {
    for (const pair of given) {
      if (!Array.isArray(pair) || pair.length !== 2) {
        throw invalid('headers must be in key-value pair format');
      }
      add(headers, pair[0], pair[1]);
    }
  } else {
    for (const name of Object.keys(given))
      add(headers, name, (given as Record<string, unknown>)[name]);
  }
  return headers;
}

/** An iterator that was put on `Object.prototype` does not count. */
function isIterable(value: object): value is Iterable<unknown> {
  if (!(Symbol.iterator in value)) return false;
  return Object.hasOwn(value, Symbol.iterator) || Object.getPrototypeOf(value) !== Object.prototype;
}

function add(headers: HeaderList, key: unknown, value: unknown): void {
  if (value === undefined) return;
  if (!isToken(key)) throw invalid('invalid header key');
  const name = headers.nameOf(key);
  if (!Array.isArray(value)) addOne(headers, name, value);
  else for (const each of value) addOne(headers, name, each);
}

function addOne(headers: HeaderList, name: string, given: unknown): void {
  if (given !== null && typeof given === 'object') throw invalidHeader(name);
  const value = typeof given === 'string' ? given : `${(given as number | null) ?? ''}`;
  if (NOT_IN_VALUE.test(value)) throw invalidHeader(name);
  switch (name) {
    case 'connection':
      // The connection is the mesh's, and shared with other requests.
      return;
    case 'keep-alive':
    case 'transfer-encoding':
    case 'upgrade':
      throw invalidHeader(name);
    case 'expect':
      throw new errors.NotSupportedError('expect header not supported');
    case 'content-length':
    case 'host':
      if (headers.get(name) !== undefined) throw invalid(`duplicate ${name} header`);
  }
  headers.add(name, name === 'content-length' ? toLength(value) : value);
}

/** Node 20's `fetch` repeats a length that its caller gave, as "5, 5" (RFC 9110, 8.6). */
function toLength(value: string): string {
  const [, length] = /^(\d+)(?:, *\1)*$/.exec(value) ?? [];
  if (length === undefined) throw invalidHeader('content-length');
  return length;
}

function invalidHeader(name: string): Error {
  return invalid(`invalid ${quote(name)} header`);
}

function invalid(problem: string): Error {
  return new errors.InvalidArgumentError(problem);
}

type Form = Iterable<[string, string | (Blob & { name?: string })]>;

/**
 * Gives nothing, a string, a Buffer, a Node stream or an iterable of chunks, and sets the headers
 * that a form or a Blob implies, so that routes can match on them.
 */
function toBody(body: unknown, headers: HeaderList): RequestBody {
  if (body == null) return null;
  if (typeof body === 'string' || Buffer.isBuffer(body)) return body;
  if (ArrayBuffer.isView(body)) return Buffer.from(body.buffer, body.byteOffset, body.byteLength);
  if (body instanceof ArrayBuffer) return Buffer.from(body);
  if (typeof body === 'object') {
    const kind: unknown = Reflect.get(body, Symbol.toStringTag);
    if (kind === 'FormData') return fromBlob(encodeForm(body as Form), headers);
    if (kind === 'Blob' || kind === 'File') return fromBlob(body as Blob, headers);
    if (Symbol.asyncIterator in body || Symbol.iterator in body || 'pipe' in body) {
      return body as RequestBody;
    }
  }
  throw new errors.InvalidArgumentError(
    'body must be a string, a Buffer, a stream, an iterable, a Blob or a FormData',
  );
}

function fromBlob(blob: Blob, headers: HeaderList): RequestBody {
  if (blob.type && headers.get('content-type') === undefined)
    headers.add('content-type', blob.type);
  if (headers.get('content-length') === undefined) headers.add('content-length', `${blob.size}`);
  return chunksOf(blob) as unknown as RequestBody;
}

async function* chunksOf(blob: Blob): AsyncGenerator<Uint8Array> {
  yield* blob.stream() as AsyncIterable<Uint8Array>;
}

/** Gives multipart/form-data. Unlike `new Response(form)`, it gives a length and reads no file. */
function encodeForm(form: Form): Blob {
  const boundary = `form-${randomUUID()}`;
  const parts: (string | Blob)[] = [];
  for (const [name, value] of form) {
    const head = `--${boundary}\r\nContent-Disposition: form-data; name="${escape(withCrlf(name))}"`;
    if (typeof value === 'string') {
      parts.push(`${head}\r\n\r\n${withCrlf(value)}\r\n`);
    } else if (value instanceof Blob) {
      const type = value.type || 'application/octet-stream';
      const file = `filename="${escape(value.name ?? 'blob')}"\r\nContent-Type: ${type}`;
      parts.push(`${head}; ${file}\r\n\r\n`, value, '\r\n');
    } else {
      throw new errors.InvalidArgumentError("a form's files must be Node's own Blobs or Files");
    }
  }
  parts.push(`--${boundary}--\r\n`);
  return new Blob(parts, { type: `multipart/form-data; boundary=${boundary}` });
}

function withCrlf(text: string): string {
  return text.replace(/\r\n?|\n/g, '\r\n');
}

function escape(text: string): string {
  return text.replace(/["\r\n]/g, encodeURIComponent);
}
