import { Blob } from 'node:buffer';
import { randomUUID } from 'node:crypto';
import type { HeaderList } from '../../routing/http-headers';
import type { RequestBody } from '../../routing/http-request';
import { errors } from '../../upstream/http/undici';

type Form = Iterable<[string, string | (Blob & { name?: string })]>;

/**
 * Gives nothing, a string, a Buffer, a Node stream or an iterable of chunks, and sets the headers
 * that a form or a Blob implies, so that routes can match on them.
 */
export function toBody(body: unknown, headers: HeaderList): RequestBody {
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

/** As multipart/form-data. Unlike `new Response(form)`, it gives a length and reads no file. */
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
