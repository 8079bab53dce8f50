import { BOOTSTRAP_FEATURES } from '../resources/bootstrap-features';
import type { Source } from '../resources/delivery';
import type { ApiTransport, ConfigSource, Transport } from '../resources/model/config-source';
import type { ResourceType } from '../resources/resource-type';
import type { ServerFeatures } from '../resources/server-features';
import { ClusterType } from '../resources/types';
import { canonicalName } from '../resources/xdstp';
import { ServerChannel } from '../rpc/server-channel';
import type { ServerConfig } from '../rpc/server-config';
import { FileSource } from '../sources/file';
import type { Link } from '../sources/grpc/discovery-stream';
import { type Candidate, PerTypeSource } from '../sources/grpc/per-type';
import { pathOf } from '../sources/services';
import { atLeastOne } from '../util/arrays';
import { messageOf, XdsError } from '../util/errors';
import { quote } from '../util/text';
import type { Subscriber, Subscription } from '../watchers/store/entry';
import { Store } from '../watchers/store/store';
import { failedSubscription } from '../watchers/store/unlisted';
import { resolveServer } from './management';
import type { Mesh } from './mesh';
import { createRestSource } from './rest';
import { contextOf } from './server';

export { BOOTSTRAP_FEATURES };

/** A source that is in use, and what it has sent. */
export interface OpenSource {
  /** Follows on from the ids of the bootstrap's servers, and is never used again. */
  readonly id: number;
  readonly kind: Exclude<Transport['kind'], 'ads'> | 'static';
  readonly config: ConfigSource | undefined;
  readonly source: Source;
  readonly store: Store;
}

/** Every source besides ADS. Equal ones share a store, which lasts while it has a subscriber. */
export class ConfigSources {
  readonly open = new Map<number, OpenSource>();
  private readonly byKey = new Map<string, OpenSource>();
  private readonly channels = new Map<string, { channel: ServerChannel; users: number }>();
  private nextId: number;

  constructor(private readonly mesh: Mesh) {
    this.nextId = mesh.servers.length;
    for (const { config, channel } of mesh.servers) {
      this.channels.set(connectionKey(config), { channel, users: 1 });
    }
  }

  subscribe<T>(
    type: ResourceType<T>,
    name: string,
    subscriber: Subscriber<T>,
    config: ConfigSource,
  ): Subscription<T> {
    let store: Store;
    try {
      const { transport } = config;
      if ('servers' in transport && !pathOf(type.typeUrl, transport.kind)) {
        const isDeltaOnly = pathOf(type.typeUrl, 'DELTA_GRPC') !== undefined;
        throw new Error(`that type is served only by ${isDeltaOnly ? 'DELTA_GRPC or ' : ''}ADS`);
      }
      ({ store } = this.byKey.get(config.key) ?? this.start(config));
    } catch (cause) {
      const problem = `${type.label} ${quote(name)} cannot come from ${config.description}: ${messageOf(cause)}`;
      return failedSubscription(name, new XdsError('NO_SOURCE', problem, { cause }));
    }
    return store.subscribe(type, name, subscriber, config);
  }

  /** A store of resources that the bootstrap holds, which lasts as long as the client. */
  addStatic(source: Source): Store {
    return this.add('static', source, undefined, BOOTSTRAP_FEATURES).store;
  }

  /** The source that something already gets this resource from. */
  sourceOf({ typeUrl }: ResourceType<unknown>, name: string): ConfigSource | undefined {
    const canonical = canonicalName(name);
    for (const { store, config } of this.byKey.values()) {
      if (store.tables.get(typeUrl)?.entries.get(canonical)?.subscribers) return config;
    }
    return undefined;
  }

  /** Where load reports go for the clusters that a source has sent. */
  linkOf(id: number): Link | undefined {
    const { source } = this.open.get(id) ?? {};
    return source instanceof PerTypeSource ? source.linkFor(ClusterType.typeUrl) : undefined;
  }

  get failing(): boolean {
    return [...this.open.values()].some(({ store }) => store.error);
  }

  close(): void {
    for (const { store } of this.open.values()) store.close();
  }

  private start(config: ConfigSource): OpenSource {
    const { transport, key, description, features = BOOTSTRAP_FEATURES } = config;
    const { env, node, rules, maxResponseBytes } = this.mesh.settings;
    let candidates: Candidate[] = [];
    let source: Source;
    if (transport.kind === 'ads') throw new Error('it is not a source of its own');
    if (transport.kind === 'file') {
      source = new FileSource(transport, env, maxResponseBytes);
    } else if (transport.kind === 'REST') {
      source = createRestSource(
        description,
        transport,
        this.resolve(transport, features),
        this.mesh,
      );
    } else {
      candidates = this.resolve(transport, features).map(server => this.borrow(server));
      source = new PerTypeSource(description, atLeastOne(candidates), node, rules, env);
    }
    const opened = this.add(transport.kind, source, config, features);
    this.byKey.set(key, opened);
    opened.store.onUnused = () => {
      if (this.byKey.get(key) !== opened) return;
      this.byKey.delete(key);
      this.open.delete(opened.id);
      this.mesh.services.retire(opened.id);
      opened.store.close();
      for (const candidate of candidates) this.giveBack(candidate);
    };
    return opened;
  }

  private add(
    kind: OpenSource['kind'],
    source: Source,
    config: ConfigSource | undefined,
    features: ServerFeatures,
  ): OpenSource {
    const { settings } = this.mesh;
    const id = this.nextId++;
    const server = source instanceof PerTypeSource ? id : undefined;
    const store = new Store(source, contextOf(settings, features, server, config), settings.env);
    const opened = { id, kind, config, source, store };
    this.open.set(id, opened);
    return opened;
  }

  private resolve(transport: ApiTransport, features: ServerFeatures): ServerConfig[] {
    const { kind, servers, nodeOnFirstMessageOnly } = transport;
    return servers.map(server => ({
      ...resolveServer(server, kind, this.mesh.bootstrap, features),
      nodeOnFirstMessageOnly,
    }));
  }

  private borrow(config: ServerConfig): Candidate {
    const { channelOptions, env } = this.mesh.settings;
    const key = connectionKey(config);
    const shared = this.channels.get(key) ?? {
      channel: new ServerChannel(config, channelOptions, env),
      users: 0,
    };
    shared.users++;
    this.channels.set(key, shared);
    return { config, channel: shared.channel };
  }

  private giveBack({ config }: Candidate): void {
    const key = connectionKey(config);
    const shared = this.channels.get(key);
    if (shared && --shared.users === 0) this.channels.delete(key);
  }
}

/** Equal only for the same address with the same credentials and metadata. */
function connectionKey(config: ServerConfig): string {
  return JSON.stringify({
    ...config,
    apiType: undefined,
    nodeOnFirstMessageOnly: undefined,
    features: undefined,
  });
}
