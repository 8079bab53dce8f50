import type { Dispatcher } from 'undici';
import { meshOrDefault } from '../client/default-client';
import { BaseDispatcher, errors } from '../upstream/http/undici';
import { HandlerSink, InFlight } from './dispatcher/handler';
import { DefaultFallback } from './dispatcher/fallback';
import { checkOptions, MeshHosts, type MeshHttpOptions, requireNode } from './options';
import { HttpRouter } from './router';

export interface MeshDispatcherOptions extends MeshHttpOptions {
  /**
   * Takes all other requests, and is not closed with this one. By default, the global dispatcher,
   * or the one that was global before this one.
   */
  readonly fallback?: Dispatcher;
}

/** An undici dispatcher that routes requests by xDS: `fetch('http://orders/', { dispatcher })`. */
export class MeshDispatcher extends BaseDispatcher {
  // `compose()` calls methods through a Proxy, which `#private` members do not allow.
  private readonly options: MeshDispatcherOptions;
  private readonly hosts: MeshHosts;
  private readonly defaultFallback = new DefaultFallback();
  private readonly inFlight = new InFlight();
  private router: HttpRouter | undefined;
  private closing: Promise<void> | undefined;
  private destroying: Promise<void> | undefined;

  /** Connects to nothing until the first request. */
  constructor(options: MeshDispatcherOptions = {}) {
    super();
    requireNode('MeshDispatcher', '`fetch` ignores a dispatcher');
    const { fallback } = options;
    checkOptions(options);
    if (fallback !== undefined && typeof fallback?.dispatch !== 'function') {
      throw new TypeError('`fallback` must be an undici dispatcher');
    }
    this.options = { ...options };
    this.hosts = new MeshHosts(options.hosts);
  }

  get closed(): boolean {
    return this.closing !== undefined || this.destroyed;
  }

  get destroyed(): boolean {
    return this.destroying !== undefined;
  }

  /** @internal undici's WebSocket takes its limits on messages from its dispatcher. */
  get webSocketOptions(): unknown {
    return this.defaultFallback.setting('webSocketOptions', this.options.fallback);
  }

  /** @internal undici's EventSource does the same. */
  get eventSourceOptions(): unknown {
    return this.defaultFallback.setting('eventSourceOptions', this.options.fallback);
  }

  /** Reports every failure to `handler`, and never asks the caller to wait for `drain`. */
  override dispatch(
    options: Dispatcher.DispatchOptions,
    handler: Dispatcher.DispatchHandler,
  ): boolean {
    if (!handler || typeof handler !== 'object') {
      throw new errors.InvalidArgumentError('handler must be an object');
    }
    const sink = new HandlerSink(handler, this.inFlight);
    try {
      if (this.destroying) throw new errors.ClientDestroyedError();
      if (this.closing) throw new errors.ClientClosedError();
      const { origin } = options;
      if (!origin)
        throw new errors.InvalidArgumentError('origin must be a non-empty string or URL');
      const host = this.hosts.hostOf(String(origin));
      if (host === undefined)
        (this.options.fallback ?? this.defaultFallback).dispatch(options, handler);
      else sink.send(host, options, this.openRouter());
    } catch (error) {
      sink.abort(error as Error);
    }
    return true;
  }

  /** Takes no more requests, waits for those in flight, and then frees all that it holds. */
  override close(): Promise<void>;
  override close(callback: () => void): void;
  override close(callback?: () => void): Promise<void> | void {
    this.closing ??= this.destroying ?? this.drain();
    return settle(this.closing, callback);
  }

  /** Fails the requests in flight with `error`, and frees all that it holds. */
  override destroy(error?: Error | null): Promise<void>;
  override destroy(callback: () => void): void;
  override destroy(error: Error | null, callback: () => void): void;
  override destroy(
    first?: Error | null | (() => void),
    callback?: () => void,
  ): Promise<void> | void {
    if (typeof first === 'function') return this.destroy(null, first);
    if (!this.destroying) {
      const error = first ?? new errors.ClientDestroyedError();
      // It is set first, since a handler may answer its failure with another request.
      this.destroying = Promise.resolve().then(async () => {
        await Promise.all([this.router?.destroy(error), this.defaultFallback.destroy(error)]);
      });
      this.inFlight.abort(error);
    }
    return settle(this.destroying, callback);
  }

  private async drain(): Promise<void> {
    await Promise.all([this.inFlight.drained(), this.defaultFallback.close()]);
    await (this.destroying ?? this.router?.close());
  }

  private openRouter(): HttpRouter {
    return (this.router ??= new HttpRouter(meshOrDefault(this.options.client), this.options));
  }
}

function settle(done: Promise<void>, callback?: (error?: unknown) => void): Promise<void> | void {
  if (!callback) return done;
  done.then(() => callback(null), callback);
}
