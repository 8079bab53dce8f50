import { Metadata, type StatusObject } from '@grpc/grpc-js';
import type { Exchange, Filter, Pace, Response } from '../filters/filter';
import { fitsMetadata, grpcStatusOf, joined } from '../filters/grpc';
import { addressesOf } from '../resources/cluster/endpoints';
import type { Environment } from '../util/environment';
import type { RoutedCall } from './call';
import { isTrailersOnly } from './streams';

/** Takes one gRPC call through the HTTP filters of its route. */
export class FilterRun implements Exchange {
  pace: Pace | undefined;
  private readonly endListeners: (() => void)[] = [];
  private answered = false;
  /** Emptied once they are on the response's headers or, if it has none, its trailers. */
  private readonly responseHeaders: [name: string, value: string, overwrite?: boolean][] = [];

  constructor(
    readonly request: RoutedCall,
    private readonly filters: readonly Filter[],
    readonly env: Environment,
    readonly route: Exchange['route'],
  ) {}

  addRequestHeader(name: string, value: string, overwrite?: boolean): void {
    addTo(this.request.editMetadata(overwrite ? name : undefined), name, value, overwrite);
  }

  removeRequestHeader(name: string): void {
    this.request.editMetadata(name).remove(name);
  }

  addResponseHeader(name: string, value: string, overwrite = false): void {
    this.responseHeaders.push([name, value, overwrite]);
  }

  paceResponse(pace: Pace): void {
    this.pace = pace;
  }

  preferEndpoint(addresses: readonly string[]): void {
    this.request.affinity = addresses;
  }

  onEnd(listener: () => void): void {
    if (this.request.ended) listener();
    else this.endListeners.push(listener);
  }

  /** Resolves with the status to end the call with, if it is not to be sent. */
  async start(): Promise<StatusObject | undefined> {
    for (const filter of this.filters) {
      if (this.request.ended) break;
      const refusal = await filter.onRequest?.(this);
      if (!refusal) continue;
      this.env.reporter?.refused(
        this.route?.cluster ?? '',
        refusal.error?.code ?? 'FILTER_REFUSED',
      );
      for (const [name, value] of refusal.headers ?? []) this.addResponseHeader(name, value);
      return { code: grpcStatusOf(refusal), details: refusal.message, metadata: new Metadata() };
    }
    return undefined;
  }

  respond(headers: Metadata): void {
    this.addHeaders(headers);
    const { lease, destination } = this.request;
    if (this.answered || !lease || !destination) return;
    this.answered = true;
    const used = lease.connection.subchannel?.getAddress();
    const response: Response = {
      cluster: destination.name,
      addresses: addressesOf(lease.host.endpoint).sort((a, b) => +(b === used) - +(a === used)),
      addHeader: (name, value) => void (fitsMetadata(name, value) && headers.add(name, value)),
      removeHeader: name => headers.remove(name),
      removeHeadersWithPrefix(prefix) {
        for (const name in headers.getMap()) if (name.startsWith(prefix)) headers.remove(name);
      },
    };
    for (const filter of this.filters.toReversed()) filter.onResponse?.(this, response);
  }

  end(result: StatusObject): void {
    const { metadata } = result;
    if (isTrailersOnly(result)) this.respond(metadata);
    this.addHeaders(metadata);
    for (const listener of this.endListeners) listener();
  }

  private addHeaders(metadata: Metadata): void {
    for (const header of this.responseHeaders.splice(0)) addTo(metadata, ...header);
  }
}

function addTo(metadata: Metadata, name: string, value: string, overwrite?: boolean): void {
  if (!fitsMetadata(name, value)) return;
  const old = metadata.get(name);
  metadata.set(name, joined(old.length > 0 ? old.join() : undefined, value, overwrite));
}
