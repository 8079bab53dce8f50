import type { Host } from '../../lb/host';
import type { Cluster } from '../../resources/model/clusters';
import type { HttpForward, HttpHashPolicy } from '../../resources/model/http';
import type { HeaderList } from '../../routing/http-headers';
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
  /**
   * Gives the cluster's own HTTP filters for one attempt, or undefined if it has none. It is called
   * for retries and mirrors too, with the member that was picked if the cluster is an aggregate.
   */
  clusterFilters?(cluster: Cluster): AttemptFilters | undefined;
  /** Told of the endpoint whose response is about to go to the sink. */
  answered(host: Host): void;
  /**
   * Gives the cluster to use in place of a retired one, and from then on describes the new route.
   * Returns a cancel function if it waits.
   */
  reroute(done: (cluster: ClusterRef | XdsError) => void): (() => void) | undefined;
  explain(error: XdsError): XdsError;
}

/** A cluster's HTTP filters, as they run on one attempt. */
export interface AttemptFilters {
  /** Edits this attempt's own copy of the request, which has the router's headers already. */
  onRequest(request: HttpRequest): void;
  /** Edits the response's headers, before the retry policy judges them. */
  onResponse(status: number, headers: HeaderList): void;
}
