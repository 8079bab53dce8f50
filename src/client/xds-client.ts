import { loadBootstrap } from '../bootstrap';
import type { XdsDump } from '../inspect/dump';
import type { ExplainOptions, Explanation } from '../inspect/explain';
import type { TargetSnapshot } from '../resources/model/target';
import { RULES } from '../resources/profile';
import type { ResourceType } from '../resources/resource-type';
import { Log } from '../util/log';
import { ResourceWatch } from '../watchers/resource-watch';
import type { Watch } from '../watchers/watch';
import type { XdsClientEvents } from './events';
import { Mesh } from './mesh';
import { checkMeterProvider, type XdsClientOptions } from './options';
import { watchTarget, whenReady } from './ready';
import { createFlags, type RuntimeFlags } from './runtime-flags';

type Listener<E extends keyof XdsClientEvents> = (event: XdsClientEvents[E]) => unknown;

/** A connection to an xDS control plane, and the resources that it has sent. */
export class XdsClient {
  readonly #mesh: Mesh;
  #flags: RuntimeFlags | undefined;

  /** Reads the bootstrap, and throws an `XdsError` if it is unusable. Connects on first use. */
  constructor(options: XdsClientOptions = {}) {
    const { profile, maxResponseBytes: limit } = options;
    if (profile !== undefined && !Object.hasOwn(RULES, profile)) {
      throw new TypeError('`profile` must be "grpc" or "envoy"');
    }
    if (limit !== undefined && !(Number.isSafeInteger(limit) && limit > 0)) {
      throw new TypeError('`maxResponseBytes` must be a positive integer');
    }
    checkMeterProvider(options.meterProvider);
    const log = new Log(options.logger);
    this.#mesh = new Mesh(loadBootstrap(options.bootstrap, log), options, log);
  }

  /** @internal */
  static meshOf(client: XdsClient): Mesh {
    return client.#mesh;
  }

  /** The values of the bootstrap's runtime layers, to use as feature flags. */
  get runtime(): RuntimeFlags {
    return (this.#flags ??= createFlags(this.#mesh));
  }

  /** Watches one resource, or with `'*'` all of its type. */
  watch<T>(type: ResourceType<T>, name: string): Watch<T> {
    if (typeof type?.decode !== 'function') {
      throw new TypeError('`type` must be a resource type, such as ClusterType');
    }
    return new ResourceWatch(this.#mesh, this.#mesh.watched, type, nonEmpty(name));
  }

  /** Watches the routes, clusters and endpoints of `orders` or `xds:///orders` as one value. */
  watchTarget(target: string): Watch<TargetSnapshot> {
    return watchTarget(this.#mesh, nonEmpty(target));
  }

  /**
   * Resolves once a target's configuration has all arrived. Rejects as soon as the target is known
   * to be broken, but waits for an unreachable control plane until `signal` aborts.
   */
  async ready(target: string, options: { signal?: AbortSignal } = {}): Promise<TargetSnapshot> {
    return whenReady(this.#mesh, nonEmpty(target), options.signal);
  }

  /** Where a request to `target` would go, or else the first link of the chain that is broken. */
  async explain(target: string, options?: ExplainOptions): Promise<Explanation> {
    const { explain } = require('../inspect/explain') as typeof import('../inspect/explain');
    return explain(this.#mesh, nonEmpty(target), options);
  }

  /** Listens for an event. That neither connects the client nor keeps the process alive. */
  on<E extends keyof XdsClientEvents>(event: E, listener: Listener<E>): this {
    this.#mesh.reporting.events.add(event, listener, false);
    return this;
  }

  /** Listens for the next event of a kind. */
  once<E extends keyof XdsClientEvents>(event: E, listener: Listener<E>): this {
    this.#mesh.reporting.events.add(event, listener, true);
    return this;
  }

  /** Removes a listener that `on` or `once` added. */
  off<E extends keyof XdsClientEvents>(event: E, listener: Listener<E>): this {
    this.#mesh.reporting.events.remove(event, listener);
    return this;
  }

  /** The state of every server and resource, as plain JSON. */
  dump(): XdsDump {
    const { dumpMesh } = require('../inspect/dump') as typeof import('../inspect/dump');
    return dumpMesh(this.#mesh);
  }

  /**
   * Ends every watch and stream. New calls on channels that use this client fail. Resolves once any
   * last load report and metrics are sent, or after about a second.
   */
  close(): Promise<void> {
    this.#mesh.close();
    return this.#mesh.drained();
  }
}

function nonEmpty(name: string): string {
  if (typeof name !== 'string' || !name) throw new TypeError('The name must be a non-empty string');
  return name;
}
