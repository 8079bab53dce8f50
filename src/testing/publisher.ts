// The control plane's resources, and the discovery streams on which it serves them.
import { type ServerDuplexStream, status } from '@grpc/grpc-js';
import { messageOf } from '../util/errors';
import {
  type ClientReply,
  type ClientRequest,
  decodeRequest,
  encodeResponse,
  type Response,
  type Service,
  type Variant,
} from './protocol';
import { RequestLog } from './request-log';
import { type Entry, type ResourceKey, ResourceTable } from './resource';
import { DeltaSubscription, SotwSubscription, type Subscription } from './subscription';
import * as types from './type-urls';

// Make before break: a resource is sent before what refers to it, and removed after.
// Types that are not listed, such as secrets, are what these refer to.
const UPSTREAM = [types.CLUSTER, types.ENDPOINTS, types.LB_ENDPOINT, types.LB_ENDPOINT_COLLECTION];
const ROUTING = [types.LISTENER, types.SCOPE, types.ROUTES, types.VIRTUAL_HOST];
const addingRank = (typeUrl: string): number => [...UPSTREAM, ...ROUTING].indexOf(typeUrl);
const removingRank = (typeUrl: string): number =>
  [...ROUTING, ...UPSTREAM, typeUrl].indexOf(typeUrl);

export interface Sent {
  readonly stream: DiscoveryStream;
  readonly typeUrl: string;
  readonly nonce: number;
}

/** Holds the resources, and tells each stream of the changes that concern it. */
export class Publisher {
  readonly streams = new Set<DiscoveryStream>();
  readonly log = new RequestLog();
  private readonly tables = new Map<string, ResourceTable>();
  private streamsOpened = 0;

  constructor(readonly options: { reportMissing?: boolean; observer?: StreamObserver }) {}

  accept(call: Call, method: Method): void {
    this.streams.add(new DiscoveryStream(++this.streamsOpened, method, call, this));
  }

  table(typeUrl: string): ResourceTable {
    let table = this.tables.get(typeUrl);
    if (!table) this.tables.set(typeUrl, (table = new ResourceTable(typeUrl)));
    return table;
  }

  set(entries: readonly Entry[]): Sent[] {
    for (const entry of entries) this.table(entry.typeUrl).set(entry);
    return this.announce(entries, addingRank);
  }

  delete(keys: readonly ResourceKey[]): Sent[] {
    const present = keys.filter(({ typeUrl, name }) => this.table(typeUrl).entries.has(name));
    for (const { typeUrl, name } of present) this.table(typeUrl).delete(name);
    return this.announce(present, removingRank);
  }

  replace(entries: readonly Entry[]): Sent[] {
    const wanted = byType(entries);
    const changed = [...wanted.values()]
      .flatMap(named => [...named.values()])
      .filter(
        entry => this.table(entry.typeUrl).entries.get(entry.name)?.version !== entry.version,
      );
    const unwanted = [...this.tables.values()]
      .flatMap(table => [...table.entries.values()])
      .filter(({ typeUrl, name }) => !wanted.get(typeUrl)?.has(name));
    return [...this.set(changed), ...this.delete(unwanted)];
  }

  heartbeat(): Sent[] {
    return [...this.tables.keys()].flatMap(typeUrl =>
      this.broadcast(typeUrl, subscription => subscription.heartbeat()),
    );
  }

  private announce(keys: readonly ResourceKey[], rank: (typeUrl: string) => number): Sent[] {
    return [...byType(keys)]
      .sort(([a], [b]) => rank(a) - rank(b))
      .flatMap(([typeUrl, named]) => {
        this.table(typeUrl).revision++;
        const names = [...named.keys()];
        return this.broadcast(typeUrl, subscription => subscription.onChange(names));
      });
  }

  private broadcast(typeUrl: string, owed: (to: Subscription) => Response | undefined): Sent[] {
    return [...this.streams].flatMap(stream => {
      const subscription = stream.subscriptions.get(typeUrl);
      const response = subscription && owed(subscription);
      return response ? { stream, typeUrl, nonce: stream.send(subscription, response) } : [];
    });
  }
}

/** Groups by type URL and name. Of two items with the same key, the later one stays. */
function byType<T extends ResourceKey>(items: readonly T[]): Map<string, Map<string, T>> {
  const groups = new Map<string, Map<string, T>>();
  for (const item of items) {
    const named = groups.get(item.typeUrl) ?? new Map<string, T>();
    groups.set(item.typeUrl, named.set(item.name, item));
  }
  return groups;
}

