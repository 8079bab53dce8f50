import type { Source } from '../../resources/delivery';
import { type ConfigSource, INITIAL_FETCH_TIMEOUT_MS } from '../../resources/model/config-source';
import type { ResourceType } from '../../resources/resource-type';
import type { ValidationContext } from '../../resources/validation';
import type { Environment } from '../../util/environment';
import type { XdsError } from '../../util/errors';
import { INSPECT } from '../../util/inspect';
import type { Subscriber, Subscription } from './entry';
import { Standing } from './standing';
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
  /** Called when the last subscriber has left. */
  onUnused: (() => void) | undefined;
  readonly standing: Standing;

  constructor(
    private readonly source: Source,
    private readonly context: ValidationContext,
    private readonly env: Environment,
  ) {
    const isStatic = context.server === undefined && !context.source;
    this.standing = new Standing(source, isStatic, this, env);
  }

  get origin(): string {
    return this.source.description;
  }

  /** Why the source cannot be read or reached. */
  get error(): XdsError | undefined {
    return [...this.tables.values()].find(table => table.connectionError)?.connectionError;
  }

  /** `source` says only how long to wait. */
  subscribe<T>(
    type: ResourceType<T>,
    name: string,
    subscriber: Subscriber<T>,
    source?: ConfigSource,
  ): Subscription<T> {
    const timeoutMs = source?.initialFetchTimeoutMs ?? INITIAL_FETCH_TIMEOUT_MS;
    return this.tableOf(type).subscribe(
      name,
      subscriber,
      this.context.rules.usesInitialFetchTimeout ? timeoutMs : undefined,
    );
  }

  tableOf<T>(type: ResourceType<T>): Table<T> {
    let table = this.tables.get(type.typeUrl);
    if (!table) {
      table = new Table<unknown>(
        type,
        this.source,
        this.context,
        this.env,
        this.standing,
        this.monitor,
      );
      table.onUnwanted = () => {
        if (![...this.tables.values()].some(each => each.wanted)) this.onUnused?.();
      };
      this.tables.set(type.typeUrl, table);
    }
    if (table.type !== type) {
      throw new TypeError(`This client already has another resource type for ${type.typeUrl}`);
    }
    return table as Table<T>;
  }

  /** What its source has read may hold keys. */
  [INSPECT](): string {
    return '[Store]';
  }

  close(): void {
    this.source.close();
    this.standing.disconnected(undefined);
    for (const table of this.tables.values()) table.close();
  }
}
