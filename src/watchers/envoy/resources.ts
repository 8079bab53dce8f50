// Under an Envoy bootstrap, Listeners and Clusters are static, or come from the one source that
// `dynamic_resources` gives for each.
import { WILDCARD } from '../../resources/delivery';
import type { ConfigSource } from '../../resources/model/config-source';
import type { ResourceType } from '../../resources/resource-type';
import { ClusterType, ListenerType } from '../../resources/types';
import type { ValidationContext } from '../../resources/validation';
import { isXdstp } from '../../resources/xdstp';
import { XdsError } from '../../util/errors';
import { listSome, quote } from '../../util/text';
import type { Change, ResourceState, Subscriber, Subscription } from '../store/entry';
import { failedSubscription, type Resources } from '../store/store';
import { Prefetch } from './prefetch';

/** What a bootstrap says of Listeners and Clusters. */
interface EnvoyConfig {
  readonly staticListeners: ReadonlyMap<string, Uint8Array>;
  readonly staticClusters: ReadonlyMap<string, Uint8Array>;
  readonly unreadable: readonly Readonly<Record<'label' | 'name' | 'problem', string>>[];
  readonly lds?: ConfigSource;
  readonly cds?: ConfigSource;
}

interface CatalogSettings {
  readonly type: ResourceType<unknown>;
  readonly statics: ReadonlyMap<string, Uint8Array>;
  /** Where the dynamic ones come from, if there are any. */
  readonly source: ConfigSource | undefined;
  /** The field of `dynamic_resources` that gives `source`. */
  readonly field: string;
}

export class EnvoyResources implements Resources {
  /** It is unset until the first subscription, before which a client does no I/O. */
  private catalogs: Map<ResourceType<unknown>, Catalog> | undefined;

  constructor(
    private readonly config: EnvoyConfig,
    private readonly dynamic: Resources,
    /** What the bootstrap's own resources are validated in. */
    private readonly context: ValidationContext,
    private readonly storeOf: (statics: { typeUrl: string; bytes: Uint8Array }[]) => Resources,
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
    const { staticClusters, staticListeners, cds, lds, unreadable } = this.config;
    // Envoy asks for Clusters first.
    const kinds = [
      { type: ClusterType, statics: staticClusters, source: cds, field: 'cds_config' },
      { type: ListenerType, statics: staticListeners, source: lds, field: 'lds_config' },
    ];
    const store = this.storeOf(
      kinds.flatMap(({ type: { typeUrl }, statics }) =>
        [...statics.values()].map(bytes => ({ typeUrl, bytes })),
      ),
    );
    const catalogs = (this.catalogs = new Map<ResourceType<unknown>, Catalog>());
    for (const kind of kinds) {
      const catalog = new Catalog(kind, unreadable, store, this.dynamic);
      catalogs.set(kind.type, catalog);
      if (this.context.rules.subscribesToAll) catalog.fetchAll(this.context);
    }
    return catalogs;
  }
}

/** All the Listeners, or all the Clusters. Static ones hide dynamic ones. */
class Catalog {
  readonly subscriptions = new Set<ListedSubscription>();
  private readonly faults = new Map<string, XdsError>();
  private readonly staticNames: ReadonlySet<string>;
  private everything: Subscription<unknown> | undefined;
  /** Whether a response to the wildcard has been taken in, so that what we lack does not exist. */
  private isListed = false;
  private description: string | undefined;

  constructor(
    private readonly settings: CatalogSettings,
    unreadable: EnvoyConfig['unreadable'],
    private readonly staticStore: Resources,
    private readonly dynamic: Resources,
  ) {
    for (const { label, name, problem } of unreadable) {
      if (label !== settings.type.label) continue;
      const message = `${label} ${quote(name)} from the bootstrap was rejected: ${problem}`;
      this.faults.set(name, new XdsError('RESOURCE_INVALID', message));
    }
    this.staticNames = new Set([...settings.statics.keys(), ...this.faults.keys()]);
  }

  /** Subscribes to every one and to all that they name, until the stores close. */
  fetchAll(staticContext: ValidationContext): void {
    const { type, statics, source } = this.settings;
    const forStatics = new Prefetch(type, this.dynamic);
    for (const [name, bytes] of statics) forStatics.delivered(name, bytes, staticContext);
    if (!source) return;
    const prefetch = new Prefetch(type, this.dynamic);
    const subscriber: Subscriber<unknown> = {
      isPassive: true,
      changed: (change, resource) => {
        this.description = undefined;
        prefetch.changed(change, resource);
      },
      delivered: (name, bytes, context) => prefetch.delivered(name, bytes, context),
      listed: () => {
        this.isListed = true;
        for (const each of [...this.subscriptions]) {
          if (this.subscriptions.has(each) && each.error) each.changed('error');
        }
      },
    };
    this.everything = this.dynamic.subscribe(type, WILDCARD, subscriber, source);
  }

