// Node 20 aborts if it frees an HTTP/2 session before a stream that holds part of a malformed header
// block, which any peer can bring about. Every session that we open or accept comes through here.
import type { Http2Session } from 'node:http2';

/** A value that is registered for an object that nothing refers to survives one collection. */
const untilCollection = new FinalizationRegistry<unknown>(() => undefined);

/**
 * Keeps a session's native half until its streams are gone. Once it has closed, Node frees them in
 * the next immediate, or in the next collection if they still had bytes to write.
 */
export function outliveStreams(session: Http2Session): void {
  // The native half is among these, and the session lets go of it as it is destroyed.
  const internals = Object.getOwnPropertySymbols(session).map((key): unknown =>
    Reflect.get(session, key),
  );
  session.once('close', () => setImmediate(() => untilCollection.register({}, internals)));
}

interface Subchannel {
  addConnectivityStateListener(listener: (subchannel: object) => void): void;
}

/** Does so for each session of a grpc-js subchannel. A second call changes nothing. */
export function guardSessions(real: Subchannel): void {
  real.addConnectivityStateListener(guardSession);
}

/** A subchannel has its private transport only while it is ready, and only after its listeners. */
function guardSession(subchannel: { transport?: { session?: Http2Session } | null }): void {
  queueMicrotask(() => {
    const session = subchannel.transport?.session;
    if (session) outliveStreams(session);
  });
}
