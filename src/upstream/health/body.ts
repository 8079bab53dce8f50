import type { Readable } from 'node:stream';

/** Reads to the end or to `limit` bytes. A stream that has more is destroyed. */
export async function readBody(stream: Readable, limit: number): Promise<Buffer> {
  const chunks: Buffer[] = [];
  let bytes = 0;
  for await (const chunk of stream as AsyncIterable<Buffer>) {
    chunks.push(chunk);
    if ((bytes += chunk.length) > limit) break;
  }
  return Buffer.concat(chunks, Math.min(bytes, limit));
}
