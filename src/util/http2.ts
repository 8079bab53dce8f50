// What node:http2 gets wrong or does not report, for clients and servers alike.
import type { Http2Session, Http2Stream } from 'node:http2';

const nativeHalves = new FinalizationRegistry<unknown>(() => undefined);

/**
 * Node 20 aborts the process if it frees a session before a stream that holds part of a malformed
 * header block. This keeps the session's native half until the turn after it has closed, when most
 * of its streams have been freed. One that still had writes under way is left to the collector, so
 * give the returned function each stream that breaks.
 */
export function outliveStreams(session: Http2Session): (broken: Http2Stream) => void {
  // Node lets go of these when the session closes. The native half is among them.
  let internals = Object.getOwnPropertySymbols(session).map((key): unknown =>
    Reflect.get(session, key),
  );
  // Unanswered SETTINGS lead from the native half back to the session, which would never be freed.
  session.once('close', () => setImmediate(() => (internals = [])));
  return stream => nativeHalves.register(stream, internals);
}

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
