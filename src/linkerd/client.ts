import type { XdsClientEvents } from '../client/events';
import { bindMesh } from '../client/mesh-of';
import { checkMeterProvider } from '../client/options';
import { watchTarget, whenReady } from '../client/ready';
import type { XdsDump } from '../inspect/dump';
import type { ExplainOptions, Explanation } from '../inspect/explain';
import type { TargetSnapshot } from '../resources/model/target';
import type { Watch } from '../watchers/watch';
import { readConfig } from './config';
import { bindContext } from './context';
import { LinkerdMesh } from './mesh';
import type { LinkerdClientOptions } from './options';
import { withoutScheme } from './target-name';

/** `nack` is a message that could not be used. Linkerd's controllers cannot be told so. */
export type LinkerdClientEvents = Pick<XdsClientEvents, 'connection' | 'nack'>;

type Listener<E extends keyof LinkerdClientEvents> = (event: XdsClientEvents[E]) => unknown;

/** A workload's place in a Linkerd mesh: its identity, and what the controllers have sent it. */
export class LinkerdClient {
  readonly #mesh: LinkerdMesh;
  #closing: Promise<unknown> | undefined;

  /**
   * Reads the options and the `LINKERD2_PROXY_*` variables. Throws an `XdsError` if they are
   * unusable.
   */
  constructor(options: LinkerdClientOptions = {}) {
    checkMeterProvider(options.meterProvider);
    this.#mesh = new LinkerdMesh(readConfig(options), options);
    bindMesh(this, this.#mesh);
    bindContext(this, this.#mesh.context);
    if (this.#mesh.context.config.tap) {
      (require('./tap') as typeof import('./tap')).startTap(this.#mesh.context);
    }
  }

  /** Watches the routes, backends and endpoints of `host:port` or `linkerd:///host:port`. */
  watchTarget(target: string): Watch<TargetSnapshot> {
    return watchTarget(this.#mesh, nameOf(target));
  }

  /**
   * Resolves once a target's routes and endpoints have arrived. Rejects as soon as the target is
   * known to be broken, but waits for an unreachable controller until `signal` aborts.
   */
  async ready(target: string, options: { signal?: AbortSignal } = {}): Promise<TargetSnapshot> {
    return whenReady(this.#mesh, nameOf(target), options.signal);
  }

  /** Where a request to `target` would go, or else the first link of the chain that is broken. */
  async explain(target: string, options?: ExplainOptions): Promise<Explanation> {
    const { explain } = require('./inspect/explain') as typeof import('./inspect/explain');
    return explain(this.#mesh, nameOf(target), options);
  }

  /** Listens for an event. That neither connects the client nor keeps the process alive. */
  on<E extends keyof LinkerdClientEvents>(event: E, listener: Listener<E>): this {
    this.#mesh.reporting.events.add(event, listener, false);
    return this;
  }

  /** Listens for the next event of a kind. */
  once<E extends keyof LinkerdClientEvents>(event: E, listener: Listener<E>): this {
    this.#mesh.reporting.events.add(event, listener, true);
    return this;
  }

  /** Removes a listener that `on` or `once` added. */
  off<E extends keyof LinkerdClientEvents>(event: E, listener: Listener<E>): this {
    this.#mesh.reporting.events.remove(event, listener);
    return this;
  }

  /**
   * The state of the controllers, the identity, every target and every served port, as plain JSON.
   */
  dump(): XdsDump {
    const { dumpMesh } = require('../inspect/dump') as typeof import('../inspect/dump');
    return dumpMesh(this.#mesh);
  }

  /** Ends every watch and stream. New calls through this client fail. */
  async close(): Promise<void> {
    this.#mesh.close();
    await (this.#closing ??= Promise.all([this.#mesh.context.close(), this.#mesh.drained()]));
  }
}

function nameOf(name: string): string {
  if (typeof name !== 'string' || !name) throw new TypeError('The name must be a non-empty string');
  return withoutScheme(name);
}
