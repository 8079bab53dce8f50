import { WILDCARD } from '../../resources/delivery';
import type { ConfigSource } from '../../resources/model/config-source';
import type { ResourceType } from '../../resources/resource-type';
import { ClusterType, ListenerType } from '../../resources/types';
import { canonicalName } from '../../resources/xdstp';
import type { XdsError } from '../../util/errors';
import type { Change, ResourceState, Subscriber, Subscription } from './entry';
import type { Resources } from './store';

type SourceOf = (type: ResourceType<unknown>, name: string) => ConfigSource | undefined;

/**
 * The user's own watches. A watch names no source, so it takes the one that the configuration most
 * recently gave for its resource, and the default until then.
 */
export class Followers implements Resources {
  private readonly byName = new Map<string, Set<Follower<unknown>>>();

  constructor(
    private readonly resources: Resources,
    private readonly sourceOf: SourceOf,
  ) {}

  subscribe<T>(type: ResourceType<T>, name: string, subscriber: Subscriber<T>): Subscription<T> {
    // Only the bootstrap says where Listeners and Clusters come from.
    const isFixed = name === WILDCARD || type === ListenerType || type === ClusterType;
    if (isFixed) return this.resources.subscribe(type, name, subscriber);
    const key = keyOf(type, name);
    const follower: Follower<T> = new Follower(this.resources, type, name, subscriber, () => {
      const peers = this.byName.get(key);
      if (peers?.delete(follower) && peers.size === 0) this.byName.delete(key);
    });
    // This comes after subscribing, since a client's first subscription starts those that its bootstrap calls for.
    follower.move(this.sourceOf(type, name));
    this.byName.set(key, (this.byName.get(key) ?? new Set()).add(follower));
    return follower;
  }

  /** It must be told of every subscription. */
  saw<T>(type: ResourceType<T>, name: string, by: Subscriber<T>, source?: ConfigSource): void {
    if (by instanceof Follower || this.byName.size === 0) return;
    for (const follower of this.byName.get(keyOf(type, name)) ?? []) {
      // This waits, so that no listener of the user's runs in the middle of the graph's own work.
      queueMicrotask(() => follower.move(source) && follower.announce());
    }
  }
}

class Follower<T> implements Subscription<T>, Subscriber<T> {
  private current: Subscription<T>;
  private sourceKey: string | undefined;
  private cancelled = false;

  constructor(
    private readonly resources: Resources,
    private readonly type: ResourceType<T>,
    readonly name: string,
    private readonly subscriber: Subscriber<T>,
    private readonly onCancel: () => void,
  ) {
    this.current = resources.subscribe(type, name, this);
  }

  get value(): T | undefined {
    return this.current.value;
  }

  get error(): XdsError | undefined {
    return this.current.error;
  }

  covered(): ResourceState<T>[] {
    return this.current.covered();
  }

  changed(change: Change, resource: ResourceState<T>): void {
    this.subscriber.changed(change, resource);
  }

  /** Returns false if it stays where it is. */
  move(source: ConfigSource | undefined): boolean {
    const key = source?.transport.kind === 'ads' ? undefined : source?.key;
    if (this.cancelled || key === this.sourceKey) return false;
    this.sourceKey = key;
    this.current.cancel();
    this.current = this.resources.subscribe(this.type, this.name, this, source);
    return true;
  }

  announce(): void {
    for (const resource of this.covered()) {
      if (resource.value !== undefined) this.changed('update', resource);
      if (resource.error) this.changed('error', resource);
    }
  }

  cancel(): void {
    this.cancelled = true;
    this.current.cancel();
    this.onCancel();
  }
}

function keyOf({ typeUrl }: ResourceType<unknown>, name: string): string {
  return `${typeUrl} ${canonicalName(name)}`;
}
