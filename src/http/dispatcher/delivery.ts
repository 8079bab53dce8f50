import { IncomingMessage, STATUS_CODES } from 'node:http';
import { type Duplex, Readable } from 'node:stream';
import type { Dispatcher } from 'undici';
import type { HeaderList } from '../../routing/http-headers';
import type { Failure, Flow, ResponseSink } from '../../routing/http-response';
import { errors } from '../../upstream/http/undici';
import type { HttpRouter } from '../router';
import { CallerTimeouts } from './caller-timeouts';
import { toObject, toRaw, toRawFor } from './handler-headers';
import type { InFlight } from './in-flight';
import { toRequest } from './options';

/** Hands one response to an undici handler of either kind, and is that handler's controller. */
export class Delivery implements ResponseSink, Dispatcher.DispatchController {
  aborted = false;
  paused = false;
  reason: Error | null = null;
  place = -1;
  /** As undici tells them apart. */
  private readonly isNew: boolean;
  private headers: HeaderList | undefined = undefined;
  private trailers: HeaderList | undefined = undefined;
  private flow: Flow | undefined = undefined;
  private upload: Readable | undefined = undefined;
  private timeouts: CallerTimeouts | undefined = undefined;
  private wantsUpgrade = false;
  private done = false;

  constructor(
    private readonly handler: Dispatcher.DispatchHandler,
    private readonly inFlight: InFlight,
  ) {
    this.isNew = handler.onRequestStart !== undefined;
  }

  get rawHeaders(): Buffer[] | null {
    return this.headers ? toRaw(this.headers) : null;
  }

  get rawTrailers(): Buffer[] | null {
    return this.trailers ? toRaw(this.trailers) : null;
  }

  /** The handler is started first, so that it can abort a request that waits for routes. */
  send(host: string, options: Dispatcher.DispatchOptions, router: HttpRouter): void {
    const { handler } = this;
    if (options.headersTimeout || options.bodyTimeout) {
      this.timeouts = new CallerTimeouts(options, router.targets.clock, error => this.abort(error));
    }
    const request = toRequest(host, options, this.timeouts);
    this.inFlight.add(this);
    this.wantsUpgrade = request.upgrade !== undefined;
    if (options.body instanceof Readable) {
      this.upload = options.body.on('error', error => this.abort(error));
    }
    if (this.isNew) handler.onRequestStart?.(this, {});
    else handler.onConnect?.(reason => this.abort(reason));
    if (this.done) return;
    const flow = (this.flow = router.send(request, this));
    if (this.reason) flow.abort(this.reason);
    else if (this.paused) flow.pause();
  }

  pause(): void {
    this.paused = true;
    this.timeouts?.pause();
    if (!this.done) this.flow?.pause();
  }

  resume(): void {
    if (!this.paused) return;
    this.paused = false;
    this.timeouts?.resume();
    if (!this.done) this.flow?.resume();
  }

  abort(reason: Error | undefined): void {
    if (this.done) return;
    this.aborted = true;
    this.reason = reason ?? new errors.RequestAbortedError();
    this.finish();
    this.flow?.abort(this.reason);
    this.report(this.reason);
  }

  inform(status: number, headers: HeaderList): void {
    if (this.done) return;
    const { handler } = this;
    const text = STATUS_CODES[status] ?? '';
    try {
      this.headers = headers;
      if (this.isNew) handler.onResponseStart?.(this, status, toObject(headers), text);
      else handler.onHeaders?.(status, toRaw(headers), () => this.resume(), text);
    } catch (error) {
      this.abort(error as Error);
    }
  }

  start(status: number, headers: HeaderList, statusText = STATUS_CODES[status] ?? ''): void {
    if (this.done) return;
    const { handler } = this;
    try {
      // A handler that takes only an upgrade would otherwise wait for ever.
      if (this.wantsUpgrade && !handler.onHeaders && !handler.onResponseStart) {
        throw new errors.SocketError('bad upgrade');
      }
      this.timeouts?.received();
      handler.onResponseStarted?.();
      this.headers = headers;
      if (this.isNew) handler.onResponseStart?.(this, status, toObject(headers), statusText);
      else if (
        handler.onHeaders?.(status, toRawFor(handler, headers), () => this.resume(), statusText) ===
        false
      )
        this.pause();
    } catch (error) {
      this.abort(error as Error);
    }
  }

  data(chunk: Buffer): void {
    if (this.done) return;
    this.timeouts?.received();
    try {
      if (this.isNew) this.handler.onResponseData?.(this, chunk);
      else if (this.handler.onData?.(chunk) === false) this.pause();
    } catch (error) {
      this.abort(error as Error);
    }
  }

  end(trailers: HeaderList | undefined): void {
    if (this.done) return;
    this.finish();
    try {
      this.trailers = trailers;
      if (this.isNew) this.handler.onResponseEnd?.(this, trailers ? toObject(trailers) : {});
      else this.handler.onComplete?.((this.rawTrailers ?? []) as unknown as string[]);
    } catch (error) {
      this.report(error as Error);
    }
  }

  upgrade(status: number, headers: HeaderList, socket: Duplex): void {
    if (this.done) return void socket.destroy();
    this.finish();
    try {
      this.headers = headers;
      if (this.isNew) this.handler.onRequestUpgrade?.(this, status, toObject(headers), socket);
      else this.handler.onUpgrade?.(status, toRaw(headers), socket);
    } catch (error) {
      socket.destroy();
      this.report(error as Error);
    }
  }

  fail({ error }: Failure): void {
    if (this.done) return;
    this.finish();
    this.report(error);
  }

  private finish(): void {
    this.done = true;
    this.timeouts?.stop();
    this.inFlight.delete(this);
  }

  private report(error: Error): void {
    // A server's request would take with it the socket that its response needs.
    if (!(this.upload instanceof IncomingMessage)) this.upload?.destroy();
    try {
      if (this.isNew) this.handler.onResponseError?.(this, error);
      else this.handler.onError?.(error);
    } catch (thrown) {
      // The caller's own fault, which must not unwind through other requests' state.
      process.nextTick(() => {
        throw thrown;
      });
    }
  }
}
