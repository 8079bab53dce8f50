// Envoy's router, from the chosen cluster on.
import type { Host } from '../../lb/host';
import type { Cluster } from '../../resources/model/clusters';
import type { HttpForward, HttpHashPolicy } from '../../resources/model/http';
import type { ConnectionManager, VirtualHost } from '../../resources/model/routes';
import { append } from '../../routing/header-edits';
import type { HeaderList } from '../../routing/http-headers';
import { HttpRequest, type RequestBody } from '../../routing/http-request';
import type { Flow, ResponseSink } from '../../routing/http-response';
import type { Traffic } from '../../routing/traffic';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import type { ClusterRef } from '../cluster';
import type { Upstreams } from '../http';
import { sizeOf } from './body';
import { ForwardedRequest } from './request';

/** The mirrors in flight may hold this much between them. Past it, requests are not mirrored. */
const MAX_MIRRORED_BYTES = 32 * 1024 * 1024;
/** Each mirror counts for this besides its body, which bounds their number too. */
const MIRROR_OVERHEAD_BYTES = 32 * 1024;

/** A request that has been routed. */
export interface Forwarding {
  /** It has been rewritten and edited already. */
  readonly request: HttpRequest;
  readonly cluster: ClusterRef;
  readonly table: {
    readonly http: Pick<ConnectionManager, 'settings' | 'timeoutMs' | 'tcp' | 'alpn'>;
    readonly virtualHost: Pick<VirtualHost, 'http'>;
  };
  /** A tap is told of it. A mirror has none. */
  readonly route?: object;
  readonly settings: HttpForward;
  /** How much of the body is kept for retries and mirrors. */
  readonly bufferLimitBytes: number;
  /** Each has an edited copy of the request, whose body is ignored. */
  readonly mirrors: readonly { readonly cluster: ClusterRef; readonly request: HttpRequest }[];
  readonly hash: bigint | undefined;
  /** It is set if a filter reports on the request. */
  readonly traffic?: Traffic | undefined;
  readonly affinity: readonly string[] | undefined;
  /** Gives its hash by its cluster's own policies, which override the route's. A mirror has none. */
  hashBy?(policies: readonly HttpHashPolicy[]): bigint | undefined;
  /**
   * Gives the cluster's own HTTP filters for one attempt, or undefined if it has none. It is called
   * for retries and mirrors too, with the member that was picked if the cluster is an aggregate.
   */
  clusterFilters?(cluster: Cluster): AttemptFilters | undefined;
  /** Is told of the endpoint whose response is about to go to the sink. */
  answered(host: Host): void;
  /**
   * Gives the cluster to use in place of a retired one, and from then on describes the new route.
   * Returns a cancel function if it waits.
   */
  reroute(done: (cluster: ClusterRef | XdsError) => void): (() => void) | undefined;
  explain(error: XdsError): XdsError;
}

/** A cluster's HTTP filters, as they run on one attempt. If one throws, the request fails. */
export interface AttemptFilters {
  /** Edits this attempt's own copy of the request, which has the router's headers already. */
  onRequest(request: HttpRequest): void;
  /** Edits the response's headers, before the retry policy judges them. */
  onResponse(status: number, headers: HeaderList): void;
}

/** Sends a request to its cluster, as often as its policy allows. The sink may be called at once. */
export function forward(
  forwarding: Forwarding,
  upstreams: Upstreams,
  env: Environment,
  sink: ResponseSink,
): Flow {
  const mirrored = forwarding.mirrors.length > 0 && forwarding.request.upgrade === undefined;
  const mirrors = mirrored ? new Mirrors(forwarding, upstreams, env) : undefined;
  const request = new ForwardedRequest(forwarding, upstreams, env, sink, mirrors);
  request.start();
  return request;
}

/** Describes a request of our own, which has no route and goes straight to `cluster`. */
export function unrouted(
  request: HttpRequest,
  cluster: ClusterRef,
  settings: HttpForward,
  table: Forwarding['table'] = { http: { timeoutMs: 0 }, virtualHost: {} },
): Forwarding {
  return {
    request,
    cluster,
    table,
    settings,
    bufferLimitBytes: 0,
    mirrors: [],
    hash: undefined,
    affinity: undefined,
    answered: () => undefined,
    reroute: done => void done(new XdsError('RESOURCE_REMOVED', 'its cluster is gone')),
    explain: error => error,
  };
}

/** The copies of one request. They go once its body is whole, and nobody waits for their answers. */
export class Mirrors {
  private readonly flows: Pick<Flow, 'abort'>[] = [];

  constructor(
    private readonly original: Forwarding,
    private readonly upstreams: Upstreams,
    private readonly env: Environment,
  ) {}

  send(body: RequestBody, timeoutMs: number): void {
    const { original, upstreams } = this;
    const bytes = sizeOf(body) + MIRROR_OVERHEAD_BYTES;
    for (const { cluster, request } of original.mirrors) {
      if (upstreams.mirroredBytes + bytes > MAX_MIRRORED_BYTES) return;
      upstreams.mirroredBytes += bytes;
      const release = (): void => {
        if (upstreams.mirrors.delete(flow)) upstreams.mirroredBytes -= bytes;
      };
      const { method, authority, path, search, headers } = request;
      const copy = new HttpRequest(method, authority, path + search, headers, body);
      // Envoy marks a copy as its own request. Its control headers are still not obeyed.
      headers.set('x-envoy-internal', 'true');
      const { podAddress } = this.env;
      const isInMesh = cluster.resolved?.cluster?.istio?.isExternal === false;
      if (podAddress && isInMesh) append(headers, 'x-forwarded-for', podAddress);
      copy.internal = false;
      copy.protocol = request.protocol;
      const forwarding = unrouted(copy, cluster, { timeoutMs }, original.table);
      forwarding.clusterFilters = picked => original.clusterFilters?.(picked);
      const mirror = new ForwardedRequest(forwarding, upstreams, this.env, {
        start: () => undefined,
        data: () => undefined,
        upgrade: (_status, _headers, socket) => void socket.destroy(),
        end: release,
        fail: release,
      });
      const flow = {
        abort(reason: Error): void {
          mirror.abort(reason);
          release();
        },
      };
      this.flows.push(flow);
      upstreams.mirrors.add(flow);
      mirror.start();
    }
  }

  abort(reason: Error): void {
    for (const flow of this.flows) flow.abort(reason);
  }
}
