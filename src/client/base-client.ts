import type { XdsDump } from '../inspect/dump';
import type { ExplainOptions, Explanation } from '../inspect/explain';
import type { TargetSnapshot } from '../resources/model/target';
import type { XdsClientEvents } from '../telemetry/reporter';
import { watchTarget, whenReady } from '../watchers/target-watch';
import type { Watch } from '../watchers/watch';
import type { Mesh } from './mesh';

type Listener<E extends keyof XdsClientEvents> = (event: XdsClientEvents[E]) => unknown;

/** An `XdsClient`, or a `LinkerdClient`. */
export type MeshClient = Pick<BaseClient, 'watchTarget' | 'ready' | 'explain' | 'dump' | 'close'>;

/** What the client of every kind of mesh can do. `Event` names the events that it emits. */
export abstract class BaseClient<Event extends keyof XdsClientEvents = keyof XdsClientEvents> {
  readonly #mesh: Mesh;

  /** @internal */
  constructor(mesh: Mesh) {
    this.#mesh = mesh;
  }

  /** @internal Throws a TypeError unless it is a client. */
  static meshOf(this: void, client: unknown): Mesh {
    if (client instanceof BaseClient) return client.#mesh;
    throw new TypeError('`client` must be an XdsClient or a LinkerdClient');
  }

  /**
   * Watches a target's routes, clusters and endpoints as one value. A target is written as `orders`
   * or `xds:///orders`, or for Linkerd as `host:port` or `linkerd:///host:port`.
   */
  watchTarget(target: string): Watch<TargetSnapshot> {
    return watchTarget(this.#mesh, this.checkName(target));
  }

  /**
   * Resolves once a target's configuration has all arrived. Rejects as soon as the target is known
   * to be broken, but waits for an unreachable control plane until `signal` aborts.
   */
  async ready(target: string, options: { signal?: AbortSignal } = {}): Promise<TargetSnapshot> {
    return whenReady(this.#mesh, this.checkName(target), options.signal);
  }

  /** Where a request to `target` would go, or else the first link of the chain that is broken. */
  async explain(target: string, options?: ExplainOptions): Promise<Explanation> {
    return this.#mesh.provider.explain(this.checkName(target), options);
  }

  /** Listens for an event. That neither connects the client nor keeps the process alive. */
  on<E extends Event>(event: E, listener: Listener<E>): this {
    this.#mesh.reporter.add(event, listener, false);
    return this;
  }

  /** Listens for the next event of a kind. */
  once<E extends Event>(event: E, listener: Listener<E>): this {
    this.#mesh.reporter.add(event, listener, true);
    return this;
  }

  /** Removes a listener that `on` or `once` added. */
  off<E extends Event>(event: E, listener: Listener<E>): this {
    this.#mesh.reporter.remove(event, listener);
    return this;
  }

  /** The state of every server, resource and target, as plain JSON. */
  dump(): XdsDump {
    const { dumpMesh } = require('../inspect/dump') as typeof import('../inspect/dump');
    return dumpMesh(this.#mesh);
  }

  /**
   * Ends every watch and stream. New calls through this client fail. Resolves once any last load
   * report and metrics are sent, or after about a second.
   */
  close(): Promise<void> {
    return this.#mesh.close();
  }

  /** @internal */
  protected checkName(name: string): string {
    if (typeof name === 'string' && name) return name;
    throw new TypeError('The name must be a non-empty string');
  }
}

/** @internal */
export const { meshOf } = BaseClient;
