// One way to read a body that can be read only once, be it a stream or an iterable.
import { finished, type Readable } from 'node:stream';

export type OneShotBody = Readable | Iterable<unknown> | AsyncIterable<unknown>;

/** The key under which a body may have a function that gives its trailers, once it has ended. */
export const TRAILERS = Symbol('trailers');

export interface BodyReceiver {
  /** Returns whether it wants more. */
  received(chunk: unknown): boolean;
  ended(): void;
  failed(error: unknown): void;
}

export interface BodySource {
  /** Reads until the receiver has had enough. */
  resume(): void;
  close(): void;
}

export function isOneShot(body: unknown): body is OneShotBody {
  if (typeof body !== 'object' || body === null || ArrayBuffer.isView(body)) return false;
  return isStream(body) || Symbol.asyncIterator in body || Symbol.iterator in body;
}

function isStream(body: object): body is Readable {
  return 'pipe' in body && 'on' in body;
}

export function openSource(body: OneShotBody, receiver: BodyReceiver): BodySource {
  return isStream(body) ? streamSource(body, receiver) : iterableSource(body, receiver);
}

function streamSource(stream: Readable, receiver: BodyReceiver): BodySource {
  const onData = (chunk: unknown): void => {
    if (!receiver.received(chunk)) stream.pause();
  };
  // Its listeners stay, so that an error after `close` is not thrown at the process.
  finished(stream, { writable: false }, error => {
    if (error) receiver.failed(error);
    // Node ends an HTTP/2 server's request as usual when its caller has reset it.
    else if ('aborted' in stream && stream.aborted === true) receiver.failed(new Error('aborted'));
    else receiver.ended();
  });
  stream.on('data', onData);
  return {
    resume: () => void stream.resume(),
    close() {
      stream.off('data', onData);
      // Destroying a server's request would take with it the socket that the response needs.
      if ('httpVersion' in stream && 'method' in stream && stream.method) stream.resume();
      else if (typeof stream.destroy === 'function') stream.destroy();
    },
  };
}

function iterableSource(
  body: Iterable<unknown> | AsyncIterable<unknown>,
  receiver: BodyReceiver,
): BodySource {
  let iterator: Iterator<unknown> | AsyncIterator<unknown> | undefined;
  let reading = false;
  const read = async (): Promise<void> => {
    reading = true;
    iterator ??=
      Symbol.asyncIterator in body ? body[Symbol.asyncIterator]() : body[Symbol.iterator]();
    for (;;) {
      const step = await iterator.next();
      if (step.done) return receiver.ended();
      if (!receiver.received(step.value)) break;
    }
    reading = false;
  };
  const close = async (): Promise<void> => void (await iterator?.return?.());
  return {
    resume() {
      if (!reading) read().catch((error: unknown) => receiver.failed(error));
    },
    close: () => void close().catch(() => undefined),
  };
}
