// The Cluster by which Istio's sidecar reaches its application. A served port dials nothing, but it
// keeps that Cluster's limits, and does to a request what the sidecar's router would.
import type { Verdict } from '../filters/filter';
import { parseHostPort } from '../resources/address';
import { WILDCARD } from '../resources/delivery';
import type { Cluster } from '../resources/model/clusters';
import type { FilterChain } from '../resources/model/listener';
import { ClusterType } from '../resources/types';
import { NONE } from '../resources/validation';
import { HOP_BY_HOP } from '../routing/hop-by-hop';
import type { RoutePlan } from '../routing/route-plan';
import type { Refusal } from '../routing/stream';
import { OPERATION, SERVICE_TIME } from '../upstream/forward/envoy-headers';
import type { Environment } from '../util/environment';
import { quote } from '../util/text';
import { Dependency, type DependencyOwner } from '../watchers/graph/dependency';
import type { Subscription } from '../watchers/store/entry';
import type { Ends } from './caller';
import type { Connection } from './connection';
import { type InboundRequest, NOT_SERVED } from './request';

/** Envoy's default for each circuit breaker, and the value by which istiod turns one off. */
const DEFAULT_LIMIT = 1024;
const UNLIMITED = 2 ** 32 - 1;
const OVERFLOW_TEXT =
  'upstream connect error or disconnect/reset before headers. reset reason: overflow';
const OVERFLOW: Refusal = {
  httpStatus: 503,
  message: OVERFLOW_TEXT,
  body: OVERFLOW_TEXT,
  responseFlag: 'UO',
  headers: [['x-envoy-overloaded', 'true']],
};

/** What an application has in hand. It outlasts Listeners, and ports that share a Cluster share it. */
class Load {
  requests = 0;
  /** Each HTTP/1 request would take a connection of its own. */
  connections = 0;
  readonly waiting = new Set<() => void>();
}

const loads = new WeakMap<Environment, Map<string, Load>>();

/** The name of the one Cluster to which a chain leads, if it has only one. */
export function clusterOf({ served, http }: FilterChain): string | undefined {
  if (served?.tcp) return served.tcp.cluster;
  const hosts = typeof http?.routes === 'object' ? http.routes.virtualHosts : NONE;
  const names = hosts
    .flatMap(host => host.routes)
    .flatMap(({ action }) => (action.kind === 'forward' ? action.clusters : NONE))
    .map(({ name }) => name);
  return new Set(names).size === 1 ? names[0] : undefined;
}

/** The addresses that a Sidecar's `defaultEndpoint` gives it. With none, a caller's own port stands. */
export function endpointsOf({ discovery }: Cluster): string[] | undefined {
  if (discovery.kind !== 'static') return undefined;
  const localities = discovery.endpoints.priorities.flat();
  return localities.flatMap(({ endpoints }) => endpoints.map(({ address }) => address));
}

/** They are about the caller's connection, which ends at a sidecar. Node needs the body's framing. */
function dropConnectionHeaders(headers: InboundRequest['headers']): void {
  const { flat } = headers;
  for (let i = flat.length - 2; i >= 0; i -= 2) {
    const name = flat[i];
    if (name === undefined || !HOP_BY_HOP.has(name) || name === 'transfer-encoding') continue;
    if (name !== 'te' || flat[i + 1] !== 'trailers') headers.remove(name);
  }
}

export class ApplicationCluster {
  private readonly resource: Dependency<Cluster>;
  private readonly listing: Subscription<Cluster>;
  private readonly load: Load;
  private checked: { cluster: Cluster; problem: string | undefined } | undefined;

  /** `reaches` says whether the application is at one of some endpoints, or else at the port itself. */
  constructor(
    name: string,
    owner: DependencyOwner,
    private readonly env: Environment,
    private readonly reaches: ((endpoints: string[] | undefined) => boolean) | undefined,
  ) {
    this.resource = new Dependency(ClusterType, name, undefined, owner);
    const listed = (): void => owner.changed();
    this.listing = owner.resources.subscribe(ClusterType, WILDCARD, {
      changed: () => undefined,
      listed,
      isPassive: true,
    });
    const byName = loads.get(env) ?? new Map<string, Load>();
    this.load = byName.get(name) ?? new Load();
    loads.set(env, byName.set(name, this.load));
  }

  /** istiod sends Clusters ahead of their Listener, so a new policy need not wait for one that it left out. */
  get isWarm(): boolean {
    return Boolean(this.resource.value ?? this.resource.error ?? this.listing.answered);
  }

