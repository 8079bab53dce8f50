import type { AsyncResource } from 'node:async_hooks';
import type { Duplex } from 'node:stream';
import type { Dispatcher } from 'undici';
import type { ClientPool, Errand, Line } from './client-pool';
import type { HeaderDecoder } from './header-decoder';
import type { Controller, ResponseHandler } from './sender';

function isFromSocket(error: Error): boolean {
  return error instanceof Error && ('syscall' in error || error.name === 'HTTPParserError');
}

/** A handler of undici's old kind. For the new kind, undici parses headers into an object. */
export class RawHandler implements Errand, Controller {
  line: Line | undefined = undefined;
  reusesLine = false;
  private paused = false;
  private stop: ((reason: Error) => void) | undefined = undefined;
  private proceed: (() => void) | undefined = undefined;

  constructor(
    readonly options: Dispatcher.DispatchOptions,
    readonly scope: AsyncResource | undefined,
    private readonly handler: ResponseHandler,
    private readonly decoder: HeaderDecoder,
    private readonly pool: ClientPool,
  ) {}

  pause(): void {
    this.paused = true;
  }

  resume(): void {
    if (!this.paused) return;
    this.paused = false;
    this.proceed?.();
  }

  abort(reason: Error): void {
    this.stop?.(reason);
  }

  onConnect(abort: (reason: Error) => void): void {
    this.stop = abort;
    this.handler.onRequestStart(this);
  }

  onHeaders(status: number, raw: Buffer[], resume: () => void, text: string): boolean {
    this.proceed = resume;
    this.handler.onResponseStart(status, this.decoder.decode(raw), text);
    return !this.paused;
  }

  onUpgrade(status: number, raw: Buffer[] | string[] | null, socket: Duplex): void {
    this.discardLine();
    this.handler.onRequestUpgrade(status, this.decoder.decode((raw ?? []) as Buffer[]), socket);
  }

  onData(chunk: Buffer): boolean {
    this.handler.onResponseData(chunk);
    return !this.paused;
  }

  /** Trailers are Buffers, whatever undici's types say. */
  onComplete(raw: readonly unknown[] | null): void {
    if (this.line) this.pool.release(this.line);
    this.line = undefined;
    this.handler.onResponseEnd(raw?.length ? this.decoder.decode(raw as Buffer[]) : undefined);
  }

  onError(error: Error): void {
    this.discardLine();
    // A server may reset a connection, or send it rubbish, between one request and the next.
    const isStale = this.reusesLine && !this.stop && isFromSocket(error);
    if (!isStale || !this.pool.resend(this)) this.handler.onResponseError(error);
  }

  private discardLine(): void {
    if (this.line) this.pool.discard(this.line);
    this.line = undefined;
  }
}
