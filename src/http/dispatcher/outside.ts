import type { Dispatcher } from 'undici';
import { Agent, globalDispatcher, unwrap } from '../../upstream/http/undici';

/** Marks a request's options with the `Outside` that passed it on, and the dispatcher it chose. */
const SENT = Symbol('sent');

type Options = Dispatcher.DispatchOptions & { [SENT]?: { by: Outside; to: Dispatcher } };

/**
 * Sends the requests that are not for the mesh where they would have gone without it: to the global
 * dispatcher, which may be an egress proxy. If that leads to the mesh's dispatcher, they go to the
 * one that was global when the mesh's was made.
 */
export class Outside {
  /** For a process that has no global dispatcher. */
  private readonly agent = new Agent();
  private readonly replaced = globalDispatcher();
  /** Global dispatchers, such as a `RetryAgent`, that were seen to hand requests back. */
  private readonly wrappers = new WeakSet<Dispatcher>();
  private isClosed = false;

  dispatch(options: Options, handler: Dispatcher.DispatchHandler): void {
    const sent = options[SENT];
    if (sent?.by === this) this.wrappers.add(sent.to);
    const current = globalDispatcher();
    const isOurs = current && (outsideOf(current) === this || this.wrappers.has(current));
    const to = this.open(isOurs || sent ? this.replaced : current);
    const marked: Options = { ...options, [SENT]: { by: this, to } };
    to.dispatch(marked, unwrap(handler));
  }

  /** A limit that undici reads from a dispatcher, as it was before the mesh's took its place. */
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
    const other = dispatcher && outsideOf(dispatcher);
    return other?.isClosed ? this.open(other.replaced) : (dispatcher ?? this.agent);
  }
}

/** That of a `MeshDispatcher`, or of what its `compose()` returned. */
function outsideOf(dispatcher: Dispatcher): Outside | undefined {
  const outside: unknown = Reflect.get(dispatcher, 'outside');
  return outside instanceof Outside ? outside : undefined;
}
