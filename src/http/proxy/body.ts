import type { IncomingMessage, Server, ServerResponse } from 'node:http';
import type { Socket } from 'node:net';
import { Readable } from 'node:stream';
import { TRAILERS } from '../../upstream/forward/body-source';

/** How many of a request's headers Node keeps by default. */
const MAX_HEADERS = 1000;

export function serverOf(socket: Socket): Server | undefined {
  return (socket as { server?: Server }).server;
}

/** Node silently drops the headers past its server's limit, even one that gives the body's length. */
export function mayHaveLostHeaders({ rawHeaders, socket }: IncomingMessage): boolean {
  const limit = serverOf(socket)?.maxHeadersCount ?? MAX_HEADERS;
  return limit > 0 && rawHeaders.length >= 2 * limit;
}

/**
 * A request's body, read only as it is asked for. Destroying it spares the caller's connection,
 * which still has an answer to carry.
 */
export class IncomingBody extends Readable {
  private started = false;
  /** Only a chunked body can have any. */
  readonly [TRAILERS]: (() => string[]) | undefined;

  constructor(
    private readonly req: IncomingMessage,
    private readonly res: ServerResponse,
    /** Called once all of it has come. It may destroy the body, which then never ends. */
    private readonly beforeEnd: () => void,
  ) {
    super();
    if (req.headers['transfer-encoding']) this[TRAILERS] = () => req.rawTrailers;
    // Whoever destroys it with an error has that error already.
    this.on('error', () => undefined);
  }

  override _read(): void {
    const { req, res } = this;
    if (!this.started) {
      this.started = true;
      if (!res.headersSent && awaitsContinue(req)) res.writeContinue();
      req.on('data', this.onData).once('end', this.onEnd);
    }
    req.resume();
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    // The rest is discarded, so that the connection's next request can be read.
    this.req.off('data', this.onData).off('end', this.onEnd).resume();
    done(error);
  }

  private readonly onData = (chunk: Buffer): void => {
    if (!this.push(chunk)) this.req.pause();
  };

  private readonly onEnd = (): void => {
    this.beforeEnd();
    if (!this.destroyed) this.push(null);
  };
}

/** Node sends `100 Continue` itself unless the server has a `checkContinue` listener. */
function awaitsContinue({ headers, httpVersionMinor, socket }: IncomingMessage): boolean {
  return (
    headers.expect !== undefined &&
    httpVersionMinor === 1 &&
    Boolean(serverOf(socket)?.listenerCount('checkContinue'))
  );
}
