// One request and its response as routes and filters see them, whatever carries them.
import type { FilterServices } from '../filters/services';
import type { Endpoint } from '../resources/model/clusters';
import type { Environment } from '../util/environment';
import { XdsError } from '../util/errors';
import { UNAVAILABLE } from '../util/protocol';
import type { ConditionalEdit, EditableHeaders } from './header-edits';
import type { RouteRequest } from './request';
import type { RoutePlan } from './route-plan';
import type { Traffic } from './traffic';

/** The namespace that holds the claims of each verified token, by its provider's name. */
export const VERIFIED_CLAIMS = 'xds_mesh.jwt_claims';
/** The namespace in which `explain` leaves claims, for filters to take as a verified token's. */
export const ASSUMED_CLAIMS = 'xds_mesh.assumed_claims';

export interface Stream {
  readonly request: StreamRequest;
  /** It is unset if no route matches. */
  readonly route: RoutePlan | undefined;
  /** It is set from `onResponse` on. */
  readonly response: StreamResponse | undefined;
  /** It is set once the stream has ended. */
  readonly outcome: Outcome | undefined;
  /** What filters leave for one another, by the namespace that Envoy's dynamic metadata uses. */
  readonly metadata: Map<string, unknown>;
  /** By the client's clock, in milliseconds. */
  readonly timings: { startedAt: number; respondedAt?: number; endedAt?: number };
  /** It is set if one of its filters `measures`. */
  readonly traffic: Traffic | undefined;
  readonly env: Environment;
  /** How a filter calls a cluster. It throws for a client that has none to call. */
  readonly services: FilterServices;
  /**
   * Reads at most `limit` bytes of the request's body, which is still sent on whole. It rejects if
   * the request ends first, and on a gRPC channel, where grpc-js shows no message before it is sent.
   */
  body(limit: number): Promise<Body>;
  /**
   * Says that the request headers which `isEdited` matches are about to be edited for this route. If
   * the request is routed again, they are first put back as they are now.
   */
  keepForReroute(isEdited: (name: string) => boolean): void;
  /** Sets a namespace of `metadata` for as long as the request keeps this route. */
  setRouteMetadata(namespace: string, value: unknown): void;
  /**
   * Has the request matched to a route again once this filter's `onRequest` has let it through. The
   * filters that follow are those of the new route, and so are the security filters ahead of it.
   */
  clearRouteCache(): void;
  /**
   * Adds a header, named in lower case, to whatever response the caller gets. It is appended, unless
   * `overwrite` is true or names a condition.
   */
  addResponseHeader(name: string, value: string, overwrite?: Overwrite): void;
  /** Makes each piece of the response's body wait for `pace`, which is never asked for two at once. */
  paceResponse(pace: Pace): void;
  /** Asks for the endpoint that has one of these addresses, for as long as it is usable. */
  preferEndpoint(addresses: readonly string[]): void;
  /** Calls `listener` when the stream ends, however it does. */
  onEnd(listener: () => void): void;
}

export type Overwrite = boolean | ConditionalEdit['action'];

export interface StreamRequest extends RouteRequest {
  /** An edit is seen by later filters, and by the endpoint or the application. */
  readonly headers: EditableHeaders;
  /** The query with its `?`, or an empty string. */
  readonly search: string;
  /** In Envoy's spelling. A gRPC call leaves it unset, which means `HTTP/2`. */
  readonly protocol?: string;
  /** It is set for a network filter, whose request is a connection, with no path and no headers. */
  readonly isConnection?: boolean;
  /** Changes the path and the query. A gRPC channel's call and a connection have neither to change. */
  setTarget?(target: string): void;
  /** The first line of a header, which may be a pseudo-header. */
  firstHeader(name: string): string | undefined;
  /** The adapter's half of `Stream.body`, if it can have one. */
  readBody?(limit: number): Promise<Body>;
}

export interface StreamResponse {
  readonly status: number;
  /** These are the trailers of a gRPC response that has nothing else. */
  readonly headers: EditableHeaders;
  /** It is unset for a local reply, and on a server. `address` is the one that was connected to. */
  readonly upstream?: { readonly endpoint: Endpoint; readonly address: string } | undefined;
}

export interface Body {
  readonly bytes: Buffer;
  /** It is false if the body goes on past the limit. */
  readonly isWhole: boolean;
}

export interface Outcome {
  /** Each is unset if the caller was given none. */
  readonly httpStatus?: number | undefined;
  readonly grpcStatus?: number | undefined;
  /** Why the stream failed or was cut short, if it was. */
  readonly error?: Error | undefined;
}

export type Pace = (bytes: number) => Promise<void>;

/** Ends a request unsent. At least one status is set, and an adapter derives the other. */
export interface Refusal {
  readonly httpStatus?: number;
  readonly grpcStatus?: number;
  readonly message: string;
  readonly headers?: readonly (readonly [string, string])[];
  /** The body of an HTTP response. There is none if it is unset. */
  readonly body?: string | Buffer;
  /** Envoy's response flag, for a refusal that is not a filter's. */
  readonly responseFlag?: string;
  /**
   * It is set for a fault, as against a policy's answer. A dispatcher rejects with it, and a gateway
   * or a server answers with no detail.
   */
  readonly error?: XdsError;
  /**
   * `onReroute` sets it if `onRequest` could judge the new route. After `clearRouteCache` that then
   * runs again, in place of this refusal.
   */
  readonly canJudgeAgain?: true;
}

/** The refusal of a request that a filter cannot judge, and so must not let through. */
export function filterFailure(message: string, cause?: unknown): Refusal {
  const error = new XdsError('FILTER_FAILED', message, cause ? { cause } : undefined);
  return { httpStatus: 500, grpcStatus: UNAVAILABLE, message, error };
}

const UNKNOWN = 2;
/** gRPC's standard reading of an HTTP status. */
const GRPC_STATUS_BY_HTTP = new Map([
  [400, 13],
  [401, 16],
  [403, 7],
  [404, 12],
  [429, 14],
  [502, 14],
  [503, 14],
  [504, 14],
]);

export function grpcStatusOf(status: Omit<Outcome, 'error'>): number {
  return status.grpcStatus ?? GRPC_STATUS_BY_HTTP.get(status.httpStatus ?? 0) ?? UNKNOWN;
}

/** Whether a header can go on a gRPC call. gRPC itself owns some names, and others are binary. */
export function fitsMetadata(name: string, value: string): boolean {
  return !/^grpc-|^content-type$|^__proto__$|-bin$|[^\w.-]/.test(name) && /^[ -~]*$/.test(value);
}
