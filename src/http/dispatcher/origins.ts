// Which origins are in the mesh, and where requests for the others go.
import type { Dispatcher } from 'undici';
import { Agent, errors, globalDispatcher, unwrap } from '../../upstream/http/undici';
import { hostMatcher, nameOf } from '../../util/host-patterns';

type Test = (host: string) => boolean;

/** Decides which origins are in the mesh. */
export class MeshHosts {
  private readonly includes: Test | undefined;
  private lastOrigin: string | undefined;
  private lastHost: string | undefined;

  constructor(hosts: readonly string[] | Test | undefined) {
    if (hosts === undefined || typeof hosts === 'function') this.includes = hosts;
    else if (Array.isArray(hosts)) this.includes = hostMatcher(hosts, '`hosts`');
    else throw new TypeError('`hosts` must be an array or a function');
  }

  /** Gives the origin's host, with any port but 80, or undefined if it is not in the mesh. */
  hostOf(origin: string | URL | undefined): string | undefined {
    if (!origin) throw new errors.InvalidArgumentError('origin must be a non-empty string or URL');
    const text = String(origin);
    if (text !== this.lastOrigin) {
      const url = new URL(text);
      this.lastOrigin = text;
      this.lastHost =
        url.protocol === 'http:' ? nameOf(url) + (url.port && `:${url.port}`) : undefined;
    }
    const { lastHost: host, includes } = this;
    return host !== undefined && (!includes || includes(host)) ? host : undefined;
  }
}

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
