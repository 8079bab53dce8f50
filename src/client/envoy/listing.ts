import type { ResourceType } from '../../resources/resource-type';
import { XdsError } from '../../util/errors';
import { listSome, quote } from '../../util/text';
import type { Change, ResourceState, Subscriber, Subscription } from '../../watchers/store/entry';

/** The names of all the resources of one type, once they are known. */
export class Listing {
  private readonly seekers = new Set<Seeker<unknown>>();
  private complete = false;
  private offer: string | undefined;

  constructor(
    private readonly type: ResourceType<unknown>,
    private readonly names: () => string[],
  ) {}

  /** One of the resources has come or gone. */
  changed(): void {
    this.offer = undefined;
  }

  /** A response to the wildcard has been taken in, so what we lack does not exist. */
  listed(): void {
    this.complete = true;
    for (const seeker of [...this.seekers]) if (this.seekers.has(seeker)) seeker.review();
  }

  /** A subscription that fails as soon as the listing lacks its name, and says what there is. */
  seek<T>(
    subscriber: Subscriber<T>,
    subscribe: (subscriber: Subscriber<T>) => Subscription<T>,
  ): Subscription<T> {
    const seeker: Seeker<T> = new Seeker(this, subscriber, subscribe, () =>
      this.seekers.delete(seeker),
    );
    this.seekers.add(seeker);
    return seeker;
  }

  /** Undefined until the listing is complete. */
  describe(): string | undefined {
    if (!this.complete) return undefined;
    return (this.offer ??= describeNames(this.type, this.names()));
  }

  absence(name: string): string {
    return `${this.type.label} ${quote(name)} does not exist`;
  }
}

export function describeNames({ label }: ResourceType<unknown>, names: readonly string[]): string {
  return names.length > 0
    ? `The ${label}s are ${listSome(names, quote)}`
    : `There are no ${label}s`;
}

class Seeker<T> implements Subscription<T>, Subscriber<T> {
  private readonly inner: Subscription<T>;
  /** Kept, so that an unchanged error keeps its identity. */
  private absent: XdsError | undefined;
  private told: XdsError | undefined;

  constructor(
    private readonly listing: Listing,
    private readonly subscriber: Subscriber<T>,
    subscribe: (subscriber: Subscriber<T>) => Subscription<T>,
    private readonly leave: () => void,
  ) {
    this.inner = subscribe(this);
    this.told = this.error;
  }

  get name(): string {
    return this.inner.name;
  }

  get value(): T | undefined {
    return this.inner.value;
  }

  get error(): XdsError | undefined {
    const { value, error } = this.inner;
    if (value !== undefined || (error && error.code !== 'RESOURCE_NOT_FOUND')) return error;
    const offer = this.listing.describe();
    if (!offer) return error;
    const message = `${this.listing.absence(this.name)}. ${offer}`;
    if (this.absent?.message !== message) this.absent = new XdsError('RESOURCE_NOT_FOUND', message);
    return this.absent;
  }

  changed(change: Change): void {
    const { told } = this;
    this.told = this.error;
    if (change !== 'error' || told !== this.told) this.subscriber.changed(change, this);
  }

  review(): void {
    if (this.error) this.changed('error');
  }

  covered(): ResourceState<T>[] {
    return [this];
  }

  cancel(): void {
    this.leave();
    this.inner.cancel();
  }
}
