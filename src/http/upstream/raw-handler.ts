import type { AsyncResource } from 'node:async_hooks';
import type { Duplex } from 'node:stream';
import type { Dispatcher } from 'undici';
import { LeanSocket } from '../../security/dial/lean-socket';
import { HeaderList } from '../headers';
import { type ClientPool, type Errand, isFromSocket, type Line } from './client-pool';
import type { HeaderDecoder } from './header-decoder';
import type { Controller, ResponseHandler } from './sender';

/** A handler of undici's old kind. For the new kind, undici parses headers into an object. */
export class RawHandler implements Errand, Controller {
  line: Line | undefined = undefined;
  reusesLine = false;
  private paused = false;
  private rawHeaders: readonly Buffer[] | undefined = undefined;
  private bodyBytes = 0;
  /** Read at the first pause. NaN if there is none. */
  private declaredBytes: number | undefined = undefined;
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
    this.rawHeaders = raw;
    this.handler.onResponseStart(status, this.decoder.decode(raw), text);
    return !this.paused;
  }

  onUpgrade(status: number, raw: Buffer[] | string[] | null, socket: Duplex): void {
    this.discardLine();
    if (socket instanceof LeanSocket) socket.isDrained = false;
    this.handler.onRequestUpgrade(status, this.decoder.decode((raw ?? []) as Buffer[]), socket);
  }

  onData(chunk: Buffer): boolean {
    this.bodyBytes += chunk.length;
    this.handler.onResponseData(chunk);
    // Paused on the last byte, undici would take a close that follows for a body cut short.
    return !this.paused || this.bodyBytes === (this.declaredBytes ??= this.contentLength());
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

  private contentLength(): number {
    const headers = new HeaderList(this.decoder.decode(this.rawHeaders ?? []));
    return Number(headers.get('content-length'));
  }

  private discardLine(): void {
    if (this.line) this.pool.discard(this.line);
    this.line = undefined;
  }
}
