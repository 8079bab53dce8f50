// All that we hold from one source, and whether that source works.
import type { Source } from '../../resources/delivery';
import { type ConfigSource, INITIAL_FETCH_TIMEOUT_MS } from '../../resources/model/config-source';
import type { ResourceType } from '../../resources/resource-type';
import type { ValidationContext } from '../../resources/validation';
import { authorityOf } from '../../resources/xdstp';
import type { Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { INSPECT } from '../../util/log';
import { quote } from '../../util/text';
import type { Subscriber, Subscription } from './entry';
import { type Monitor, Table } from './table';

/** A Delta server with no news says nothing, so a stream that lasts this long also counts as good. */
const STABLE_MS = 30_000;

/** Where the warming graph and watches get their resources. */
export interface Resources {
  /** The host and port that the graph's target stands for, where `ORIGINAL_DST` clusters lead. */
  readonly destination?: string | undefined;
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
  /** If there is one, it must be set before the first subscription. */
  monitor: Monitor | undefined;
  /** Called when the last subscriber has left. */
  onUnused: (() => void) | undefined;
  readonly health: SourceHealth;

  constructor(
    readonly source: Source,
    readonly context: ValidationContext,
    readonly env: Environment,
  ) {
    this.health = new SourceHealth(this);
  }

  get origin(): string {
    return this.source.description;
  }

  /** Whether anything is asked of the source. */
  get wanted(): boolean {
    return [...this.tables.values()].some(table => table.wanted);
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
    const timeoutMs = this.context.rules.usesInitialFetchTimeout
      ? (source?.initialFetchTimeoutMs ?? INITIAL_FETCH_TIMEOUT_MS)
      : undefined;
    return this.tableOf(type).subscribe(name, subscriber, timeoutMs);
  }

  /** The value that it holds, if any. Nothing is asked of the source. */
  peek<T>(type: ResourceType<T>, name: string): T | undefined {
    return this.tables.get(type.typeUrl)?.entries.get(name)?.value as T | undefined;
  }

  tableOf<T>(type: ResourceType<T>): Table<T> {
    let table = this.tables.get(type.typeUrl);
    if (!table) {
      table = new Table<unknown>(type, this);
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
    this.health.disconnected(undefined);
    for (const table of this.tables.values()) table.close();
  }
}

/**
 * Whether a store's source works, over all its tables and however often it is retried (gRFC A78).
 */
class SourceHealth {
  /** It is unset until the source has been tried. */
  works: boolean | undefined;
  /** The server has accepted a stream and then failed it, so connecting proves nothing. */
  private mustAnswer = false;
  private probation: Timer | undefined;
  /** What the bootstrap holds has no connection to speak of. */
  private readonly isStatic: boolean;

  constructor(private readonly store: Store) {
    this.isStatic = store.context.server === undefined && !store.context.source;
  }

  /** What events and metrics call the source. */
  get server(): string {
    return this.store.source.uri ?? this.store.origin;
  }

  connected(): void {
    if (!this.mustAnswer) this.answered();
    else this.probation ??= this.store.env.clock.after(STABLE_MS, () => this.answered());
  }

  answered(): void {
    this.endProbation();
    if (this.works || this.isStatic || this.store.error) return;
    this.works = true;
    this.mustAnswer = false;
    this.store.env.reporter?.connection(this.server, undefined);
  }

  /** Without an error, the stream ended normally. */
  disconnected(error: XdsError | undefined): void {
    this.endProbation();
    if (!error || this.isStatic) return;
    this.mustAnswer = error.code === 'STREAM_FAILED' || error.code === 'UNSUPPORTED_VERSION';
    if (this.works === false) return;
    this.works = false;
    this.store.env.reporter?.connection(this.server, error);
  }

  private endProbation(): void {
    this.probation?.cancel();
    this.probation = undefined;
  }
}

/** The subscription to an `xdstp:` name that no server may be asked for (gRFC A47). */
export function unlistedAuthority<T>(type: ResourceType<T>, name: string): Subscription<T> {
  const error = new XdsError(
    'AUTHORITY_UNKNOWN',
    `${type.label} ${quote(name)} belongs to the authority ${quote(authorityOf(name))}, which ` +
      'is not among the `authorities` in the bootstrap',
  );
  return failedSubscription(name, error);
}

export function withoutAds<T>(type: ResourceType<T>, name: string): Subscription<T> {
  const problem =
    `${type.label} ${quote(name)} has nowhere to come from: nothing names another source for it, ` +
    'and the bootstrap has no `dynamic_resources.ads_config`';
  return failedSubscription(name, new XdsError('NO_SOURCE', problem));
}

export function failedSubscription<T>(name: string, error: XdsError): Subscription<T> {
  const state = { name, value: undefined, error };
  return { ...state, covered: () => [state], cancel: () => undefined };
}
