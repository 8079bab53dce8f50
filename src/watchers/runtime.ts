// A bootstrap's runtime layers, static or from RTDS, and the feature flags that users read.
import { isDeepStrictEqual } from 'node:util';
import { type ConfigSource, INITIAL_FETCH_TIMEOUT_MS } from '../resources/model/config-source';
import {
  booleanOf,
  fractionOf,
  integerOf,
  type RuntimeLayer,
  type RuntimeValue,
} from '../resources/runtime';
import { RuntimeType } from '../resources/types';
import type { Timer } from '../util/clock';
import type { Environment, Runtime, RuntimeSnapshot } from '../util/environment';
import { XdsError } from '../util/errors';
import { quote } from '../util/text';
import type { Subscription } from './store/entry';
import type { Resources } from './store/store';
import { Watch, type WatchOwner } from './watch';

type Values = RuntimeLayer['values'];
type Rtds = { readonly name: string; readonly source?: ConfigSource };

/** @internal */
export type RuntimeLayerConfig = { readonly values: Values } | { readonly rtds: Rtds };

interface RuntimeClient extends WatchOwner {
  readonly env: Environment;
  /** Reading it throws once the client is closed. */
  readonly resources: Resources;
}

class Snapshot implements RuntimeSnapshot {
  /** The first of `layers` that has a key wins. */
  constructor(private readonly layers: readonly Values[]) {}

  get(key: string): RuntimeValue | undefined {
    for (const values of this.layers) if (key in values) return values[key];
    return undefined;
  }

  integer(key: string): number | undefined {
    return integerOf(this.get(key));
  }

  fraction(key: string): number | undefined {
    return fractionOf(this.get(key));
  }
}

interface Layer {
  values: Values | undefined;
  readonly rtds?: Rtds;
  subscription?: Subscription<RuntimeLayer>;
  timer?: Timer;
}

/** @internal Once it is started, it stays subscribed until the client closes. */
export class LayeredRuntime implements Runtime {
  snapshot: Snapshot;
  private readonly layers: readonly Layer[];
  private readonly awaited: Set<Layer>;
  private readonly listeners = new Set<() => void>();
  private started = false;
  private due = false;

  constructor(
    configs: readonly RuntimeLayerConfig[],
    private readonly client: RuntimeClient,
  ) {
    this.layers = configs.map(config =>
      'rtds' in config ? { values: undefined, rtds: config.rtds } : { values: config.values },
    );
    this.awaited = new Set(this.layers.filter(layer => layer.rtds));
    this.snapshot = this.merge();
  }

  get settled(): boolean {
    return this.awaited.size === 0;
  }

  follow(listener: () => void): { cancel(): void } {
    this.start();
    this.listeners.add(listener);
    return { cancel: () => this.listeners.delete(listener) };
  }

  start(): void {
    if (this.started) return;
    this.started = true;
    for (const layer of this.layers) if (layer.rtds) this.fetch(layer, layer.rtds);
  }

  /** Nothing would end an override any more, so only the static layers remain. */
  close(): void {
    this.started = true;
    this.listeners.clear();
    for (const layer of this.layers) {
      layer.timer?.cancel();
      layer.subscription?.cancel();
      if (layer.rtds) layer.values = undefined;
    }
    this.snapshot = this.merge();
  }

  private fetch(layer: Layer, { name, source }: Rtds): void {
    const { resources, env } = this.client;
    const settle = (): void => {
      layer.timer?.cancel();
      if (this.awaited.delete(layer)) this.tellSoon();
    };
    const changed = (): void => {
      const { value, error } = layer.subscription ?? {};
      if (value || (error && error.stage !== 'connection')) settle();
      if (error && !value && error.code !== 'RESOURCE_INVALID') {
        env.log.warn(`The runtime layer ${quote(name)} is empty: ${error.message}`);
      }
      if (layer.values === value?.values) return;
      layer.values = value?.values;
      this.snapshot = this.merge();
      this.tellSoon();
    };
    // The store has such a limit under the profile `envoy` alone.
    const waitMs = source?.initialFetchTimeoutMs ?? INITIAL_FETCH_TIMEOUT_MS;
    if (waitMs > 0) layer.timer = env.clock.after(waitMs, settle);
    layer.subscription = resources.subscribe(RuntimeType, name, { changed }, source);
    changed();
  }

