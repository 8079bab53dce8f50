// How a part of the graph follows a resource that another resource names.
import type { ConfigSource } from '../../resources/model/config-source';
import type { ResourceType } from '../../resources/resource-type';
import type { Clock, Timer } from '../../util/clock';
import type { XdsError } from '../../util/errors';
import type { Subscription } from '../store/entry';
import type { Resources } from '../store/store';

const GRACE_MS = 250;

/** A resource's name, and where to ask for it. */
export interface ResourceReference {
  readonly name: string;
  readonly source: ConfigSource | undefined;
}

export interface DependencyOwner {
  readonly resources: Resources;
  changed(): void;
}

/** A subscription that may outlast its owner's need of it, for as long as it is retained. */
export class Dependency<T> implements ResourceReference {
  private readonly subscription: Subscription<T>;
  private holds = 1;

  constructor(
    type: ResourceType<T>,
    readonly name: string,
    readonly source: ConfigSource | undefined,
    owner: DependencyOwner,
  ) {
    this.subscription = owner.resources.subscribe(type, name, owner, source);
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

  /** Keeps it subscribed, and its owner informed, until one more `cancel`. */
  retain(): void {
    this.holds++;
  }

  cancel(): void {
    if (--this.holds === 0) this.subscription.cancel();
  }
}

/** Returns `current` if it is to the resource that is `wanted`, and otherwise replaces it. */
export function dependOn<T>(
  type: ResourceType<T>,
  wanted: ResourceReference | undefined,
  owner: DependencyOwner,
  current: Dependency<T> | undefined,
): Dependency<T> | undefined {
  if (current?.name === wanted?.name && current?.source?.key === wanted?.source?.key) {
    return current;
  }
  const next = wanted && new Dependency(type, wanted.name, wanted.source, owner);
  current?.cancel();
  return next;
}

/**
 * A server that replaces one resource with another may send the removal before the change that
 * stops naming it. This is the moment that we wait for that change before failing requests.
 */
export class RemovalGrace {
  over = false;
  private readonly timer: Timer;

  constructor(clock: Clock, owner: { changed(): void }) {
    this.timer = clock.after(GRACE_MS, () => {
      this.over = true;
      owner.changed();
    });
  }

  cancel(): void {
    this.timer.cancel();
  }
}

export function isRemoval(error: XdsError | undefined): boolean {
  return error?.code === 'RESOURCE_REMOVED';
}
