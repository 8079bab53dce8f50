import type { EnvoyConfig } from '../../bootstrap/envoy-config';
import type { ConfigSource } from '../../resources/model/config-source';
import type { ResourceType } from '../../resources/resource-type';
import { ClusterType, ListenerType } from '../../resources/types';
import { StaticSource } from '../../sources/static';
import type { Subscriber, Subscription } from '../../watchers/store/entry';
import type { Resources } from '../../watchers/store/store';
import { BOOTSTRAP_FEATURES } from '../config-sources';
import type { Mesh } from '../mesh';
import { contextOf } from '../server';
import { Catalog } from './catalog';

/** A client's resources under an Envoy bootstrap, which says where Listeners and Clusters are. */
export class EnvoyResources implements Resources {
  /** Unset until the first subscription, before which a client does no I/O. */
  private catalogs: Map<ResourceType<unknown>, Catalog> | undefined;

  constructor(
    private readonly config: EnvoyConfig,
    private readonly dynamic: Resources,
    private readonly mesh: Mesh,
  ) {}

  subscribe<T>(
    type: ResourceType<T>,
    name: string,
    subscriber: Subscriber<T>,
    source?: ConfigSource,
  ): Subscription<T> {
    const catalog = (this.catalogs ?? this.start()).get(type);
    if (!catalog) return this.dynamic.subscribe(type, name, subscriber, source);
    return catalog.subscribe(name, subscriber) as Subscription<T>;
  }

  private start(): Map<ResourceType<unknown>, Catalog> {
    const { config, mesh } = this;
    const { staticClusters, staticListeners, cds, lds, unreadable } = config;
    // Clusters first, as Envoy asks for them.
    const kinds = [
      { type: ClusterType, statics: staticClusters, source: cds, field: 'cds_config' },
      { type: ListenerType, statics: staticListeners, source: lds, field: 'lds_config' },
    ];
    const encoded = kinds.flatMap(({ type: { typeUrl }, statics }) =>
      [...statics.values()].map(bytes => ({ typeUrl, bytes })),
    );
    const store = mesh.storeFor(new StaticSource(encoded, mesh.env));
    const context = contextOf(mesh.settings, BOOTSTRAP_FEATURES, undefined, undefined);
    const catalogs = (this.catalogs = new Map<ResourceType<unknown>, Catalog>());
    for (const kind of kinds) {
      const settings = { ...kind, unreadable, failsFast: kind.type === ListenerType };
      const catalog = new Catalog(settings, store, this.dynamic);
      catalogs.set(kind.type, catalog);
      if (mesh.settings.rules.subscribesToAll) catalog.fetchAll(context);
    }
    return catalogs;
  }
}
