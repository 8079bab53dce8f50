import type { RuntimeLayer as LayerConfig } from '../bootstrap/envoy-config';
import type { ConfigSource } from '../resources/model/config-source';
import type { RuntimeLayer, RuntimeValue } from '../resources/model/runtime';
import { fractionOf, integerOf } from '../resources/runtime';
import { RuntimeType } from '../resources/types';
import type { Timer } from '../util/clock';
import type { Environment, Runtime, RuntimeSnapshot } from '../util/environment';
import { quote } from '../util/text';
import type { Subscription } from '../watchers/store/entry';
import type { Resources } from '../watchers/store/store';

const INITIAL_FETCH_TIMEOUT_MS = 15_000;

type Values = RuntimeLayer['values'];
type Rtds = { readonly name: string; readonly source?: ConfigSource };

class Snapshot implements RuntimeSnapshot {
  /** `layers` has the one that wins first. */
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

/** A bootstrap's `layered_runtime`. Once started, it stays subscribed until the client closes. */
export class LayeredRuntime implements Runtime {
  snapshot: Snapshot;
  private readonly layers: readonly Layer[];
  private readonly awaited: Set<Layer>;
  private readonly listeners = new Set<() => void>();
  private started = false;
  private due = false;

  constructor(
    configs: readonly LayerConfig[],
    private readonly client: { readonly resources: Resources; readonly env: Environment },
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
