import type { ConfigSource } from './config-source';
import type { RouteConfiguration } from './routes';

/** A connection manager's way of choosing a RouteConfiguration for each request. */
export interface ScopedRoutes {
  readonly name: string;
  /** How each part of a request's key is found, in order. */
  readonly fragments: readonly KeyFragment[];
  /** Unset if they are discovered, from `scopesSource`. */
  readonly scopes: readonly ScopedRouteConfiguration[] | undefined;
  readonly scopesSource?: ConfigSource;
  /** For the scopes that name their routes. */
  readonly routesSource?: ConfigSource;
}

export interface KeyFragment {
  /** In lower case. */
  readonly header: string;
  /** What divides the header into elements. If empty, it is all one element. */
  readonly separator: string;
  /** The element at this index, or the value of the first that has this key. */
  readonly element: number | { readonly key: string; readonly separator: string };
}

/** One scope: the routes of the requests that have its key. */
export interface ScopedRouteConfiguration {
  readonly name: string;
  readonly key: readonly string[];
  /** The routes themselves, or the name of the RouteConfiguration that has them. */
  readonly routes: RouteConfiguration | string;
  /** Whether its routes and clusters are left unfetched until a request needs them. */
  readonly onDemand: boolean;
}
