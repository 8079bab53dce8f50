import type { Host } from '../../lb/host';
import type { HttpForward } from '../../resources/model/http';
import { NONE } from '../../resources/validation';
import { XdsError } from '../../util/errors';
import type { RouteTable } from '../../watchers/graph/route-table';
import type { Forwarding } from '../forward';
import { takeControls } from '../forward/controls';
import type { HttpRequest } from '../request';
import type { Found } from '../targets';
import type { ClusterRef } from '../upstream';
import { findDestination, noRoute, whyUnforwardable, type Destination } from './destination';
import { hashRequest } from './hash';
import { chooseMirrors } from './mirrors';
import type { RouterContext } from './passage';
import type { Reply } from './reply';
import { editRequest } from './rewrite';

/** A request that has passed its filters, made ready for its cluster. */
export class RoutedForwarding implements Forwarding {
  readonly cluster: ClusterRef;
  readonly table: RouteTable;
  readonly settings: HttpForward;
  readonly bufferLimitBytes: number;
  readonly affinity: readonly string[] | undefined;
  request: HttpRequest;
  mirrors: Forwarding['mirrors'] = NONE;
  hash: bigint | undefined;

  /** `original` stays as filters saw it, for their part in the response and for routing again. */
  constructor(
    private readonly context: RouterContext,
    private readonly original: HttpRequest,
    private readonly destination: Destination,
    private readonly reply: Reply,
  ) {
    const { found, plan, cluster } = destination;
    this.request = plan.changesRequest ? original.copy() : original;
    this.cluster = found.cluster(cluster);
    this.table = plan.table;
    this.settings = plan.settings;
    this.bufferLimitBytes = Math.min(plan.bufferLimitBytes ?? Infinity, context.maxBodyBytes);
    this.affinity = reply.filters?.affinity;
  }

  /** Gives an error if the route's rewrites cannot be applied to this request. */
  prepare(): XdsError | undefined {
    const { request, context, reply } = this;
    const { found, plan, cluster } = this.destination;
    const error = plan.changesRequest ? editRequest(request, plan, cluster) : undefined;
    if (error) return found.explain(error);
    reply.request = request;
    if (plan.hashPolicies.length > 0) {
      const setCookie = (cookie: string): void => void (reply.cookies ??= []).push(cookie);
      this.hash = hashRequest(plan.hashPolicies, request, context.id, setCookie);
    }
    if (plan.mirrors.length > 0) {
      this.mirrors = chooseMirrors(request, plan, context.env, found);
    }
    return undefined;
  }

  answered(host: Host): void {
    this.reply.host = host;
  }

  reroute(done: (cluster: ClusterRef | XdsError) => void): (() => void) | undefined {
    return this.context.targets.find(this.original, found => {
      done(found instanceof XdsError ? found : this.follow(found));
    });
  }

  explain(error: XdsError): XdsError {
    return this.destination.found.explain(error);
  }

  /** The request takes the new route's edits, since those of the old were meant for another cluster. */
  private follow(found: Found): ClusterRef | XdsError {
    const { original, reply } = this;
    const destination = findDestination(found, original, this.context.env);
    if (!destination) return noRoute(found, original).error;
    const failure = whyUnforwardable(destination, original);
    if (failure) return failure.error;
    const { plan, cluster } = destination;
    const request = original.copy();
    const error = editRequest(request, plan, cluster);
    if (error) return found.explain(error);
    takeControls(request, plan.settings);
    this.request = reply.request = request;
    reply.plan = plan;
    reply.cluster = cluster;
    return found.cluster(cluster);
  }
}
