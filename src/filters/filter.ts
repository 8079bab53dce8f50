// The contract between HTTP filters and the adapters that run them. It knows no transport.
import type { HttpFilterParser } from '../resources/listener/http-filters';
import type { HttpFilter, Route, VirtualHost } from '../resources/model/routes';
import type { RouteRequest } from '../routing/request';
import type { Environment, RuntimeSnapshot } from '../util/environment';
import type { XdsError } from '../util/errors';

export interface FilterDefinition<Config = unknown> extends HttpFilterParser<Config> {
  /** gRPC channels and servers don't run it. */
  readonly httpOnly?: true;
  /**
   * Called for each route that uses `config`, and again if the runtime changes. Undefined if the
   * filter would do nothing. `inChain` has the configuration that `config` overrides, if it does,
   * and `overrides` those of every level, most specific first.
   */
  create(
    config: Config,
    runtime: RuntimeSnapshot | undefined,
    inChain: HttpFilter,
    overrides: readonly Config[],
  ): Filter | undefined;
}

/** What running a filter needs of its definition. */
export type Runnable<Config = unknown> = Pick<FilterDefinition<Config>, 'httpOnly' | 'create'>;

/** Serves every request of its routes, so it keeps no state for any one of them. */
export interface Filter {
  /**
   * The one of a route's weighted clusters that the request is tied to. Asked before `onRequest`.
   */
  pinCluster?(request: RouteRequest, clusters: { has(name: string): boolean }): string | undefined;
  /** Runs once, before the first attempt. A promise holds the request back. */
  onRequest?(exchange: Exchange): Refusal | undefined | Promise<Refusal | undefined>;
  /** Runs in its place for an HTTP request that comes from a route whose cluster was retired. */
  onReroute?(exchange: Exchange): Refusal | undefined;
  /** What `onRequest` would do, with nothing drawn, counted or sent. */
  foresee?(exchange: Exchange): Forecast;
  /** Runs once, if an endpoint answers, before the caller sees the response's headers. */
  onResponse?(exchange: Exchange, response: Response): void;
}

/** Each `share` is of the requests that are like this one, from 0 to 1. */
export interface Forecast {
  readonly refusal?: { readonly value: Refusal; readonly share: number } | undefined;
  readonly delayMs?: { readonly value: number; readonly share: number } | undefined;
}

/** One request on its way through the filters. */
export interface Exchange {
  readonly request: RouteRequest;
  readonly env: Environment;
  /** Where the request is going. `cluster` is empty if it is answered here. */
  readonly route?:
    | { readonly route: Route; readonly virtualHost: VirtualHost; readonly cluster: string }
    | undefined;
  /** Adds a value to what is sent on. `name` is in lower case, and both are valid in a header. */
  addRequestHeader?(name: string, value: string, overwrite?: boolean): void;
  removeRequestHeader?(name: string): void;
  /** Likewise for whatever response the caller gets, local ones included. */
  addResponseHeader?(name: string, value: string, overwrite?: boolean): void;
  /** Each piece of the response's body waits for `pace`, which is never asked for two at once. */
  paceResponse?(pace: Pace): void;
  /** Asks for the endpoint that has one of these addresses, for as long as it is usable. */
  preferEndpoint(addresses: readonly string[]): void;
  /** `listener` is called when the request ends, however it does. */
  onEnd(listener: () => void): void;
}

export type Pace = (bytes: number) => Promise<void>;

export interface Response {
  /** As the route names it. */
  readonly cluster: string;
  /** Those of the endpoint that answered, with the one that was used first. */
  readonly addresses: readonly string[];
  /** `value` must be printable ASCII. */
  addHeader(name: string, value: string): void;
  removeHeader(name: string): void;
  removeHeadersWithPrefix(prefix: string): void;
}

/**
 * Ends a request unsent. At least one status is set; an adapter derives the other if it needs it.
 */
export interface Refusal {
  readonly httpStatus?: number;
  readonly grpcStatus?: number;
  readonly message: string;
  readonly headers?: readonly (readonly [string, string])[];
  /** For HTTP. Unset is Envoy's for that filter, or none. */
  readonly body?: string;
  /**
   * Set for a fault, as against a policy's answer. A dispatcher rejects with it, and a gateway
   * answers `httpStatus` with no detail.
   */
  readonly error?: XdsError;
}
