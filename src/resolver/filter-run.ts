import { Metadata, status, type StatusObject } from '@grpc/grpc-js';
import { addressesOf } from '../resources/endpoints';
import type { Exchange, Filter, Refusal, Response } from '../routing/filters/filter';
import type { Environment } from '../util/environment';
import type { RoutedCall } from './call';

/** gRPC's standard reading of an HTTP status. Any other is UNKNOWN. */
const STATUS_BY_HTTP = new Map([
  [400, status.INTERNAL],
  [401, status.UNAUTHENTICATED],
  [403, status.PERMISSION_DENIED],
  [404, status.UNIMPLEMENTED],
  [429, status.UNAVAILABLE],
  [502, status.UNAVAILABLE],
  [503, status.UNAVAILABLE],
  [504, status.UNAVAILABLE],
]);

/** Takes one gRPC call through the HTTP filters of its route. */
export class FilterRun implements Exchange {
  private readonly endListeners: (() => void)[] = [];
  private answered = false;

  constructor(
    readonly request: RoutedCall,
    private readonly filters: readonly Filter[],
    readonly env: Environment,
  ) {}

  preferEndpoint(addresses: readonly string[]): void {
    this.request.affinity = addresses;
  }

  onEnd(listener: () => void): void {
    this.endListeners.push(listener);
  }

  /** Resolves with the status to end the call with, if it is not to be sent. */
  async start(): Promise<StatusObject | undefined> {
    for (const filter of this.filters) {
      if (this.request.ended) break;
      const refusal = await filter.onRequest?.(this);
      if (refusal) return statusOf(refusal);
    }
    return undefined;
  }

  respond(headers: Metadata): void {
    const { lease, destination } = this.request;
    if (this.answered || !lease || !destination) return;
    this.answered = true;
    const used = lease.connection.subchannel?.getAddress();
    const response: Response = {
      cluster: destination.name,
      addresses: addressesOf(lease.host.endpoint).sort((a, b) => +(b === used) - +(a === used)),
      addHeader: (name, value) => headers.add(name, value),
    };
    for (const filter of this.filters.toReversed()) filter.onResponse?.(this, response);
  }

  end({ metadata }: StatusObject): void {
    // Only a response that is all trailers has a content type in them. A local failure has none.
    if (metadata.get('content-type').length > 0) this.respond(metadata);
    for (const listener of this.endListeners) listener();
  }
}

function statusOf({ grpcStatus, httpStatus = 0, message }: Refusal): StatusObject {
  const code = grpcStatus ?? STATUS_BY_HTTP.get(httpStatus) ?? status.UNKNOWN;
  return { code, details: message, metadata: new Metadata() };
}
