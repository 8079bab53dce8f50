import { readConfigSource } from '../../resources/config-source';
import { WILDCARD } from '../../resources/delivery';
import { misfit } from '../../resources/listener/extension-config';
import type { ConfigSource } from '../../resources/model/config-source';
import type { ExtensionConfig } from '../../resources/model/extensions';
import type { ResourceType } from '../../resources/resource-type';
import { ExtensionConfigType, ListenerType } from '../../resources/types';
import { FieldError, Validation, type ValidationContext } from '../../resources/validation';
import type { Change, ResourceState, Subscriber } from '../../watchers/store/entry';
import type { Resources } from '../../watchers/store/store';
import { dependenciesOf, type Dependency } from './dependencies';

const GONE = ['RESOURCE_REMOVED', 'RESOURCE_NOT_FOUND', 'RESOURCE_EXPIRED'];

interface Hold {
  cancel(): void;
}

/**
 * Stays subscribed to all that some resources of one type name, used or not and valid or not. In
 * ADS mode, go-control-plane answers a request only if it names every resource of its type.
 */
export class Prefetch implements Subscriber<unknown> {
  /** By the name of the resource that needs them. */
  private readonly holds = new Map<string, Hold[]>();
  /** Follows what discovered connection managers name in turn. */
  private configs: Prefetch | undefined;
  /** How many holds there are on each filter's config. */
  private readonly configHolds = new Map<string, number>();

  constructor(
    private readonly type: ResourceType<unknown>,
    private readonly resources: Resources,
  ) {}

  delivered(name: string, bytes: Uint8Array, context: ValidationContext): void {
    this.set(name, dependenciesOf(this.type, bytes), context);
  }

  changed(_: Change, { name, value, error }: ResourceState<unknown>): void {
    if (value === undefined && (!error || GONE.includes(error.code))) this.release(name);
  }

  private set(name: string, dependencies: Dependency[], context: ValidationContext): void {
    const holds = dependencies.flatMap(each => this.hold(each, context) ?? []);
    this.release(name);
    if (holds.length > 0) this.holds.set(name, holds);
  }

  private release(name: string): void {
    for (const hold of this.holds.get(name) ?? []) hold.cancel();
    this.holds.delete(name);
  }

  private hold(dependency: Dependency, context: ValidationContext): Hold | undefined {
    const { type, name, types, next } = dependency;
    if (!name || (name === WILDCARD && !next) || !dependency.source) return undefined;
    let source: ConfigSource | undefined;
    try {
      source = readConfigSource(dependency.source, new Validation(context));
    } catch (error) {
      // There is nowhere to ask. The resource's own validator says why.
      if (error instanceof FieldError) return undefined;
      throw error;
    }
    if (next) return this.holdAll(type, source, next, context);
    // A config of the wrong type is rejected even before a call needs it.
    const objection = (config: unknown): string | undefined => {
      const problem = types && misfit(config as ExtensionConfig, { types, optional: true });
      return problem && `typed_config ${problem}`;
    };
    // A subscriber of its own, since two resources may name the same one.
    if (type !== ExtensionConfigType || this.type !== ListenerType) {
      return this.resources.subscribe(type, name, { changed: () => undefined, objection }, source);
    }
    return this.holdConfig(name, source, objection);
  }

  /** It follows values and not bytes, since the wildcard may have been answered already. */
  private holdAll(
    type: ResourceType<unknown>,
    source: ConfigSource | undefined,
    next: NonNullable<Dependency['next']>,
    context: ValidationContext,
  ): Hold {
    const inner = new Prefetch(type, this.resources);
    const changed: Subscriber<unknown>['changed'] = (change, resource) => {
      if (resource.value === undefined) inner.changed(change, resource);
      else inner.set(resource.name, next(resource.value), context);
    };
    const subscription = this.resources.subscribe(type, WILDCARD, { changed }, source);
    for (const resource of subscription.covered()) changed('update', resource);
    return {
      cancel() {
        subscription.cancel();
        for (const name of inner.holds.keys()) inner.release(name);
      },
    };
  }

  private holdConfig(
    name: string,
    source: ConfigSource | undefined,
    objection: Subscriber<unknown>['objection'],
  ): Hold {
    const { resources, configHolds } = this;
    const configs = (this.configs ??= new Prefetch(ExtensionConfigType, resources));
    const subscriber: Subscriber<unknown> = {
      changed: (...change) => configs.changed(...change),
      delivered: (...delivery) => configs.delivered(...delivery),
      objection,
    };
    const subscription = resources.subscribe(ExtensionConfigType, name, subscriber, source);
    configHolds.set(name, (configHolds.get(name) ?? 0) + 1);
    return {
      cancel() {
        subscription.cancel();
        const left = (configHolds.get(name) ?? 1) - 1;
        if (left > 0) return void configHolds.set(name, left);
        configHolds.delete(name);
        configs.release(name);
      },
    };
  }
}
