import type { ResourceType } from '../resources/resource-type';
import type { Change, ResourceState, Subscriber, Subscription } from './store/entry';
import type { Resources } from './store/store';
import { Watch, type WatchOwner } from './watch';

/** A watch of one resource, or of all of a type. */
export class ResourceWatch<T> extends Watch<T> implements Subscriber<T> {
  readonly #subscription: Subscription<T>;
  /** False until the state at the start is announced, which waits for listeners to be attached. */
  #live = true;

  constructor(owner: WatchOwner, resources: Resources, type: ResourceType<T>, name: string) {
    super(owner);
    try {
      this.#subscription = resources.subscribe(type, name, this);
    } catch (error) {
      owner.closed(this);
      throw error;
    }
    if (this.#subscription.covered().some(({ value, error }) => value !== undefined || error)) {
      this.#live = false;
      queueMicrotask(() => this.#start());
    }
  }

  changed(change: Change, { name, value, error }: ResourceState<T>): void {
    if (!this.#live) return;
    if (change === 'update') return this.announce(value as T, name);
    if (change === 'remove') this.announceRemoval(name);
    const isPlainRemoval = error?.code === 'RESOURCE_REMOVED' || error?.code === 'RESOURCE_EXPIRED';
    if (error && !(change === 'remove' && isPlainRemoval)) this.announceError(error);
  }

  protected *current(): Iterable<[string, T]> {
    for (const { name, value } of this.#subscription.covered()) {
      if (this.#live && value !== undefined) yield [name, value];
    }
  }

  protected stop(): void {
    this.#subscription.cancel();
  }

  #start(): void {
    this.#live = true;
    const errors = new Set<ResourceState<T>['error']>();
    for (const { name, value, error } of this.#subscription.covered()) {
      if (value !== undefined) this.announce(value, name);
      errors.add(error);
    }
    for (const error of errors) if (error) this.announceError(error);
  }
}
