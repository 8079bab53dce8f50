import { readConfigSource } from '../../resources/config-source';
import { WILDCARD } from '../../resources/delivery';
import type { ConfigSource } from '../../resources/model/config-source';
import type { ResourceType } from '../../resources/resource-type';
import { FieldError, Validation, type ValidationContext } from '../../resources/validation';
import type { Change, ResourceState, Subscriber } from '../../watchers/store/entry';
import type { Resources } from '../../watchers/store/store';
import { type Dependency, dependenciesOf } from './dependencies';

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

  constructor(
    private readonly type: ResourceType<unknown>,
    private readonly resources: Resources,
  ) {}

  delivered(name: string, bytes: Uint8Array, context: ValidationContext): void {
    const holds = dependenciesOf(this.type, bytes).flatMap(each => this.hold(each, context) ?? []);
    this.release(name);
    if (holds.length > 0) this.holds.set(name, holds);
  }

  changed(_: Change, { name, value, error }: ResourceState<unknown>): void {
    if (value === undefined && (!error || GONE.includes(error.code))) this.release(name);
  }

  private release(name: string): void {
    for (const hold of this.holds.get(name) ?? []) hold.cancel();
    this.holds.delete(name);
  }

  private hold(dependency: Dependency, context: ValidationContext): Hold | undefined {
    const { type, name } = dependency;
    if (!name || name === WILDCARD || !dependency.source) return undefined;
    let source: ConfigSource | undefined;
    try {
      source = readConfigSource(dependency.source, new Validation(context));
    } catch (error) {
      // There is nowhere to ask. The resource's own validator says why.
      if (error instanceof FieldError) return undefined;
      throw error;
    }
    // A subscriber of its own, since two resources may name the same one.
    return this.resources.subscribe(type, name, { changed: () => undefined }, source);
  }
}
