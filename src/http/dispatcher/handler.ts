import { AsyncResource } from 'node:async_hooks';
import { IncomingMessage, STATUS_CODES } from 'node:http';
import { type Duplex, Readable } from 'node:stream';
import type { Dispatcher } from 'undici';
import type { HeaderList } from '../../routing/http-headers';
import type { Failure, Flow, ResponseSink } from '../../routing/http-response';
import { errors } from '../../upstream/http/undici';
import { MAX_TIMEOUT_MS } from '../../util/clock';
import { IndexedSet } from '../../util/indexed-set';
import type { HttpRouter } from '../router';
import { CallerTimeouts } from './caller-timeouts';
import { toRequest } from './request';

/** Hands one response to an undici handler of either kind, and is that handler's controller. */
export class HandlerSink implements ResponseSink, Dispatcher.DispatchController {
  aborted = false;
  paused = false;
  reason: Error | null = null;
  /** This belongs to `InFlight`. */
  index = -1;
  /** Whether the handler is of undici's new kind, by the test that undici uses. */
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
      // This is the caller's own fault, and must not unwind through other requests' state.
      process.nextTick(() => {
        throw thrown;
      });
    }
  }
}

/**
 * Gives headers to a handler of the old kind. Those behind undici's `request`, `stream` and `pipeline` take text
 * as well as Buffers, which saves encoding each header for them to decode again.
 */
function toRawFor(handler: object, headers: HeaderList): Buffer[] {
  const takesText = handler instanceof AsyncResource && 'responseHeaders' in handler;
  return takesText ? (headers.flat as unknown as Buffer[]) : toRaw(headers);
}

function toRaw({ flat }: HeaderList): Buffer[] {
  return flat.map(text => Buffer.from(text, 'latin1'));
}

function toObject({ flat }: HeaderList): Record<string, string | string[]> {
  const object: Record<string, string | string[]> = {};
  for (let i = 0; i < flat.length; i += 2) {
    const name = flat[i] as string;
    const value = flat[i + 1] as string;
    const known = Object.hasOwn(object, name) ? object[name] : undefined;
    if (Array.isArray(known)) known.push(value);
    else if (name !== '__proto__') object[name] = known === undefined ? value : [known, value];
  }
  return object;
}

/** A dispatcher's requests. They keep the process alive, even while they wait with no socket. */
export class InFlight {
  private readonly requests = new IndexedSet<HandlerSink>();
  /** It is referenced and unreferenced, which costs far less than a timer for each busy spell. */
  private timer: NodeJS.Timeout | undefined;
  private onDrained: (() => void) | undefined;

  add(request: HandlerSink): void {
    if (this.requests.size === 0)
      (this.timer ??= setInterval(() => undefined, MAX_TIMEOUT_MS)).ref();
    this.requests.add(request);
  }

  delete(request: HandlerSink): void {
    if (!this.requests.delete(request) || this.requests.size > 0) return;
    this.timer?.unref();
    this.onDrained?.();
  }

  /** No request may be added after this, or after `abort`. */
  async drained(): Promise<void> {
    if (this.requests.size > 0) await new Promise<void>(resolve => (this.onDrained = resolve));
    clearInterval(this.timer);
  }

  abort(reason: Error): void {
    clearInterval(this.timer);
    for (const request of this.requests.values()) request.abort(reason);
  }
}
