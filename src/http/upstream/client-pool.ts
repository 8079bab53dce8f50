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
 * The HTTP/1.1 connections to one endpoint. undici's `Pool` passes over one that has only just been
 * freed, which then goes idle at the cost of a timer. Here it takes the next request, but is always
 * polled first: bytes that a server sent behind one response must not pass for the next.
 */
export class ClientPool {
  private readonly lines = new Set<Line>();
  /** The last used goes first, so that those left over from a burst time out. */
  private readonly idle: Line[] = [];
  /** Freed in this turn of the event loop. */
  private readonly fresh: Line[] = [];
  /** Likewise, but not to be used yet: some servers close after a response without saying so. */
  private readonly unproven: Line[] = [];
  /** Those that have a fresh line, and go at the end of the turn. */
  private readonly held: Errand[] = [];
  /** For a line, while there are as many as the limit allows. */
  private readonly waiting: Errand[] = [];
  /** Set for good once the server has broken a connection that was not idle. */
  private isUnruly = false;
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
    if (refusal) return errand.onError(refusal);
    if (this.waiting.length > 0 || !this.assign(errand)) this.waiting.push(errand);
  }

  /** Its response is complete. */
  release(line: Line): void {
    const isProven = ++line.responses > 1 && !this.isUnruly;
    (isProven ? this.fresh : this.unproven).push(line);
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
    const fresh = this.fresh.pop();
    errand.line = fresh ?? this.idle.pop();
    errand.reusesLine = errand.line !== undefined;
    if (fresh) this.held.push(errand);
    else if (errand.line) send(errand);
    else if (this.lines.size < this.limit) this.open(errand);
    else return false;
    return true;
  }

  private open(errand: Errand): void {
    const line = { client: new Client(this.origin, this.options), connected: false, responses: 0 };
    line.client.on('connect', () => (line.connected = true));
    line.client.on('disconnect', (_origin, _targets, error) => this.disconnected(line, error));
    this.lines.add(line);
    errand.line = line;
    errand.reusesLine = false;
    send(errand);
  }

  private disconnected(line: Line, error: Error): void {
    line.connected = false;
    line.responses = 0;
    const place = this.idle.indexOf(line);
    if (place < 0) {
      this.isUnruly ||= isFromSocket(error);
    } else {
      this.idle.splice(place, 1);
      this.discard(line);
    }
  }

  private expectTurnEnd(): void {
    if (this.isTurnEnding) return;
    this.isTurnEnding = true;
    setImmediate(this.endTurn);
  }

  /**
   * undici writes a request that it is given here after the next poll. This also runs before undici
   * would let a fresh line go idle.
   */
  private readonly endTurn = (): void => {
    const { held, waiting, idle } = this;
    // The list grows if one fails at once, and its caller sends another.
    for (const errand of held) send(errand);
    while (held.length > 0) held.pop();
    this.isTurnEnding = false;
    this.rest(this.unproven);
    this.rest(this.fresh);
    while (waiting.length > 0 && (idle.length > 0 || this.lines.size < this.limit)) {
      this.assign(waiting.shift() as Errand);
    }
    if (this.closed) void this.close();
  };

  private rest(lines: Line[]): void {
    for (let line = lines.pop(); line; line = lines.pop()) {
      if (line.connected) this.idle.push(line);
      else this.discard(line);
    }
  }

  private settle(): void {
    if (this.lines.size + this.closingClients + this.waiting.length === 0) this.closed?.resolve();
  }
}

/** Whether the server broke the connection, or sent it rubbish. */
export function isFromSocket(error: unknown): boolean {
  if (!(error instanceof Error)) return false;
  return 'syscall' in error || error.name === 'SocketError' || error.name === 'HTTPParserError';
}

function send(errand: Errand): void {
  const { line, options, scope } = errand;
  if (scope) scope.runInAsyncScope(() => line?.client.dispatch(options, errand));
  else line?.client.dispatch(options, errand);
}
