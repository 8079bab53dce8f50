import type { Http2Session, Http2Stream } from 'node:http2';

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

/** A value that is registered for an object that nothing refers to survives one collection. */
const untilCollection = new FinalizationRegistry<unknown>(() => undefined);

/**
 * Node 20 aborts if it frees an HTTP/2 session before a stream that holds part of a malformed header
 * block, which any peer can bring about. So every session that we open or accept comes here, and
 * keeps its native half until its streams are gone. Once it has closed, Node frees them in the next
 * immediate, or in the next collection if they still had bytes to write.
 */
export function outliveStreams(session: Http2Session): void {
  // The native half is among these, and the session lets go of it as it is destroyed.
  const internals = Object.getOwnPropertySymbols(session).map((key): unknown =>
    Reflect.get(session, key),
  );
  session.once('close', () => setImmediate(() => untilCollection.register({}, internals)));
}
