// The engine for HTTP: a balancer for each cluster in use, and connections to its endpoints.
import type { Mesh } from '../../client/mesh';
import type { Lease } from '../../lb/lease';
import type { Flow } from '../../routing/http-response';
import { XdsError } from '../../util/errors';
import type { HttpConnection } from './connection';
import { type DialerFactory, dialersOf } from './dialer';
import { reserveRetry, type RetryPlace } from './retries';
import { Senders } from './sender';
import { type ClusterRef, type HttpAttempt, Upstream, type UpstreamOwner } from './upstream';

export type { HttpConnection } from './connection';
export { connectFailure, isExcused, MalformedResponse, TurnedAway } from './failures';
export type { RetryPlace } from './retries';
export type { Controller, ResponseHandler } from './sender';
export type { ClusterRef, HttpAttempt } from './upstream';

export class Upstreams {
  /** Requests that nobody waits for, such as mirrors. Closing aborts them. */
  readonly background = new Set<Pick<Flow, 'abort'>>();
  private readonly byName = new Map<string, Upstream>();
  private readonly owner: UpstreamOwner;
  private closed: XdsError | undefined;

  constructor(
    private readonly mesh: Mesh,
    dialerFor: DialerFactory = dialersOf(mesh),
  ) {
    const { env, services } = mesh;
    const unused = (name: string): void => void this.byName.delete(name);
    this.owner = {
      env,
      services,
      dialerFor,
      senders: new Senders(),
      unused,
    };
  }

  /**
   * Calls back once, at once when it can, and otherwise returns a function that cancels the wait.
   * `retired` means that the request must be routed again.
   */
  acquire(
    cluster: ClusterRef,
    attempt: HttpAttempt,
    done: (result: Lease<HttpConnection> | XdsError | 'retired') => void,
  ): (() => void) | undefined {
    if (this.closed) return void done(this.closed);
    if (cluster.retired) return void done('retired');
    let upstream = this.byName.get(cluster.name);
    if (!upstream) {
      upstream = new Upstream(cluster.name, this.owner);
      this.byName.set(cluster.name, upstream);
    }
    return upstream.acquire(cluster, attempt, done);
  }

  /** Takes a place in the cluster's `max_retries` or `retry_budget`. */
  reserveRetry({ resolved }: ClusterRef, reachedServer: boolean): RetryPlace {
    // With no cluster there is no limit to apply, and the attempt will say what is wrong.
    if (!resolved?.cluster) return () => undefined;
    return reserveRetry(resolved.cluster, reachedServer, this.mesh.services);
  }

  /** Requests in flight finish. Those that wait for an endpoint fail. */
  close(): Promise<void> {
    this.stop(new XdsError('CLIENT_CLOSED', 'The dispatcher is closed'));
    return this.owner.senders.drained();
  }

  destroy(error: Error): Promise<void> {
    this.stop(new XdsError('CLIENT_CLOSED', 'The dispatcher is destroyed', { cause: error }));
    this.owner.senders.destroy(error);
    return this.owner.senders.drained();
  }

  private stop(error: XdsError): void {
    this.closed ??= error;
    for (const request of this.background) request.abort(error);
    for (const upstream of this.byName.values()) upstream.close(this.closed);
  }
}
