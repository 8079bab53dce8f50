import { WILDCARD } from '../../resources/delivery';
import type { XdsError } from '../../util/errors';
import type { Entry, Subscriber, Subscription } from './entry';
import type { Table } from './table';

/** One subscriber's view of one name in a table. */
export class Ticket<T> implements Subscription<T> {
  constructor(
    /** As the subscriber spelt it. The entry's name is canonical. */
    readonly name: string,
    private readonly table: Table<T>,
    private readonly entry: Entry<T>,
    private readonly subscriber: Subscriber<T>,
  ) {}

  get value(): T | undefined {
    return this.entry.value;
  }

  get error(): XdsError | undefined {
    return this.entry.error;
  }

  /** What is wrong with the resource, as opposed to the connection. */
  get ownError(): XdsError | undefined {
    return this.entry.ownError;
  }

  /** Whether we have the resource, or know why not. */
  get answered(): boolean {
    return this.name === WILDCARD ? this.table.wildcardAnswered : this.entry.status !== 'REQUESTED';
  }

  covered(): Entry<T>[] {
    if (this.name !== WILDCARD) {
      return [...(this.table.globs?.membersOf(this.entry.name) ?? []), this.entry];
    }
    const others = [...this.table.entries.values()].filter(entry => entry.held ?? entry.rejected);
    return [...others, this.entry];
  }

  cancel(): void {
    this.table.unsubscribe(this.entry.name, this.subscriber);
  }
}
