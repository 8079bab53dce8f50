import type { AsyncResource } from 'node:async_hooks';
import { Client, type Dispatcher, errors } from 'undici';

/** One connection, which carries one request at a time. */
export interface Line {
  readonly client: Client;
  connected: boolean;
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
 * The HTTP/1.1 connections to one endpoint. Unlike undici's `Pool`, it finds a free one without a
 * search, and gives a request the one that has just been freed instead of opening another.
 */
export class ClientPool {
  private readonly lines = new Set<Line>();
  /** The last used goes first, so that those left over from a burst time out. */
  private readonly idle: Line[] = [];
  /** Freed in this turn of the event loop. */
  private readonly fresh: Line[] = [];
  /** Those that have a fresh line, and go at the end of the turn. */
  private readonly held: Errand[] = [];
  /** For a line, while there are as many as the limit allows. */
  private readonly waiting: Errand[] = [];
  private isTurnEnding = false;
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
    if (refusal) errand.onError(refusal);
    else if (this.waiting.length > 0 || !this.assign(errand)) this.waiting.push(errand);
  }

  /** Its response is complete. */
  release(line: Line): void {
    this.fresh.push(line);
    this.expectTurnEnd();
  }

  /** It has failed, been upgraded, or is no longer wanted. */
  discard(line: Line): void {
    if (!this.lines.delete(line)) return;
    this.closingClients++;
    line.client.close(() => {
      this.closingClients--;
      this.settle();
    });
    if (this.waiting.length > 0) this.expectTurnEnd();
  }

  /** For a request whose line broke before any of it was written. False if it is too late. */
  resend(errand: Errand): boolean {
    if (this.destroyed) return false;
    this.open(errand);
    return true;
  }

  /** Resolves when the requests that it has taken have ended. */
  close(): Promise<void> {
    if (!this.closed) {
      let resolve = (): void => undefined;
      const done = new Promise<void>(settle => (resolve = settle));
      this.closed = { done, resolve };
    }
    for (const line of this.idle.splice(0)) this.discard(line);
    this.settle();
    return this.closed.done;
  }

  destroy(error: Error): void {
    this.destroyed ??= error;
    for (const errand of [...this.held.splice(0), ...this.waiting.splice(0)]) errand.onError(error);
    for (const line of this.lines) {
      line.client.destroy(error, () => undefined);
      this.discard(line);
    }
    this.settle();
  }

  private assign(errand: Errand): boolean {
    const idle = this.idle.pop();
    errand.line = idle ?? this.fresh.pop();
    errand.reusesLine = errand.line !== undefined;
    if (idle) send(errand);
    else if (errand.line) this.held.push(errand);
    else if (this.lines.size < this.limit) this.open(errand);
    else return false;
    return true;
  }

  private open(errand: Errand): void {
    const line = { client: new Client(this.origin, this.options), connected: false };
    line.client.on('connect', () => (line.connected = true));
    line.client.on('disconnect', () => {
      line.connected = false;
      const place = this.idle.indexOf(line);
      if (place < 0) return;
      this.idle.splice(place, 1);
      this.discard(line);
    });
    this.lines.add(line);
    errand.line = line;
    errand.reusesLine = false;
    send(errand);
  }

  private expectTurnEnd(): void {
    if (this.isTurnEnding) return;
    this.isTurnEnding = true;
    setImmediate(this.endTurn);
  }

  /**
   * undici writes a request that it is given here after one more poll, and so has first seen
   * whatever the server sent behind its response. This also runs before undici would let the
   * connection go idle, which costs it a timer.
   */
  private readonly endTurn = (): void => {
    const { fresh, held, waiting } = this;
    while (waiting[0] && this.assign(waiting[0])) waiting.shift();
    // The list grows if one fails at once, and its caller sends another.
    for (const errand of held) send(errand);
    while (held.length > 0) held.pop();
    this.isTurnEnding = false;
    for (let line = fresh.pop(); line; line = fresh.pop()) {
      if (line.connected && !this.closed) this.idle.push(line);
      else this.discard(line);
    }
    if (waiting.length > 0 && (this.idle.length > 0 || this.lines.size < this.limit)) {
      this.expectTurnEnd();
    }
  };

  private settle(): void {
    if (this.lines.size + this.closingClients + this.waiting.length === 0) this.closed?.resolve();
  }
}

function send(errand: Errand): void {
  const { line, options, scope } = errand;
  if (scope) scope.runInAsyncScope(() => line?.client.dispatch(options, errand));
  else line?.client.dispatch(options, errand);
}
