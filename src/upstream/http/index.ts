// Clusters for HTTP requests: an upstream for each one in use, under Envoy's rules in any profile.
import type { Lease } from '../../lb/lease';
import { retryLimit } from '../../lb/member';
import type { ConnectionListener } from '../../lb/transport';
import { clusterLabel } from '../../resources/labels';
import type { Cluster, Endpoint, Locality } from '../../resources/model/clusters';
import type { ResolvedCluster } from '../../resources/model/target';
import type { Flow } from '../../routing/http-response';
import { XdsError } from '../../util/errors';
import {
  type Acquired,
  type ClusterRef,
  keyOf,
  Upstream,
  type UpstreamAttempt,
  type UpstreamContext,
  withEnvoyDefaults,
} from '../cluster';
import { TimerSweep } from '../forward/timeouts';
import { HttpConnection, LeafCluster } from './connection';
import { DrainingSenders, type Outgoing } from './sender';

export type { ClusterRef };

export interface HttpAttempt extends UpstreamAttempt {
  version(cluster: Cluster): Outgoing['version'];
}

/** This is Envoy's default. */
const MAX_RETRIES = 3;

/** The clusters of one dispatcher, gateway or filter's service. */
export class Upstreams {
  /** Nobody waits for these requests, so closing aborts them. */
  readonly mirrors = new Set<Pick<Flow, 'abort'>>();
  /** How much memory they hold between them. */
  mirroredBytes = 0;
  readonly sweep: TimerSweep;
  private readonly byName = new Map<string, HttpUpstream>();
  private readonly draining = new DrainingSenders();
  private closed: XdsError | undefined;

  constructor(private readonly context: UpstreamContext) {
    this.sweep = new TimerSweep(context.env.clock);
  }

  /** See `Upstream.acquire`. */
  acquire(
    cluster: ClusterRef,
    attempt: HttpAttempt,
    done: (result: Acquired<HttpConnection>) => void,
  ): (() => void) | undefined {
    if (this.closed) return void done(this.closed);
    if (cluster.retired) return void done('retired');
    const key = keyOf(cluster);
    const upstream = this.byName.get(key) ?? this.add(key);
    return upstream.acquire(cluster, attempt, done);
  }

  /**
   * Takes a place in the cluster's `max_retries` or `retry_budget`, across the whole client. Gives
   * a function to call once to give it back, or else the limit that leaves no place.
   */
  reserveRetry({ resolved }: ClusterRef, reachedServer: boolean): (() => void) | string {
    const cluster = resolved?.cluster;
    // With no cluster there is no limit to apply, and the attempt will say what is wrong.
    if (!cluster) return () => undefined;
    const share = this.context.services.join({ ...cluster, loadReporting: undefined });
    const { requests } = share;
    // The default guards servers against a storm of retries, so it spares those that add no load.
    const limit =
      retryLimit(cluster, requests, this.context.env.clock) ??
      (reachedServer ? MAX_RETRIES : Infinity);
    if (requests.retries >= limit) {
      share.close();
      const field = cluster.http?.retryBudget ? 'retry_budget' : 'max_retries';
      return `the cluster's ${field} allows ${limit} at a time`;
    }
    const places = limit === Infinity ? 0 : 1;
    requests.retries += places;
    return () => {
      requests.retries -= places;
      share.close();
    };
  }

  /** Requests in flight finish. Those that wait for an endpoint fail. */
  close(): Promise<void> {
    this.stop(new XdsError('CLIENT_CLOSED', 'The dispatcher is closed'));
    return this.draining.drained();
  }

  destroy(error: Error): Promise<void> {
    this.stop(new XdsError('CLIENT_CLOSED', 'The dispatcher is destroyed', { cause: error }));
    this.draining.destroy(error);
    return this.draining.drained();
  }

  private add(name: string): HttpUpstream {
    const upstream = new HttpUpstream(this.context, this.draining, () => this.byName.delete(name));
    this.byName.set(name, upstream);
    return upstream;
  }

  private stop(error: XdsError): void {
    this.closed ??= error;
    for (const request of this.mirrors) request.abort(error);
    for (const upstream of this.byName.values()) upstream.close(this.closed);
  }
}

/** An upstream that has HTTP's defaults, and keeps to `max_connections`. */
class HttpUpstream extends Upstream<HttpConnection> {
  private leaves = new Map<string, LeafCluster>();
  private limitsConnections = false;

  constructor(
    context: UpstreamContext,
    private readonly draining: DrainingSenders,
    onClose: () => void,
  ) {
    super(context, onClose);
  }

  open(
    endpoint: Endpoint,
    cluster: Cluster,
    listener: ConnectionListener,
    locality: Locality,
  ): HttpConnection {
    const leaf = this.leaves.get(cluster.name) ?? new LeafCluster(cluster);
    return new HttpConnection(endpoint, locality, leaf, listener, this.context, this.draining);
  }

  isSaturated(member: string): boolean {
    return this.limitsConnections && this.leaves.get(member)?.isSaturated === true;
  }

  protected override adapt(resolved: ResolvedCluster | undefined): ResolvedCluster | undefined {
    const view = resolved && withHttpRules(resolved);
    const old = this.leaves;
    this.leaves = new Map();
    for (const { name, cluster } of view ? (view.members ?? [view]) : []) {
      if (!cluster) continue;
      this.leaves.set(name, old.get(name)?.update(cluster) ?? new LeafCluster(cluster));
    }
    this.limitsConnections = [...this.leaves.values()].some(leaf => leaf.settings.maxConnections);
    return view;
  }

  protected override leased(lease: Lease<HttpConnection>, attempt: HttpAttempt): void {
    if (!this.limitsConnections) return;
    const { leaf } = lease.connection;
    if (lease.connection.multiplexes(attempt.version(leaf.cluster))) return;
    leaf.busy++;
    lease.onRelease = () => {
      leaf.busy--;
      this.connectionFreed();
    };
  }

  protected override isFull(): boolean {
    return [...this.leaves.values()].every(leaf => leaf.isSaturated);
  }
}

/** A cluster always gives the same object, since the engine tells by identity what has changed. */
const httpClusters = new WeakMap<Cluster, Cluster>();

function withHttpRules(resolved: ResolvedCluster): ResolvedCluster {
  const { name, cluster, members } = resolved;
  if (!cluster) return resolved;
  if (members) return { ...resolved, members: members.map(withHttpRules) };
  const { http } = cluster;
  if (http?.problem) {
    const problem = `${clusterLabel(cluster)} cannot take HTTP requests: ${http.problem}`;
    return { name, error: new XdsError('RESOURCE_INVALID', problem) };
  }
  const view = httpClusters.get(cluster) ?? withEnvoyDefaults(cluster);
  httpClusters.set(cluster, view);
  return { ...resolved, cluster: view };
}
