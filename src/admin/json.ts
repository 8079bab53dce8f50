import { setImmediate as nextTurn } from 'node:timers/promises';

const CHUNK_LENGTH = 64 * 1024;
/** Deep enough to reach each resource, target's route and cluster's endpoint. */
const SPLIT_DEPTH = 6;

function* piecesOf(value: unknown, depth: number): Generator<string> {
  if (depth === 0 || typeof value !== 'object' || value === null || 'toJSON' in value) {
    yield JSON.stringify(value) ?? 'null';
    return;
  }
  const isList = Array.isArray(value);
  let separator = '';
  yield isList ? '[' : '{';
  for (const [key, member] of isList ? value.entries() : Object.entries(value)) {
    if (!isList && member === undefined) continue;
    yield isList ? separator : `${separator}${JSON.stringify(key)}:`;
    yield* piecesOf(member, depth - 1);
    separator = ',';
  }
  yield isList ? ']' : '}';
}

/** The text of `JSON.stringify(dump)`, with a turn of the event loop after each chunk. */
export async function* jsonChunks(dump: unknown): AsyncGenerator<string> {
  let chunk = '';
  for (const piece of piecesOf(dump, SPLIT_DEPTH)) {
    chunk += piece;
    if (chunk.length < CHUNK_LENGTH) continue;
    yield chunk;
    chunk = '';
    await nextTurn();
  }
  yield `${chunk}\n`;
}
