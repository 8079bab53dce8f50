import type { ConfigSource } from '../../resources/model/config-source';
import type { ResourceType } from '../../resources/resource-type';
import type { XdsError } from '../../util/errors';
import type { Subscriber, Subscription } from '../store/entry';
import type { Resources } from '../store/store';

interface LinkOwner {
  readonly resources: Resources;
  changed(): void;
}

/** A subscription to routes or to a virtual host. One owner may have two on the same resource. */
export class Link<T> implements Subscriber<T> {
  private readonly subscription: Subscription<T>;

  constructor(
    type: ResourceType<T>,
    readonly name: string,
    readonly source: ConfigSource | undefined,
    private readonly owner: LinkOwner,
  ) {
    this.subscription = owner.resources.subscribe(type, name, this, source);
  }

  get value(): T | undefined {
    return this.subscription.value;
  }

  get error(): XdsError | undefined {
    return this.subscription.error;
  }

  get expired(): boolean {
    return !this.value && this.error?.code === 'RESOURCE_EXPIRED';
  }

  changed(): void {
    this.owner.changed();
  }

  cancel(): void {
    this.subscription.cancel();
  }
}

/** `link` if it is still the one that is `wanted`, and otherwise its successor, if any. */
export function relink<T>(
  link: Link<T> | undefined,
  type: ResourceType<T>,
  wanted: { readonly name: string; readonly source: ConfigSource | undefined } | undefined,
  owner: LinkOwner,
): Link<T> | undefined {
  if (link?.name === wanted?.name && link?.source?.key === wanted?.source?.key) return link;
  link?.cancel();
  return wanted && new Link(type, wanted.name, wanted.source, owner);
}
