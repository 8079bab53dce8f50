import { setImmediate as nextTurn } from 'node:timers/promises';

const CHUNK_LENGTH = 64 * 1024;

/** Joins the pieces of a long text, with a turn of the event loop after each chunk. */
export async function* inChunks(...texts: Iterable<string>[]): AsyncGenerator<string> {
  let chunk = '';
  for (const pieces of texts) {
    for (const piece of pieces) {
      chunk += piece;
      if (chunk.length < CHUNK_LENGTH) continue;
      yield chunk;
      chunk = '';
      await nextTurn();
    }
  }
  yield chunk;
}
