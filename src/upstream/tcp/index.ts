// Clusters for a TCP proxy's connections, under Envoy's rules in any profile.
import type { Socket } from 'node:net';
import type { Host } from '../../lb/host';
import { type Lease, NO_TRAILERS, type Outcome } from '../../lb/lease';
import type { ClusterShare } from '../../lb/services';
import type { Connection, ConnectionListener } from '../../lb/transport';
import { clusterLabel } from '../../resources/labels';
import type { Cluster, Endpoint, Locality } from '../../resources/model/clusters';
import type { ResolvedCluster } from '../../resources/model/target';
import { type Dialer, endpointDialer } from '../../security/dialer';
import type { Principals } from '../../security/peer-certificate';
import { messageOf, XdsError } from '../../util/errors';
import {
  type ClusterRef,
  keyOf,
  Upstream,
  type UpstreamAttempt,
  type UpstreamContext,
  withEnvoyDefaults,
} from '../cluster';
import { cannotConnect, isOurFault, NO_ANSWER } from '../http/sender';
import { openTunnel } from './tunnel';

/** This is Envoy's default. */
const MAX_CONNECTIONS = 1024;

/** The clusters of one router. */
export class TcpUpstreams {
  private readonly byName = new Map<string, TcpUpstream>();

  constructor(private readonly context: UpstreamContext) {}

  /** As `Upstream.acquire`, but it gives a connection that has passed the circuit breakers. */
  acquire(
    ref: ClusterRef,
    attempt: UpstreamAttempt,
    done: (result: EndpointConnection | XdsError | 'retired') => void,
  ): (() => void) | undefined {
    const name = keyOf(ref);
    if (ref.retired) return void done('retired');
    const upstream =
      this.byName.get(name) ?? new TcpUpstream(this.context, () => this.byName.delete(name));
    this.byName.set(name, upstream);
    return upstream.acquire(ref, attempt, lease =>
      done(lease === 'retired' || lease instanceof XdsError ? lease : upstream.admit(lease)),
    );
  }
}

class TcpUpstream extends Upstream<TcpEndpoint> {
  /** Its open connections, by their endpoint. */
  readonly connections = new Map<Host, Set<EndpointConnection>>();

  open(
    endpoint: Endpoint,
    cluster: Cluster,
    listener: ConnectionListener,
    locality: Locality,
  ): TcpEndpoint {
    return new TcpEndpoint(listener, () =>
      endpointDialer(cluster, endpoint, locality, this.context),
    );
  }

  /** As in Envoy, a connection counts from its pick, and is pending until it is made. */
  admit(lease: Lease<TcpEndpoint>): EndpointConnection | XdsError {
    const { cluster, host } = lease;
    const share = this.services.join(cluster);
    const { connections, pending } = share.requests;
    const { maxConnections = MAX_CONNECTIONS, maxConnectionsPerHost } = cluster.http ?? {};
    const limits = [
      ['thresholds.max_connections', connections, maxConnections],
      ['thresholds.max_pending_requests', pending, cluster.maxPendingRequests],
      // Envoy allows an endpoint one connection whatever its limit.
      [
        'per_host_thresholds.max_connections',
        this.connections.get(host)?.size,
        maxConnectionsPerHost,
      ],
    ] as const;
    const reached = limits.find(([, count = -1, limit = Infinity]) => count >= limit);
    if (!reached) return new EndpointConnection(lease, share, this);
    lease.abandon();
    share.load?.dropped(undefined);
    share.close();
    const why = `circuit_breakers.${reached[0]} is ${reached[2]}`;
    return new XdsError(
      'CIRCUIT_OPEN',
      `${clusterLabel(cluster)} has too many connections: ${why}`,
    );
  }

  override balancerChanged(): void {
    super.balancerChanged();
    if (this.connections.size > 0) queueMicrotask(() => this.cutOffUnhealthy());
  }

  protected override adapt(resolved: ResolvedCluster | undefined): ResolvedCluster | undefined {
    return resolved && withTcpRules(resolved);
  }

  private cutOffUnhealthy(): void {
    // The balancer tells of no further change until it has been asked about this one.
    void this.balancer.state;
    for (const [host, connections] of this.connections) {
      if (!host.cluster.closesOnHealthFailure || !(host.ejected || host.failingChecks)) continue;
      const why = `${messageOf(host.failure)}, and the cluster has close_connections_on_host_health_failure`;
      for (const each of connections) each.onUnhealthy?.(each.failure(why));
    }
  }
}

/** A cluster always gives the same object, since the engine tells by identity what has changed. */
const tcpClusters = new WeakMap<Cluster, Cluster>();

