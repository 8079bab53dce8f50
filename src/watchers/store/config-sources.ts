import { BOOTSTRAP_FEATURES } from '../../resources/bootstrap-features';
import type { Source } from '../../resources/delivery';
import type { ConfigSource, Transport } from '../../resources/model/config-source';
import type { ResourceType } from '../../resources/resource-type';
import type { ValidationContext } from '../../resources/validation';
import { canonicalName } from '../../resources/xdstp';
import type { Environment } from '../../util/environment';
import { messageOf, XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { Subscriber, Subscription } from './entry';
import { failedSubscription, Store } from './store';

/** A source that is in use, and the store of what it has sent. */
interface OpenSource {
  /** Follows on from the ids of the bootstrap's servers, and is never used again. */
  readonly id: number;
  readonly kind: Exclude<Transport['kind'], 'ads'> | 'static';
  readonly config: ConfigSource | undefined;
  readonly source: Source;
  readonly store: Store;
}

interface ConfigSourcesOptions {
  readonly firstId: number;
  readonly context: ValidationContext;
  readonly env: Environment;
  /** Loads on first use. Its methods throw an Error that names the problem. */
  readonly factory: () => {
    checkServes(config: ConfigSource, typeUrl: string): void;
    create(config: ConfigSource): Source;
    release(source: Source): void;
  };
  /** Called just before a source that has lost its last subscriber is closed. */
  readonly onUnused: (id: number) => void;
}

/** Every source besides ADS. Equal ones share a store, which lasts while it has a subscriber. */
export class ConfigSources {
  readonly open = new Map<number, OpenSource>();
  private readonly byKey = new Map<string, OpenSource>();
  private nextId: number;

  constructor(private readonly options: ConfigSourcesOptions) {
    this.nextId = options.firstId;
  }

  subscribe<T>(
    type: ResourceType<T>,
    name: string,
    subscriber: Subscriber<T>,
    config: ConfigSource,
  ): Subscription<T> {
    // Running short of descriptors to load it with is no fault of the source.
    const factory = this.options.factory();
    let store: Store;
    try {
      factory.checkServes(config, type.typeUrl);
      ({ store } = this.byKey.get(config.key) ?? this.start(config));
    } catch (cause) {
      const problem = `${type.label} ${quote(name)} cannot come from ${config.description}: ${messageOf(cause)}`;
      return failedSubscription(name, new XdsError('NO_SOURCE', problem, { cause }));
    }
    return store.subscribe(type, name, subscriber, config);
  }

  /** A store of resources that the bootstrap holds, which lasts as long as the client. */
  addStatic(source: Source): Store {
    return this.add('static', source, undefined).store;
  }

  /** The source that something already gets this resource from. */
  sourceOf({ typeUrl }: ResourceType<unknown>, name: string): ConfigSource | undefined {
    const canonical = canonicalName(name);
    for (const { store, config } of this.byKey.values()) {
      if (store.tables.get(typeUrl)?.entries.get(canonical)?.subscriptions) return config;
    }
    return undefined;
  }

  private start(config: ConfigSource): OpenSource {
    const { transport, key } = config;
    const { factory, onUnused } = this.options;
    if (transport.kind === 'ads') throw new Error('it is not a source of its own');
    const opened = this.add(transport.kind, factory().create(config), config);
    this.byKey.set(key, opened);
    opened.store.onUnused = () => {
      if (this.byKey.get(key) !== opened) return;
      this.byKey.delete(key);
      this.open.delete(opened.id);
      onUnused(opened.id);
      opened.store.close();
      factory().release(opened.source);
    };
    return opened;
  }

  private add(kind: OpenSource['kind'], source: Source, config?: ConfigSource): OpenSource {
    const id = this.nextId++;
    const context = {
      ...this.options.context,
      features: config?.features ?? BOOTSTRAP_FEATURES,
      server: kind === 'GRPC' || kind === 'DELTA_GRPC' ? id : undefined,
      source: config,
    };
    const opened = {
      id,
      kind,
      config,
      source,
      store: new Store(source, context, this.options.env),
    };
    this.open.set(id, opened);
    return opened;
  }
}
