// The contract between HTTP filters and the runner. It knows no transport.
import type { FilterParser } from '../resources/listener/http-filters';
import type { Role } from '../resources/model/listener';
import type { RouteRequest } from '../routing/request';
import type { Refusal, Stream, StreamResponse } from '../routing/stream';
import type { Environment, RuntimeSnapshot } from '../util/environment';

/** One kind of filter. With an entry in ./index.ts, it runs on every adapter of its sides. */
export interface FilterType<Config = unknown> extends FilterParser<Config> {
  /** Set if gRPC channels and servers go without it. */
  readonly httpOnly?: true;
  /** Envoy's response flag for a request that it refuses. */
  readonly responseFlag?: string;
  /**
   * It is called for each route that the filter is on for, and again if the runtime changes.
   * `config` is the most specific override, or else the chain's. Gives undefined if the filter
   * would do nothing.
   */
  create(config: Config, context: FilterContext<Config>): Filter | undefined;
  /** Starts work that requests will need, as a Listener reaches a served port. */
  prepare?(inChain: Config, env: Environment): void;
  /** What must still be done to a caller's request on a route for which the filter is disabled. */
  whenDisabled?(inChain: Config): Filter | undefined;
}

export interface FilterContext<Config> {
  /** The filter's name in its chain. */
  readonly name: string;
  readonly inChain: Config;
  /** Those of every level that has one, the most specific first. */
  readonly overrides: readonly Config[];
  readonly runtime: RuntimeSnapshot | undefined;
  readonly role: Role;
  /** Whether its requests come from another process. */
  readonly isInbound: boolean;
}

export type Verdict = Refusal | undefined | Promise<Refusal | undefined>;

/**
 * Serves every request of its routes, so it keeps the state of one in `Stream.metadata` or a
 * closure. If it throws or rejects, that request alone fails.
 */
export interface Filter {
  /** The clusters that the request is tied to, of which the first that the route has is used. */
  pinnedClusters?(request: RouteRequest): readonly string[];
  /**
   * Runs once, before the first attempt, and a promise holds the request back. Among a cluster's
   * own filters it runs for each attempt, must decide at once, and can only fail the request.
   */
  onRequest?(stream: Stream): Verdict;
  /**
   * Runs in its place for a request that comes from a route whose cluster was retired. That request
   * has been counted already, and still has any edits that `Stream.keepForReroute` was not told of.
   */
  onReroute?(stream: Stream): Refusal | undefined;
  /** It is set if, like a security filter, it must see a route that a later filter has chosen. */
  readonly guardsRoute?: true;
  /**
   * It is set if it reads `Stream.traffic`. Its `onEnd` then runs even for a request that the
   * connection manager refuses ahead of every filter.
   */
  readonly measures?: true;
  /** Says what `onRequest` would do, with nothing drawn, counted or sent. */
  foresee?(stream: Stream): Forecast;
  /** Runs once, last filter first, before the caller sees any response, a local reply included. */
  onResponse?(stream: Stream, response: StreamResponse): void;
  /**
   * Runs once, however the stream ends, for the first of its routes that had a filter of this name.
   * Among a cluster's own filters it runs only for an attempt that is answered or refused.
   */
  onEnd?(stream: Stream): void;
}

/** Each `share` is of the requests that are like this one, from 0 to 1. */
export interface Forecast {
  readonly refusal?: { readonly value: Refusal; readonly share: number } | undefined;
  readonly delayMs?: { readonly value: number; readonly share: number } | undefined;
  /** Why it lets the request through or not, such as the rule that decides, as a clause. */
  readonly reason?: string | undefined;
  /** It is set if only a real request would show the outcome, as when a service decides it. */
  readonly isUndecided?: boolean | undefined;
}