  private merge(): Snapshot {
    return new Snapshot(this.layers.flatMap(({ values }) => (values ? [values] : [])).reverse());
  }

  /** The layers of one response are taken together. */
  private tellSoon(): void {
    if (this.due) return;
    this.due = true;
    queueMicrotask(() => {
      this.due = false;
      for (const listener of [...this.listeners]) if (this.listeners.has(listener)) listener();
    });
  }
}

/** The values of the bootstrap's runtime layers, of which a later one overrides an earlier. */
export interface RuntimeFlags {
  /** The key's value now, or undefined if no layer has it. */
  get(key: string): RuntimeValue | undefined;
  /**
   * A boolean's value, or for a percentage or a fraction a fresh random draw. If the key has none
   * of these, it is `otherwise`, which is false by default.
   */
  enabled(key: string, otherwise?: boolean): boolean;
  /** Watches the key's value, from the time that `ready` resolves. */
  watch(key: string): Watch<RuntimeValue>;
  /** Resolves once every RTDS layer has had its first answer, or its fetch timeout has passed. */
  ready(): Promise<void>;
}

/** @internal */
export function createFlags(runtime: LayeredRuntime, client: RuntimeClient): RuntimeFlags {
  runtime.start();
  const get = (key: string): RuntimeValue | undefined => runtime.snapshot.get(checked(key));
  return {
    get,
    enabled(key, otherwise = false) {
      const value = get(key);
      const fraction = fractionOf(value);
      if (fraction === undefined) return booleanOf(value) ?? otherwise;
      return client.env.random() < fraction;
    },
    watch: key => new KeyWatch(assertOpen(client), runtime, checked(key)),
    ready: () => whenSettled(client, runtime),
  };
}

function checked(key: string): string {
  if (typeof key !== 'string' || !key) throw new TypeError('The key must be a non-empty string');
  return key;
}

function assertOpen(client: RuntimeClient): RuntimeClient {
  void client.resources;
  return client;
}

function whenSettled(client: RuntimeClient, runtime: LayeredRuntime): Promise<void> {
  return new Promise((resolve, reject) => {
    assertOpen(client);
    if (runtime.settled) return resolve();
    const following = runtime.follow(() => {
      if (!runtime.settled) return;
      resolve();
      wait.close();
    });
    // As a watch, it keeps the process alive, and hears if the client closes.
    const wait = {
      close(): void {
        following.cancel();
        client.closed(wait);
        reject(new XdsError('CLIENT_CLOSED', 'The XdsClient was closed'));
      },
    };
    client.opened(wait);
  });
}

class KeyWatch extends Watch<RuntimeValue> {
  readonly #key: string;
  readonly #following: { cancel(): void };
  #value: RuntimeValue | undefined;

  constructor(client: RuntimeClient, runtime: LayeredRuntime, key: string) {
    super(client);
    this.#key = key;
    const look = (): void => {
      const value = runtime.snapshot.get(key);
      if (!runtime.settled || isDeepStrictEqual(value, this.#value)) return;
      this.#value = value;
      if (value === undefined) this.announceRemoval(key);
      else this.announce(value, key);
    };
    this.#following = runtime.follow(look);
    queueMicrotask(look);
  }

  protected current(): Iterable<[string, RuntimeValue]> {
    return this.#value === undefined ? [] : [[this.#key, this.#value]];
  }

  protected stop(): void {
    this.#following.cancel();
  }
}