function withTcpRules(resolved: ResolvedCluster): ResolvedCluster {
  const { name, cluster, members } = resolved;
  if (!cluster) return resolved;
  if (members) return { ...resolved, members: members.map(withTcpRules) };
  // With no protocol, its circuit breakers could not be read either.
  if (cluster.http?.problem && !cluster.http.protocol) {
    const problem = `${clusterLabel(cluster)} cannot take connections: ${cluster.http.problem}`;
    return { name, error: new XdsError('RESOURCE_INVALID', problem) };
  }
  const view = tcpClusters.get(cluster) ?? { ...withEnvoyDefaults(cluster), maxRequests: Infinity };
  tcpClusters.set(cluster, view);
  return { ...resolved, cluster: view };
}

/**
 * An endpoint is always ready, and only outlier detection or health checks take it out. It is never
 * probed, since a database logs an empty connection, and may block a host that makes many.
 */
class TcpEndpoint implements Connection {
  private dialer: Dialer | undefined;
  /** The engine is one user, and each dial under way is another. */
  private users = 1;

  constructor(
    private readonly listener: ConnectionListener,
    private readonly newDialer: () => Dialer,
  ) {}

  connect(): void {
    this.listener.report('ready');
  }

  async dial(signal: AbortSignal): Promise<{ socket: Socket; dialer: Dialer }> {
    this.users++;
    try {
      const dialer = (this.dialer ??= this.newDialer());
      return { dialer, socket: await dialer.dial({ versions: [], isOpaque: true, signal }) };
    } finally {
      this.close();
    }
  }

  close(): void {
    if (--this.users > 0) return;
    this.dialer?.close();
    this.dialer = undefined;
  }
}

/** One connection's place on an endpoint, from its pick until it has closed. */
export class EndpointConnection {
  readonly host: Host;
  onUnhealthy: ((error: XdsError) => void) | undefined;
  private readonly abort = new AbortController();
  private dialer: Dialer | undefined;
  private state: 'pending' | 'open' | 'ended' = 'pending';

  constructor(
    private readonly lease: Lease<TcpEndpoint>,
    private readonly share: ClusterShare,
    private readonly upstream: TcpUpstream,
  ) {
    const { connections } = upstream;
    this.host = lease.host;
    connections.set(this.host, (connections.get(this.host) ?? new Set()).add(this));
    share.requests.connections++;
    share.requests.pending++;
    lease.start();
  }

  /** Gives a socket that may be half closed, and keeps no process alive. It never rejects. */
  async dial(tunnelTo: string | undefined): Promise<Socket | XdsError> {
    const { lease, abort } = this;
    const { cluster } = lease;
    const timer = this.upstream.env.clock.after(cluster.connectTimeoutMs, () =>
      abort.abort(new Error(`${NO_ANSWER} ${cluster.connectTimeoutMs / 1000} s`)),
    );
    try {
      const { socket, dialer } = await lease.connection.dial(abort.signal);
      if (tunnelTo) await openTunnel(socket, tunnelTo, abort.signal);
      if (this.state === 'ended' || socket.destroyed) {
        throw socket.destroy().errored ?? new Error('the connection closed');
      }
      this.dialer = dialer;
      this.state = 'open';
      this.share.requests.pending--;
      lease.connected();
      return socket;
    } catch (error) {
      this.end(isOurFault(error) ? 'reset' : 'connect_failure');
      return cannotConnect(cluster, this.host.address, error);
    } finally {
      timer.cancel();
    }
  }

  get principals(): Principals | undefined {
    return this.dialer?.principals;
  }

  /** In TLS 1.3, a server's refusal of our certificate comes after the dial, as an error. */
  refusal(cause: Error): XdsError | undefined {
    const refusal = this.dialer?.refusal?.(cause);
    return refusal && cannotConnect(this.lease.cluster, this.host.address, refusal);
  }

  failure(cause: Error | string): XdsError {
    const problem = `${clusterLabel(this.lease.cluster)} lost its connection to ${this.host.address}: ${messageOf(cause)}`;
    return new XdsError('UPSTREAM_FAILED', problem, cause instanceof Error ? { cause } : {});
  }

  /** Stops a dial that is under way, and gives up the place. Only the first call counts. */
  end(outcome: Extract<Outcome, 'connect_failure' | 'closed' | 'reset'>): void {
    const { state, share, host } = this;
    if (state === 'ended') return;
    this.state = 'ended';
    if (state === 'pending') {
      share.requests.pending--;
      this.abort.abort();
    }
    share.requests.connections--;
    const { connections } = this.upstream;
    connections.get(host)?.delete(this);
    if (connections.get(host)?.size === 0) connections.delete(host);
    this.lease.end(outcome === 'closed', NO_TRAILERS, outcome);
    share.close();
  }
}
