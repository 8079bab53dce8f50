import type { Http2Stream } from 'node:http2';

/**
 * Calls back when the peer's END_STREAM arrives. Node ends the body in just the same way if the
 * stream is reset with NO_ERROR or loses its connection, but only once it has closed the stream.
 */
export function onEndStream(stream: Http2Stream, callback: () => void): void {
  const push = stream.push.bind(stream);
  stream.push = (chunk: unknown) => {
    if (chunk === null && !stream.closed && !stream.destroyed) callback();
    return push(chunk);
  };
}
