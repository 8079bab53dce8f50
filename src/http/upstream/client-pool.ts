import type { AsyncResource } from 'node:async_hooks';
import { Client, type Dispatcher, errors } from 'undici';

/** One connection, which carries one request at a time. */
export interface Line {
  readonly client: Client;
  connected: boolean;
  responses: number;
}

/** A request, which gives its line back to the pool when it ends. */
export interface Errand extends Dispatcher.DispatchHandler {
  readonly options: Dispatcher.DispatchOptions;
  readonly scope: AsyncResource | undefined;
  line: Line | undefined;
  /** Whether its line was open before it came. */
  reusesLine: boolean;
  onError(error: Error): void;
}

/**
 * The HTTP/1.1 connections to one endpoint. undici's `Pool` searches for a free one, and passes
 * over one that has only just been freed, which then goes idle at the cost of a timer. This hands
 * it straight on, as node:http does. undici still looks it over before it writes to it.
 */
export class ClientPool {
  private readonly lines = new Set<Line>();
  /** The last used goes first, so that those left over from a burst time out. */
  private readonly free: Line[] = [];
  /** For a line, while there are as many as the limit allows. */
  private readonly waiting: Errand[] = [];
  /** Set for good once the server has closed a connection that was in use. */
  private hangsUp = false;
  private closingClients = 0;
  private closed: { readonly done: Promise<void>; resolve(): void } | undefined;
  private destroyed: Error | undefined;

  constructor(
    private readonly origin: string,
    private readonly options: Client.Options,
    private readonly limit = Infinity,
  ) {}

  dispatch(errand: Errand): void {
    const refusal = this.destroyed ?? (this.closed && new errors.ClientClosedError());
    if (refusal) return errand.onError(refusal);
    const line = this.free.pop();
    if (line) send(errand, line, true);
    else if (this.lines.size < this.limit) send(errand, this.open(), false);
    else this.waiting.push(errand);
  }

  /** Its response is complete. */
  release(line: Line): void {
    // Some servers close after a response without saying so, and need time to show it.
    if (++line.responses > 1 && !this.hangsUp) this.reuse(line);
    else setImmediate(() => this.reuse(line));
  }

  /** It has failed, been upgraded, or is no longer wanted. */
  discard(line: Line): void {
    if (!this.lines.delete(line)) return;
    this.closingClients++;
    line.client.close(() => {
      this.closingClients--;
      while (this.lines.size < this.limit) {
        const next = this.waiting.shift();
        if (!next) break;
        send(next, this.open(), false);
      }
      this.settle();
    });
  }

  /** For a request whose line broke before any of it was written. False if it is too late. */
  resend(errand: Errand): boolean {
    if (this.destroyed) return false;
    send(errand, this.open(), false);
    return true;
  }

  /** Resolves when the requests that it has taken have ended. */
  close(): Promise<void> {
    if (!this.closed) {
      let resolve = (): void => undefined;
      const done = new Promise<void>(settle => (resolve = settle));
      this.closed = { done, resolve };
    }
    for (const line of this.free.splice(0)) this.discard(line);
    this.settle();
    return this.closed.done;
  }

  destroy(error: Error): void {
    this.destroyed ??= error;
    for (const errand of this.waiting.splice(0)) errand.onError(error);
    for (const line of this.lines) {
      line.client.destroy(error, () => undefined);
      this.discard(line);
    }
    this.settle();
  }

  private open(): Line {
    const line = { client: new Client(this.origin, this.options), connected: false, responses: 0 };
    line.client.on('connect', () => (line.connected = true));
    line.client.on('disconnect', (_origin, _targets, error) => this.disconnected(line, error));
    this.lines.add(line);
    return line;
  }

  private reuse(line: Line): void {
    const next = this.waiting.length > 0 ? this.waiting.shift() : undefined;
    if (next) send(next, line, true);
    else if (line.connected && !this.closed) this.free.push(line);
    else this.discard(line);
  }

  private disconnected(line: Line, error: Error): void {
    line.connected = false;
    line.responses = 0;
    const place = this.free.indexOf(line);
    if (place < 0) {
      this.hangsUp ||= error instanceof errors.SocketError || 'syscall' in Object(error);
    } else {
      this.free.splice(place, 1);
      this.discard(line);
    }
  }

  private settle(): void {
    if (this.lines.size + this.closingClients === 0) this.closed?.resolve();
  }
}

function send(errand: Errand, line: Line, reusesLine: boolean): void {
  const { options, scope } = errand;
  errand.line = line;
  errand.reusesLine = reusesLine;
  if (scope) scope.runInAsyncScope(() => line.client.dispatch(options, errand));
  else line.client.dispatch(options, errand);
}
