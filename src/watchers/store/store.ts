import type { Source } from '../../resources/delivery';
import type { ConfigSource } from '../../resources/model/config-source';
import type { ResourceType } from '../../resources/resource-type';
import type { ValidationContext } from '../../resources/validation';
import { isXdstp } from '../../resources/xdstp';
import type { Environment } from '../../util/environment';
import type { Subscriber, Subscription } from './entry';
import { type Monitor, Table } from './table';

/** Where the warming graph and watches get their resources. */
export interface Resources {
  /** Without a `source`, the bootstrap says where a resource of this type comes from. */
  subscribe<T>(
    type: ResourceType<T>,
    name: string,
    subscriber: Subscriber<T>,
    source?: ConfigSource,
  ): Subscription<T>;
}

/** Everything that we hold from one source, in a table for each type. */
export class Store implements Resources {
  readonly tables = new Map<string, Table<unknown>>();
  /** Set before the first subscription, if at all. */
  monitor: Monitor | undefined;

  constructor(
    private readonly source: Source,
    private readonly context: ValidationContext,
    private readonly env: Environment,
  ) {}

  get origin(): string {
    return this.source.description;
  }

  /** For a client with no authorities. One that has any routes each name to a table itself. */
  subscribe<T>(type: ResourceType<T>, name: string, subscriber: Subscriber<T>): Subscription<T> {
    if (isXdstp(name)) {
      return (require('./unlisted') as typeof import('./unlisted')).unlistedAuthority(type, name);
    }
    return this.tableOf(type).subscribe(name, subscriber);
  }

  tableOf<T>(type: ResourceType<T>): Table<T> {
    let table = this.tables.get(type.typeUrl);
    if (!table) {
      table = new Table<unknown>(type, this.source, this.context, this.env, this.monitor);
      this.tables.set(type.typeUrl, table);
    }
    if (table.type !== type) {
      throw new TypeError(`This client already has another resource type for ${type.typeUrl}`);
    }
    return table as Table<T>;
  }

  close(): void {
    this.source.close();
    for (const table of this.tables.values()) table.close();
  }
}
