import { EventEmitter } from 'node:events';
import type { Http2Session, Http2Stream } from 'node:http2';

/** The options of a server's session whose caller carries many requests on one connection. */
export const ROOMY_SESSION = {
  // Node resets new streams once the others have this many megabytes unsent, and never stops
  // counting those of an abandoned one. Back pressure bounds what a stream really holds.
  maxSessionMemory: 2 ** 32 - 1,
  // These are as many as HTTP/1 takes, and as much as the bridge to it does.
  maxHeaderListPairs: 2000,
  maxSendHeaderBlockLength: 2 ** 20,
};

/** `close` alone would first end the response, and half of one would look whole. */
export function resetStream(stream: Http2Stream, code: number): void {
  stream.end = () => stream;
  stream.close(code);
  stream.destroy();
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
  const internals = internalsOf(session, Object.getOwnPropertySymbols(session));
  session.once('close', () => setImmediate(() => untilCollection.register({}, internals)));
}

/**
 * A stream of the `node:http2` client that speaks on `socket`, if that is who does. Node keeps a
 * socket's session, and a session's map of streams, under private keys.
 */
export function clientStreamOf(socket: object, id: number): Http2Stream | undefined {
  for (const session of internalsOf(socket)) {
    if (!(session instanceof EventEmitter)) continue;
    for (const state of internalsOf(session)) {
      const stream = (state as { streams?: Map<number, Http2Stream> } | null)?.streams?.get?.(id);
      if (stream) return stream;
    }
  }
  return undefined;
}

function internalsOf(owner: object, keys = Reflect.ownKeys(owner)): unknown[] {
  return keys.map((key): unknown => Reflect.get(owner, key));
}