export type Call = ServerDuplexStream<Buffer, Uint8Array>;

export interface Method {
  readonly service: Service;
  readonly name: string;
  readonly apiType: Variant;
}

/** Hears all that is said on the streams. */
export interface StreamObserver {
  requested(request: ClientRequest): void;
  responded(stream: number, nonce: string, version: string, response: Response): void;
  closed(stream: number): void;
}

interface AwaitedReply {
  readonly typeUrl: string;
  readonly nonce: number;
  readonly resolve: (reply: ClientReply | undefined) => void;
}

/** One client's stream: its subscriptions, and the replies that someone is waiting for. */
class DiscoveryStream {
  readonly subscriptions = new Map<string, Subscription>();
  private readonly awaited = new Set<AwaitedReply>();
  private responses = 0;
  private closed = false;

  constructor(
    private readonly id: number,
    private readonly method: Method,
    private readonly call: Call,
    private readonly publisher: Publisher,
  ) {
    call.on('data', (bytes: Buffer) => this.receive(bytes));
    call.on('end', () => this.end(status.OK, ''));
    for (const event of ['cancelled', 'close', 'error']) call.on(event, () => this.forget());
  }

  /** Returns the response's nonce. */
  send(subscription: Subscription, response: Response): number {
    const { typeUrl, revision } = subscription.table;
    subscription.nonce = String(++this.responses);
    // A heartbeat must repeat the version that this client has, whatever changed for others.
    if (!response.heartbeat) subscription.version = String(revision);
    const { nonce, version } = subscription;
    this.call.write(encodeResponse(this.method.apiType, { typeUrl, version, nonce }, response));
    this.publisher.options.observer?.responded(this.id, nonce, version, response);
    return this.responses;
  }

  /** The reply to a response just sent, or nothing if the stream ends without one. */
  reply({ typeUrl, nonce }: { typeUrl: string; nonce: number }): Promise<ClientReply | undefined> {
    if (this.closed) return Promise.resolve(undefined);
    return new Promise(resolve => this.awaited.add({ typeUrl, nonce, resolve }));
  }

  end(code: status, details: string): void {
    if (this.closed) return;
    this.forget();
    if (code === status.OK) this.call.end();
    else this.call.emit('error', { code, details });
  }

  /** Stops serving the stream, whose call has ended or is about to be cut off. */
  forget(): void {
    if (this.closed) return;
    this.closed = true;
    for (const { resolve } of this.awaited) resolve(undefined);
    this.awaited.clear();
    this.publisher.options.observer?.closed(this.id);
    this.publisher.streams.delete(this);
    this.publisher.log.notify();
  }

  private receive(bytes: Buffer): void {
    if (this.closed) return;
    let request: ClientRequest;
    try {
      const { apiType, name, service } = this.method;
      request = decodeRequest({ apiType, method: name, stream: this.id }, bytes, service);
    } catch (error) {
      return this.end(status.INVALID_ARGUMENT, `bad discovery request: ${messageOf(error)}`);
    }
    const subscription = this.subscriptionTo(request.typeUrl);
    this.publisher.options.observer?.requested(request);
    this.settleReplies(request);
    const response = subscription.onRequest(request);
    if (response) this.send(subscription, response);
    this.publisher.log.add(request);
  }

  /** A client may answer only the latest of several responses, so that settles the earlier ones. */
  private settleReplies({ typeUrl, nonce, errorDetail }: ClientRequest): void {
    for (const awaited of this.awaited) {
      if (awaited.typeUrl === typeUrl && awaited.nonce <= Number(nonce)) {
        this.awaited.delete(awaited);
        awaited.resolve({ stream: this.id, typeUrl, ...(errorDetail && { errorDetail }) });
      }
    }
  }

  private subscriptionTo(typeUrl: string): Subscription {
    let subscription = this.subscriptions.get(typeUrl);
    if (!subscription) {
      const table = this.publisher.table(typeUrl);
      subscription =
        this.method.apiType === 'GRPC'
          ? new SotwSubscription(table)
          : new DeltaSubscription(table, this.publisher.options.reportMissing);
      this.subscriptions.set(typeUrl, subscription);
    }
    return subscription;
  }
}
