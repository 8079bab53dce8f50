import type { Dispatcher } from 'undici';
import { Agent, globalDispatcher, unwrap } from '../../upstream/http/undici';

/** Marks a request's options with the `DefaultFallback` that passed it on, and the dispatcher it chose. */
const SENT = Symbol('sent');

type Options = Dispatcher.DispatchOptions & { [SENT]?: { by: DefaultFallback; to: Dispatcher } };

/**
 * Sends the requests that are not for the mesh where they would have gone without it: to the global
 * dispatcher, which may be an egress proxy. If that leads to the mesh's dispatcher, they go to the
 * one that was global when the mesh's was made.
 */
export class DefaultFallback {
  /** It serves a process that has no global dispatcher. */
  private readonly agent = new Agent();
  private readonly replaced = globalDispatcher();
  /** Global dispatchers, such as a `RetryAgent`, that were seen to hand requests back. */
  private readonly wrappers = new WeakSet<Dispatcher>();
  private isClosed = false;

  dispatch(options: Options, handler: Dispatcher.DispatchHandler): void {
    const sent = options[SENT];
    if (sent?.by === this) this.wrappers.add(sent.to);
    const current = globalDispatcher();
    const isOurs = current && (fallbackOf(current) === this || this.wrappers.has(current));
    const to = this.open(isOurs || sent ? this.replaced : current);
    const marked: Options = { ...options, [SENT]: { by: this, to } };
    to.dispatch(marked, unwrap(handler));
  }

  /** Gives a limit that undici reads from a dispatcher, as it was before the mesh's took its place. */
  setting(name: string, dispatcher = this.replaced): unknown {
    return (dispatcher && Reflect.get(dispatcher, name)) ?? Reflect.get(this.agent, name);
  }

  close(): Promise<void> {
    this.isClosed = true;
    return this.agent.close();
  }

  destroy(error: Error): Promise<void> {
    this.isClosed = true;
    return this.agent.destroy(error);
  }

  /** A mesh's dispatcher that has closed gives way to the one that it replaced. */
  private open(dispatcher: Dispatcher | undefined): Dispatcher {
    const other = dispatcher && fallbackOf(dispatcher);
    return other?.isClosed ? this.open(other.replaced) : (dispatcher ?? this.agent);
  }
}

/** Gives the default fallback of a `MeshDispatcher`, or of what its `compose()` returned. */
function fallbackOf(dispatcher: Dispatcher): DefaultFallback | undefined {
  const fallback: unknown = Reflect.get(dispatcher, 'defaultFallback');
  return fallback instanceof DefaultFallback ? fallback : undefined;
}
