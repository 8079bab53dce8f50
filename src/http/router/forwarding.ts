import type { Host } from '../../lb/host';
import { hashRequest } from '../../lb/request-hash';
import type { HttpForward, HttpHashPolicy } from '../../resources/model/http';
import { NONE } from '../../resources/validation';
import type { HttpRequest } from '../../routing/http-request';
import { editRequest } from '../../routing/rewrite';
import type { Forwarding } from '../../upstream/forward';
import type { ClusterRef } from '../../upstream/http';
import { XdsError } from '../../util/errors';
import type { RouteTable } from '../../watchers/graph/route-table';
import type { Found } from '../targets';
import {
  type Destination,
  findDestination,
  noRoute,
  whyNoUpgrade,
  whyUnforwardable,
} from './destination';
import { FilterRun } from './filter-run';
import { admit } from './listener-settings';
import { chooseMirrors } from './mirrors';
import type { RouterContext } from './passage';
import type { Reply } from './reply';

/** A request that has passed its filters, made ready for its cluster. */
export class RoutedForwarding implements Forwarding {
  readonly cluster: ClusterRef;
  readonly affinity: readonly string[] | undefined;
  request: HttpRequest;
  mirrors: Forwarding['mirrors'] = NONE;
  hash: bigint | undefined = undefined;
  private hashedBy: readonly HttpHashPolicy[] | undefined = undefined;

  /** `original` stays as filters saw it, for their part in the response and for routing again. */
  constructor(
    private readonly context: RouterContext,
    private readonly original: HttpRequest,
    private destination: Destination,
    private readonly reply: Reply,
  ) {
    const { found, plan, cluster } = destination;
    this.request = plan.changesRequest ? original.copy() : original;
    this.cluster = found.cluster(cluster);
    this.affinity = reply.filters?.affinity;
  }

  get table(): RouteTable {
    return this.destination.plan.table;
  }

  get settings(): HttpForward {
    return this.destination.plan.settings;
  }

  get bufferLimitBytes(): number {
    return Math.min(this.destination.plan.bufferLimitBytes ?? Infinity, this.context.maxBodyBytes);
  }

  get route(): object {
    return this.destination.plan.route;
  }

  /** Gives an error if the route's rewrites cannot be applied to this request. */
  prepare(): XdsError | undefined {
    const { request, context, reply } = this;
    const { found, plan, cluster } = this.destination;
    const error = plan.changesRequest ? editRequest(request, plan, cluster) : undefined;
    if (error) return found.explain(error);
    reply.request = request;
    if (plan.hashPolicies.length > 0) this.hashBy(plan.hashPolicies);
    if (plan.mirrors.length > 0) {
      this.mirrors = chooseMirrors(request, plan, context.env, found);
    }
    return undefined;
  }

  hashBy(policies: readonly HttpHashPolicy[]): bigint | undefined {
    if (policies === this.hashedBy && this.hash !== undefined) return this.hash;
    const { reply } = this;
    // Only the cookies that chose the endpoint will lead back to it.
    reply.cookies = undefined;
    const setCookie = (cookie: string): void => void (reply.cookies ??= []).push(cookie);
    this.hashedBy = policies;
    return (this.hash = hashRequest(policies, this.request, this.context.id, setCookie));
  }

  answered(host: Host): void {
    this.reply.host = host;
  }

  reroute(done: (cluster: ClusterRef | XdsError) => void): (() => void) | undefined {
    return this.context.targets.find(this.original, found => {
      if (found instanceof XdsError) return done(found);
      let cluster: ClusterRef | undefined;
      try {
        cluster = this.follow(found);
      } catch (error) {
        this.reply.crash(error);
      }
      // The caller has its answer, so this error only ends the transfer.
      done(cluster ?? new XdsError('NO_ROUTE', 'The new route does not forward the request'));
    });
  }

  explain(error: XdsError): XdsError {
    return this.destination.found.explain(error);
  }

  /**
   * The request takes the new route's rules, edits and limits, since those of the old were meant for
   * another cluster. Gives no cluster if it has been answered instead.
   */
  private follow(found: Found): ClusterRef | undefined {
    const { original, reply } = this;
    const { env } = this.context;
    reply.plan = undefined;
    const answer = admit(found, original);
    if (answer) return void ('error' in answer ? reply.fail(answer) : reply.local(answer));
    const destination = findDestination(found, original, env);
    if (!destination) return void reply.fail(noRoute(found, original));
    const { plan, cluster, filters } = destination;
    const { route } = plan;
    if (route.action.kind === 'forward') reply.plan = plan;
    reply.cluster = cluster;
    const noUpgrade = whyNoUpgrade(found, plan, original);
    if (noUpgrade) return void reply.fail(noUpgrade);
    const place = { route, virtualHost: found.table.virtualHost, cluster };
    const refusal = new FilterRun(original, filters, env, place).recheck();
    if (refusal) return void reply.refuse(refusal);
    if (reply.answerByRoute(plan, original)) return undefined;
    const failure = whyUnforwardable(destination, original);
    if (failure) return void reply.fail(failure);
    const request = original.copy();
    const error = editRequest(request, plan, cluster);
    if (error) return void reply.fail({ error: found.explain(error), status: 400 });
    this.destination = destination;
    this.request = reply.request = request;
    if (this.hashedBy || plan.hashPolicies.length > 0) this.hashBy(plan.hashPolicies);
    return found.cluster(cluster);
  }
}
