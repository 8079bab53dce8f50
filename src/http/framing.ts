// How the end of a response is told to a caller that speaks HTTP/1.
import type { HeaderList } from '../routing/http-headers';

export function hasNoBody(method: string | undefined, status: number): boolean {
  return method === 'HEAD' || status < 200 || status === 204 || status === 304;
}

/**
 * Leaves `content-length` in `headers` only if it is to be sent, and gives the size that the body must
 * have, if that is known. Throws if the length is not a number.
 */
export function frameBody(
  status: number,
  headers: HeaderList,
  isEmpty: boolean,
  isChunkable: boolean,
): number | undefined {
  const length = headers.get('content-length');
  // Node throws if trailers are announced where there can be none.
  const hasTrailers = headers.get('trailer') !== undefined;
  if (hasTrailers && !isChunkable) headers.remove('trailer');
  if (length !== undefined) {
    headers.remove('content-length');
    // Node decodes a `content-disposition` as UTF-8 if it follows the length, so that goes last.
    const isKept = status >= 200 && status !== 204 && !(hasTrailers && isChunkable);
    if (isKept) headers.add('content-length', length);
  }
  const size = isEmpty ? 0 : length === undefined ? undefined : Number(length);
  if (Number.isNaN(size)) throw new Error('its content-length is not a number');
  return size;
}
