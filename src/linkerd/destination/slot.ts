import type { XdsError } from '../../util/errors';
import type { Subscriber, Subscription } from '../../watchers/store/entry';

/** One translated value, as the warming graph subscribes to it. */
export class Slot<T> {
  value: T | undefined;
  error: XdsError | undefined;
  private readonly subscribers = new Set<{ subscriber: Subscriber<T> }>();

  constructor(
    readonly name: string,
    /** Called when the last subscriber has left. */
    private readonly onUnused: () => void,
  ) {}

  set(value: T | undefined, error?: XdsError): void {
    if (value === this.value && error === this.error) return;
    const change = value === this.value ? 'error' : 'update';
    this.value = value;
    this.error = error;
    for (const { subscriber } of [...this.subscribers]) subscriber.changed(change, this);
  }

  subscribe(subscriber: Subscriber<T>): Subscription<T> {
    const entry = { subscriber };
    this.subscribers.add(entry);
    return new SlotSubscription(this, () => {
      if (this.subscribers.delete(entry) && this.subscribers.size === 0) this.onUnused();
    });
  }
}

class SlotSubscription<T> implements Subscription<T> {
  constructor(
    private readonly slot: Slot<T>,
    readonly cancel: () => void,
  ) {}

  get name(): string {
    return this.slot.name;
  }

  get value(): T | undefined {
    return this.slot.value;
  }

  get error(): XdsError | undefined {
    return this.slot.error;
  }

  covered(): Subscription<T>[] {
    return [this];
  }
}
