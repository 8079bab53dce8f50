import type { UnreadableResource } from '../../bootstrap/envoy-config';
import { WILDCARD } from '../../resources/delivery';
import type { ConfigSource } from '../../resources/model/config-source';
import type { ResourceType } from '../../resources/resource-type';
import type { ValidationContext } from '../../resources/validation';
import { isXdstp } from '../../resources/xdstp';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { ResourceState, Subscriber, Subscription } from '../../watchers/store/entry';
import type { Resources } from '../../watchers/store/store';
import { describeNames, Listing } from './listing';
import { Prefetch } from './prefetch';

export interface CatalogSettings {
  readonly type: ResourceType<unknown>;
  readonly statics: ReadonlyMap<string, Uint8Array>;
  readonly unreadable: readonly UnreadableResource[];
  /** Where the dynamic ones come from, if there are any. */
  readonly source: ConfigSource | undefined;
  /** The field of `dynamic_resources` that gives `source`. */
  readonly field: string;
  /**
   * Whether a name fails as soon as a response to the wildcard lacks it. A route may arrive just
   * ahead of its Cluster, which therefore gets the usual time to follow.
   */
  readonly failsFast: boolean;
}

/** All the Listeners, or all the Clusters, of an Envoy bootstrap. Static ones hide dynamic ones. */
export class Catalog {
  private readonly faults = new Map<string, XdsError>();
  private readonly staticNames: ReadonlySet<string>;
  private readonly listing: Listing;
  private everything: Subscription<unknown> | undefined;

  constructor(
    private readonly settings: CatalogSettings,
    private readonly staticStore: Resources,
    private readonly dynamic: Resources,
  ) {
    const { type, statics, unreadable } = settings;
    for (const { label, name, problem } of unreadable) {
      if (label !== type.label) continue;
      const message = `${label} ${quote(name)} from the bootstrap was rejected: ${problem}`;
      this.faults.set(name, new XdsError('RESOURCE_INVALID', message));
    }
    this.staticNames = new Set([...statics.keys(), ...this.faults.keys()]);
    this.listing = new Listing(type, () => {
      const names = this.everything?.covered().map(({ name }) => name) ?? [];
      return [...this.staticNames, ...names.filter(n => n !== WILDCARD && !this.isStatic(n))];
    });
  }

  /** Subscribes to every one and to all that they name, until the stores close. */
  fetchAll(staticContext: ValidationContext): void {
    const { type, statics, source } = this.settings;
    const forStatics = new Prefetch(type, this.dynamic);
    for (const [name, bytes] of statics) forStatics.delivered(name, bytes, staticContext);
    if (!source) return;
    const prefetch = new Prefetch(type, this.dynamic);
    const subscriber: Subscriber<unknown> = {
      changed: (change, resource) => {
        this.listing.changed();
        prefetch.changed(change, resource);
      },
      delivered: (name, bytes, context) => prefetch.delivered(name, bytes, context),
      listed: () => this.listing.listed(),
    };
    this.everything = this.dynamic.subscribe(type, WILDCARD, subscriber, source);
  }

  subscribe(name: string, subscriber: Subscriber<unknown>): Subscription<unknown> {
    const { type, statics, source, failsFast } = this.settings;
    if (name === WILDCARD) return this.subscribeToAll(subscriber);
    if (statics.has(name)) return this.staticStore.subscribe(type, name, subscriber);
    const fault = this.faults.get(name);
    if (fault || !source) return failed(name, fault ?? this.noSource(name));
    const ask = (asker: Subscriber<unknown>): Subscription<unknown> =>
      this.dynamic.subscribe(type, name, asker, source);
    return failsFast && !isXdstp(name) ? this.listing.seek(subscriber, ask) : ask(subscriber);
  }

  private subscribeToAll(subscriber: Subscriber<unknown>): Subscription<unknown> {
    const { type, source } = this.settings;
    // An object of its own, since the subscriber may also be on one of these by name.
    const relay: Subscriber<unknown> = { changed: (...change) => subscriber.changed(...change) };
    const statics = [...this.staticNames].map(name => this.subscribe(name, relay));
    const changed: Subscriber<unknown>['changed'] = (change, resource) => {
      if (!this.isStatic(resource.name)) subscriber.changed(change, resource);
    };
    const others = source && this.dynamic.subscribe(type, WILDCARD, { changed }, source);
    return {
      name: WILDCARD,
      value: undefined,
      get error(): XdsError | undefined {
        return others?.error;
      },
      covered: () => [...statics, ...(others?.covered().filter(r => !this.isStatic(r.name)) ?? [])],
      cancel: () => {
        for (const subscription of statics) subscription.cancel();
        others?.cancel();
      },
    };
  }

  private isStatic(name: string): boolean {
    return this.staticNames.has(name);
  }

  private noSource(name: string): XdsError {
    const { type, field } = this.settings;
    return new XdsError(
      'RESOURCE_NOT_FOUND',
      `${type.label} ${quote(name)} is not in the bootstrap, which has no ${field}. ` +
        describeNames(type, [...this.staticNames]),
    );
  }
}

function failed(name: string, error: XdsError): Subscription<unknown> {
  const state: ResourceState<unknown> = { name, value: undefined, error };
  return { ...state, covered: () => [state], cancel: () => undefined };
}
