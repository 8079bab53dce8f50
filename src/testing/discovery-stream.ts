import { status, type ServerDuplexStream } from '@grpc/grpc-js';
import { messageOf } from '../util/errors';
import {
  decodeRequest,
  encodeResponse,
  type ClientReply,
  type ClientRequest,
  type Response,
  type Variant,
} from './protocol';
import type { ResourceTable } from './resource-table';
import { typeFor, type Service } from './services';
import { DeltaSubscription, SotwSubscription, type Subscription } from './subscription';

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

export interface StreamHost {
  readonly observer?: StreamObserver;
  readonly reportMissing: boolean;
  table(typeUrl: string): ResourceTable;
  onRequest(request: ClientRequest): void;
  onClose(stream: DiscoveryStream): void;
}

interface AwaitedReply {
  readonly typeUrl: string;
  readonly nonce: number;
  readonly resolve: (reply: ClientReply | undefined) => void;
}

/** One client's stream: its subscriptions, and the replies that someone is waiting for. */
export class DiscoveryStream {
  readonly subscriptions = new Map<string, Subscription>();
  private readonly awaited = new Set<AwaitedReply>();
  private responses = 0;
  private closed = false;

  constructor(
    private readonly id: number,
    private readonly method: Method,
    private readonly call: Call,
    private readonly host: StreamHost,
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
    this.host.observer?.responded(this.id, nonce, version, response);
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
    this.host.observer?.closed(this.id);
    this.host.onClose(this);
  }

  private receive(bytes: Buffer): void {
    if (this.closed) return;
    let request: ClientRequest;
    try {
      const { apiType, name, service } = this.method;
      const decoded = decodeRequest({ apiType, method: name, stream: this.id }, bytes);
      request = { ...decoded, typeUrl: typeFor(service, decoded.typeUrl) };
    } catch (error) {
      this.end(status.INVALID_ARGUMENT, `bad discovery request: ${messageOf(error)}`);
      return;
    }
    const subscription = this.subscriptionTo(request.typeUrl);
    this.host.observer?.requested(request);
    this.settleReplies(request);
    const response = subscription.onRequest(request);
    if (response) this.send(subscription, response);
    this.host.onRequest(request);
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
      const table = this.host.table(typeUrl);
      subscription =
        this.method.apiType === 'GRPC'
          ? new SotwSubscription(table)
          : new DeltaSubscription(table, this.host.reportMissing);
      this.subscriptions.set(typeUrl, subscription);
    }
    return subscription;
  }
}