  subscribe(name: string, subscriber: Subscriber<unknown>): Subscription<unknown> {
    const { type, statics, source, field } = this.settings;
    if (name === WILDCARD) return this.subscribeToAll(subscriber);
    if (statics.has(name)) return this.staticStore.subscribe(type, name, subscriber);
    const fault = this.faults.get(name);
    if (fault) return failedSubscription(name, fault);
    if (!source) {
      const problem = `${type.label} ${quote(name)} is not in the bootstrap, which has no ${field}`;
      return failedSubscription(
        name,
        new XdsError('RESOURCE_NOT_FOUND', `${problem}. ${this.describe()}`),
      );
    }
    const ask = (asker: Subscriber<unknown>): Subscription<unknown> =>
      this.dynamic.subscribe(type, name, asker, source);
    // A route may arrive just ahead of its Cluster, which therefore gets the usual time to follow.
    if (type !== ListenerType || isXdstp(name)) return ask(subscriber);
    return new ListedSubscription(name, this, subscriber, ask);
  }

  /** What to say of a name that we lack, once it is known not to exist. */
  absence(name: string): string | undefined {
    if (!this.isListed) return undefined;
    return `${this.settings.type.label} ${quote(name)} does not exist. ${this.describe()}`;
  }

  private describe(): string {
    if (this.description) return this.description;
    const { label } = this.settings.type;
    const dynamic = this.everything?.covered().map(({ name }) => name) ?? [];
    const names = [...new Set([...this.staticNames, ...dynamic])].filter(name => name !== WILDCARD);
    return (this.description =
      names.length > 0 ? `The ${label}s are ${listSome(names, quote)}` : `There are no ${label}s`);
  }

  private subscribeToAll(subscriber: Subscriber<unknown>): Subscription<unknown> {
    const { type, source } = this.settings;
    const isDynamic = ({ name }: ResourceState<unknown>): boolean => !this.staticNames.has(name);
    const statics = [...this.staticNames].map(name => this.subscribe(name, subscriber));
    const changed: Subscriber<unknown>['changed'] = (change, resource) => {
      if (isDynamic(resource)) subscriber.changed(change, resource);
    };
    const listed = (): void => subscriber.listed?.();
    const { isPassive } = subscriber;
    const others =
      source && this.dynamic.subscribe(type, WILDCARD, { changed, listed, isPassive }, source);
    return {
      name: WILDCARD,
      value: undefined,
      get error(): XdsError | undefined {
        return others?.error;
      },
      get answered(): boolean {
        return !others || others.answered === true;
      },
      covered: () => [...statics, ...(others?.covered().filter(isDynamic) ?? [])],
      cancel: () => {
        for (const subscription of statics) subscription.cancel();
        others?.cancel();
      },
    };
  }
}

/** A subscription that fails as soon as a response to the wildcard lacks its name. */
class ListedSubscription implements Subscription<unknown>, Subscriber<unknown> {
  private readonly inner: Subscription<unknown>;
  /** It is kept so that an unchanged error keeps its identity. */
  private absent: XdsError | undefined;
  private reported: XdsError | undefined;

  constructor(
    readonly name: string,
    private readonly catalog: Catalog,
    private readonly subscriber: Subscriber<unknown>,
    subscribe: (subscriber: Subscriber<unknown>) => Subscription<unknown>,
  ) {
    this.inner = subscribe(this);
    this.reported = this.error;
    catalog.subscriptions.add(this);
  }

  get value(): unknown {
    return this.inner.value;
  }

  get error(): XdsError | undefined {
    const { value, error } = this.inner;
    if (value !== undefined || (error && error.code !== 'RESOURCE_NOT_FOUND')) return error;
    const message = this.catalog.absence(this.name);
    if (!message) return error;
    if (this.absent?.message !== message) this.absent = new XdsError('RESOURCE_NOT_FOUND', message);
    return this.absent;
  }

  changed(change: Change): void {
    const { reported } = this;
    this.reported = this.error;
    if (change !== 'error' || reported !== this.reported) this.subscriber.changed(change, this);
  }

  covered(): ResourceState<unknown>[] {
    return [this];
  }

  cancel(): void {
    this.catalog.subscriptions.delete(this);
    this.inner.cancel();
  }
}
