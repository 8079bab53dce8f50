import type { AsyncResource } from 'node:async_hooks';
import type { Socket } from 'node:net';
import type * as undici from 'undici';
import type { Clock, Timer } from '../../util/clock';
import { SocketGuard } from './socket-guard';
import { Client, errors } from './undici';

/** One connection, which carries one request at a time. */
export interface Line {
  readonly client: Client;
  /** Unset while it is not connected. */
  guard: SocketGuard | undefined;
  responses: number;
  expiry: Timer | undefined;
  isExpired: boolean;
}

interface PoolOptions {
  readonly origin: string;
  readonly client: undici.Client.Options;
  readonly connect: () => Promise<Socket>;
  readonly capitalizesHeaders: boolean;
  readonly maxConnections: number;
  readonly maxDurationMs: number | undefined;
}

/** A request, which gives its line back to the pool when it ends. */
export interface Errand extends undici.Dispatcher.DispatchHandler {
  readonly options: undici.Dispatcher.DispatchOptions;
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
  /** Those that have a line that was open, and go at the end of the turn. */
  private readonly held: Errand[] = [];
  /** For a line, while there are as many as the limit allows. */
  private readonly waiting = new Set<Errand>();
  /** Set for good once the server has broken a connection that was not idle. */
  private isUnruly = false;
  private isTurnEnding = false;
  private closingClients = 0;
  private closed: { readonly done: Promise<void>; resolve(): void } | undefined;
  private destroyed: Error | undefined;

  constructor(
    private readonly options: PoolOptions,
    private readonly clock: Clock,
  ) {}

  /** If the request has to wait for a line, gives the function that withdraws it. */
  dispatch(errand: Errand): (() => void) | undefined {
    const refusal = this.destroyed ?? (this.closed && new errors.ClientClosedError());
    if (refusal) return void errand.onError(refusal);
    if (this.waiting.size === 0 && this.assign(errand)) return undefined;
    this.waiting.add(errand);
    return () => void this.waiting.delete(errand);
  }

  /** Its response is complete. */
  release(line: Line): void {
    if (line.isExpired) return this.discard(line);
    const isProven = ++line.responses > 1 && !this.isUnruly;
    (isProven ? this.fresh : this.unproven).push(line);
    this.expectTurnEnd();
  }

  /** It has failed, been upgraded, or is no longer wanted. */
  discard(line: Line): void {
    if (!this.lines.delete(line)) return;
    line.expiry?.cancel();
    this.closingClients++;
    line.client.close(() => {
      this.closingClients--;
      this.settle();
    });
    if (this.waiting.size > 0) this.expectTurnEnd();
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
    const unsent = [...this.held.splice(0), ...this.waiting];
    this.waiting.clear();
    for (const errand of unsent) errand.onError(error);
    for (const line of this.lines) {
      line.client.destroy(error, () => undefined);
      this.discard(line);
    }
    this.settle();
  }

  private assign(errand: Errand): boolean {
    errand.line = this.fresh.pop() ?? this.idle.pop();
    errand.reusesLine = errand.line !== undefined;
    if (errand.line) {
      this.held.push(errand);
      this.expectTurnEnd();
    } else if (this.hasRoom) this.open(errand);
    else return false;
    return true;
  }

  private get hasRoom(): boolean {
    return this.lines.size < this.options.maxConnections;
  }

  private open(errand: Errand): void {
    const { origin, connect } = this.options;
    const client = new Client(origin, {
      ...this.options.client,
      connect: (_, callback) => {
        connect().then(
          socket => {
            this.connected(line, socket);
            callback(null, socket);
          },
          (error: Error) => callback(error, null),
        );
      },
    });
    const line: Line = {
      client,
      guard: undefined,
      responses: 0,
      expiry: undefined,
      isExpired: false,
    };
    line.client.on('disconnect', (_origin, _targets, error) => this.disconnected(line, error));
    this.lines.add(line);
    errand.line = line;
    errand.reusesLine = false;
    send(errand);
  }

  private connected(line: Line, socket: Socket): void {
    const { capitalizesHeaders, maxDurationMs } = this.options;
    line.guard = new SocketGuard(socket, capitalizesHeaders);
    line.isExpired = false;
    if (!maxDurationMs) return;
    line.expiry = this.clock.after(maxDurationMs, () => {
      line.isExpired = true;
      this.discardIfIdle(line);
    });
  }

  private disconnected(line: Line, error: Error): void {
    line.guard = undefined;
    line.responses = 0;
    line.expiry?.cancel();
    if (!this.discardIfIdle(line)) this.isUnruly ||= isFromSocket(error);
  }

  private discardIfIdle(line: Line): boolean {
    const place = this.idle.indexOf(line);
    if (place < 0) return false;
    this.idle.splice(place, 1);
    this.discard(line);
    return true;
  }

  private expectTurnEnd(): void {
    if (this.isTurnEnding) return;
    this.isTurnEnding = true;
    setImmediate(this.endTurn);
  }

  /**
   * undici writes a request that it is given here after the next poll, which finds out a line that
   * the server closed while we were busy. This also runs before undici would let a line go idle.
   */
  private readonly endTurn = (): void => {
    const { held, waiting, idle } = this;
    // The list grows if one fails at once, and its caller sends another.
    for (const errand of held) send(errand);
    while (held.length > 0) held.pop();
    this.isTurnEnding = false;
    this.rest(this.unproven);
    this.rest(this.fresh);
    for (const errand of waiting) {
      if (idle.length === 0 && !this.hasRoom) break;
      waiting.delete(errand);
      this.assign(errand);
    }
    if (this.closed) void this.close();
  };

  private rest(lines: Line[]): void {
    for (let line = lines.pop(); line; line = lines.pop()) {
      if (line.guard && !line.isExpired) this.idle.push(line);
      else this.discard(line);
    }
  }

  private settle(): void {
    if (this.lines.size + this.closingClients + this.waiting.size === 0) this.closed?.resolve();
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
