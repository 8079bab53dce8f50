import type { Host } from '../../lb/host';
import type { HttpForward, HttpHashPolicy } from '../../resources/model/http';
import type { HttpRequest } from '../../routing/http-request';
import type { XdsError } from '../../util/errors';
import type { RouteTable } from '../../watchers/graph/route-table';
import type { ClusterRef } from '../http';

/** A request that has been routed. */
export interface Forwarding {
  /** Already rewritten and edited. */
  readonly request: HttpRequest;
  readonly cluster: ClusterRef;
  readonly table: RouteTable;
  /** For a tap. A mirror has none. */
  readonly route?: object;
  readonly settings: HttpForward;
  /** How much of the body is kept for retries and mirrors. */
  readonly bufferLimitBytes: number;
  /** Each has an edited copy of the request, whose body is ignored. */
  readonly mirrors: readonly { readonly cluster: ClusterRef; readonly request: HttpRequest }[];
  readonly hash: bigint | undefined;
  readonly affinity: readonly string[] | undefined;
  /** Its hash by its cluster's own policies, which override the route's. A mirror has none. */
  hashBy?(policies: readonly HttpHashPolicy[]): bigint | undefined;
  /** Told of the endpoint whose response is about to go to the sink. */
  answered(host: Host): void;
  /**
   * Gives the cluster to use in place of a retired one, and from then on describes the new route.
   * Returns a cancel function if it waits.
   */
  reroute(done: (cluster: ClusterRef | XdsError) => void): (() => void) | undefined;
  explain(error: XdsError): XdsError;
}