  /** Why the application is not to have this chain's callers, if it is not. */
  get problem(): string | undefined {
    const { value: cluster, error, name } = this.resource;
    // A Cluster that was rejected may have had limits.
    if (!cluster) return error?.code === 'RESOURCE_INVALID' ? error.message : undefined;
    if (this.checked?.cluster !== cluster) {
      const endpoints = endpointsOf(cluster);
      const where = endpoints ? endpoints.join(', ') || 'no endpoint' : 'another server';
      const problem = `Cluster ${quote(name)} sends its callers to ${where}`;
      this.checked = {
        cluster,
        problem: this.reaches?.(endpoints) === false ? problem : undefined,
      };
    }
    return this.checked.problem;
  }

  /** The ends that the sidecar's own connection to the application would have. */
  endsFor(ends: Ends): Ends {
    const cluster = this.resource.value;
    const to = parseHostPort((cluster && endpointsOf(cluster)?.[0]) ?? '');
    const { host: localAddress = ends.localAddress, port: localPort = ends.localPort } = to ?? {};
    const source = cluster?.connection?.sourceAddresses?.[localAddress.includes(':') ? 6 : 4];
    const remoteAddress = source ?? to?.host ?? ends.remoteAddress;
    return { ...ends, remoteAddress, localAddress, localPort };
  }

  /** Counts a TCP proxy's connection. Gives false if the application has all that it may. */
  takeConnection(connection: Connection): boolean {
    const { load } = this;
    if (load.connections >= this.maxConnections) return false;
    load.connections++;
    connection.onClose(() => this.freeConnection());
    return true;
  }

  /** Takes a request that has its route, and has yet to meet the filters. */
  receive(request: InboundRequest, { route, router }: RoutePlan): void {
    const { headers, upgrade } = request;
    const { traces, settings } = router.table.http;
    // A caller that has named the operation itself is not told of the route's name for it.
    const isNamed = traces && headers.get(OPERATION) !== undefined;
    const operation = traces && !isNamed ? route.operation : undefined;
    if (isNamed) headers.remove(OPERATION);
    if (!upgrade && request.protocol !== 'HTTP/2') dropConnectionHeaders(headers);
    request.editResponse(({ headers: sent }) => {
      const { forwardedAt } = request;
      if (operation) sent.set(OPERATION, operation);
      // Node dates only the responses that it writes itself.
      if (upgrade) return void (sent.get('date') ?? sent.set('date', new Date().toUTCString()));
      if (forwardedAt !== undefined && !settings?.suppressEnvoyHeaders && request.isReceived) {
        sent.set(SERVICE_TIME, `${Math.floor(this.env.clock.now() - forwardedAt)}`);
      }
    });
  }

  /** Takes a request that has passed every filter. It may have to wait for its turn. */
  forward(request: InboundRequest): Verdict {
    if (this.problem) return NOT_SERVED;
    request.forwardedAt = this.env.clock.now();
    const cluster = this.resource.value;
    if (!cluster || Math.min(cluster.maxRequests, this.maxConnections) >= UNLIMITED) {
      return undefined;
    }
    const isHttp2 = cluster.followsCaller
      ? request.protocol === 'HTTP/2'
      : cluster.http?.protocol?.version === 'http2';
    const { load } = this;
    if (isHttp2 || load.connections < this.maxConnections) {
      return this.begin(request, cluster, !isHttp2);
    }
    if (load.waiting.size >= (cluster.maxPendingRequests ?? DEFAULT_LIMIT)) return OVERFLOW;
    return new Promise(resolve => {
      const start = (): void => resolve(this.begin(request, cluster, true));
      load.waiting.add(start);
      request.onEnd(() => load.waiting.delete(start) && resolve(NOT_SERVED));
    });
  }

  /** Lets in the requests that wait, as far as the limits now allow. */
  wake(): void {
    const { load } = this;
    for (const start of load.waiting) {
      if (load.connections >= this.maxConnections) return;
      load.waiting.delete(start);
      start();
    }
  }

  cancel(): void {
    this.resource.cancel();
    this.listing.cancel();
  }

  private get maxConnections(): number {
    const cluster = this.resource.value;
    return cluster ? (cluster.http?.maxConnections ?? DEFAULT_LIMIT) : UNLIMITED;
  }

  private begin(
    request: InboundRequest,
    { maxRequests }: Cluster,
    takesConnection: boolean,
  ): Refusal | undefined {
    const { load } = this;
    if (load.requests >= maxRequests) return OVERFLOW;
    load.requests++;
    if (takesConnection) load.connections++;
    request.onEnd(() => {
      load.requests--;
      if (takesConnection) this.freeConnection();
    });
    return undefined;
  }

  private freeConnection(): void {
    this.load.connections--;
    this.wake();
  }
}
