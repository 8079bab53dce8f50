// Reading the start of a request's body without using it up.
import { finished, PassThrough, Readable } from 'node:stream';
import type { Body } from './stream';

export function bodyOf(bytes: Buffer, limit: number): Body {
  return { bytes: bytes.subarray(0, limit), isWhole: bytes.length <= limit };
}

/** Waits for more than `limit` bytes or the end, and puts them back. An empty stream is left ended. */
export function peek(stream: Readable, limit: number): Promise<Body> {
  return new Promise((resolve, reject) => {
    const stopWatching = finished(stream, { writable: false }, error => {
      stream.off('readable', read);
      if (error) reject(error);
      else resolve(bodyOf(Buffer.alloc(0), limit));
    });
    function read(): void {
      const bytes = stream.read(limit + 1) as Buffer | null;
      if (!bytes) return;
      stopWatching();
      stream.off('readable', read).unshift(bytes);
      resolve(bodyOf(bytes, limit));
    }
    stream.on('readable', read);
  });
}

type Chunks = Iterable<string | Uint8Array> | AsyncIterable<string | Uint8Array>;

/** Any body that undici takes as a stream or an iterable, as a stream that `peek` can read. */
export function toByteStream(body: Chunks | Pick<Readable, 'pipe'>): Readable {
  if (body instanceof Readable && !body.readableObjectMode && !body.readableEncoding) return body;
  if (!(Symbol.asyncIterator in body || Symbol.iterator in body)) {
    return body.pipe(new PassThrough());
  }
  // Each chunk is copied, since its producer may use the same memory for the next.
  async function* copies(chunks: Chunks): AsyncGenerator<Buffer> {
    for await (const chunk of chunks) yield Buffer.from(chunk);
  }
  return Readable.from(copies(body as Chunks), { objectMode: false });
}
