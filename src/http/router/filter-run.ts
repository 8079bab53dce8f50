import type { Exchange, Filter, Pace, Refusal, Response } from '../../filters/filter';
import type { Host } from '../../lb/host';
import { addressesOf } from '../../resources/cluster/endpoints';
import { append } from '../../routing/header-edits';
import type { HeaderList } from '../../routing/http-headers';
import type { HttpRequest } from '../../routing/http-request';
import type { Environment } from '../../util/environment';

type Outcome = Refusal | undefined;

/** Takes one HTTP request through the filters of its route. */
export class FilterRun implements Exchange {
  pace: Pace | undefined;
  affinity: readonly string[] | undefined;
  private readonly responseHeaders: [name: string, value: string, overwrite: boolean][] = [];
  private readonly endListeners: (() => void)[] = [];
  private ended = false;

  constructor(
    readonly request: HttpRequest,
    private readonly filters: readonly Filter[],
    readonly env: Environment,
    readonly route: Exchange['route'],
  ) {}

  addRequestHeader(name: string, value: string, overwrite = false): void {
    if (overwrite) this.request.headers.set(name, value);
    else append(this.request.headers, name, value);
  }

  removeRequestHeader(name: string): void {
    this.request.headers.remove(name);
  }

  addResponseHeader(name: string, value: string, overwrite = false): void {
    this.responseHeaders.push([name, value, overwrite]);
  }

  paceResponse(pace: Pace): void {
    this.pace = pace;
  }

  preferEndpoint(addresses: readonly string[]): void {
    this.affinity = addresses;
  }

  onEnd(listener: () => void): void {
    if (this.ended) listener();
    else this.endListeners.push(listener);
  }

  /** A promise only if a filter holds the request back. */
  start(from = 0): Outcome | Promise<Outcome> {
    for (let i = from; i < this.filters.length && !this.ended; i++) {
      const outcome = this.filters[i]?.onRequest?.(this);
      if (outcome instanceof Promise) return outcome.then(refusal => refusal ?? this.start(i + 1));
      if (outcome) return outcome;
    }
    return undefined;
  }

  /** For a request that has been through another route's filters, and so is counted already. */
  recheck(): Outcome {
    for (const filter of this.filters) {
      const refusal = filter.onReroute?.(this);
      if (refusal) return refusal;
    }
    return undefined;
  }

  /** `host` is unset if no endpoint answered. */
  respond(headers: HeaderList, cluster: string, host: Host | undefined): void {
    if (host) {
      const response: Response = {
        cluster,
        addresses: addressesOf(host.endpoint),
        addHeader: (name, value) => headers.add(name, value),
        removeHeader: name => headers.remove(name),
        removeHeadersWithPrefix: prefix => headers.removeWhere(name => name.startsWith(prefix)),
      };
      for (const filter of this.filters.toReversed()) filter.onResponse?.(this, response);
    }
    for (const [name, value, overwrite] of this.responseHeaders) {
      if (overwrite) headers.set(name, value);
      else headers.add(name, value);
    }
  }

  end(): void {
    this.ended = true;
    for (const listener of this.endListeners.splice(0)) listener();
  }
}
