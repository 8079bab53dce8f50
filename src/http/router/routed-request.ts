// One HTTP request, from finding its table until it is answered here or handed to its cluster.
import {
  type ActiveFilter,
  AttemptFilters,
  createFilters,
  FilterRunner,
  measures,
} from '../../filters/runner';
import { identifyOwn, nameOperation } from '../../inbound/own-requests';
import type { Host } from '../../lb/host';
import { hashRequest, loadXxhash } from '../../lb/request-hash';
import { unsupportedBy } from '../../resources/listener/listener';
import type { Cluster } from '../../resources/model/clusters';
import type { HttpForward, HttpHashPolicy } from '../../resources/model/http';
import type { ConnectionManager } from '../../resources/model/routes';
import { NONE } from '../../resources/validation';
import { admit } from '../../routing/connection-manager';
import type { HttpRequest } from '../../routing/http-request';
import type { Failure, Flow, ResponseSink } from '../../routing/http-response';
import type { Peer } from '../../routing/request';
import { drawMirrors, editMirror, editRequest } from '../../routing/rewrite';
import { RoutePlan, Router } from '../../routing/route-plan';
import type { Refusal } from '../../routing/stream';
import type { Traffic } from '../../routing/traffic';
import type { Forwarding } from '../../upstream/forward';
import type { ClusterRef, Upstreams } from '../../upstream/http';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { RouteTable } from '../../watchers/graph/route-table';
import type { Found, HttpTargets } from '../targets';
import { actionResponse } from '../../routing/local-response';
import { relay } from './relay';
import { Reply } from './reply';

/** What all the requests of one dispatcher or gateway share. */
export interface RouterContext {
  readonly role: 'dispatcher' | 'gateway';
  readonly env: Environment;
  readonly targets: HttpTargets;
  readonly upstreams: Upstreams;
  readonly routers: WeakMap<RouteTable, Router<RouteTable, HttpPlan>>;
  readonly maxBodyBytes: number;
  /** It is random, and is hashed where a policy asks who the caller is, and that is this process. */
  readonly id: string;
  /** It is set if the router takes the place of an Istio sidecar, whose caller this is. */
  readonly self: Peer | undefined;
  /** Whether a failure becomes the response that a sidecar would give. */
  readonly answersFailures: boolean;
}

class HttpPlan extends RoutePlan {
  readonly bufferLimitBytes =
    this.levels.find(level => level?.bufferLimitBytes !== undefined)?.bufferLimitBytes ?? Infinity;
  readonly hashPolicies: readonly HttpHashPolicy[] =
    this.settings.hashPolicies ??
    (this.route.action.kind === 'forward' ? this.route.action.hashPolicies : NONE);
}

class RoutedRunner extends FilterRunner {
  declare route: HttpPlan | undefined;

  constructor(
    private readonly router: Router<RouteTable, HttpPlan>,
    private readonly reply: Reply,
    plan: HttpPlan | undefined,
    filters: readonly ActiveFilter[],
    env: Environment,
  ) {
    super(reply.request, plan, filters, env);
  }

  protected override rematch(): HttpPlan | undefined {
    const plan = this.router.route(this.request, this.env);
    this.reply.plan = plan?.route.action.kind === 'forward' ? plan : undefined;
    if (plan) nameOperation(this.reply.request, plan);
    return plan;
  }
}

export class RoutedRequest implements Flow {
  private readonly reply: Reply;
  private stopWaiting: (() => void) | undefined = undefined;
  private forwarded: Flow | undefined = undefined;
  private paused = false;
  private aborted: Error | undefined = undefined;

  constructor(
    private readonly context: RouterContext,
    private readonly request: HttpRequest,
    sink: ResponseSink,
  ) {
    this.reply = new Reply(request, sink, this, context);
  }

  begin(): void {
    try {
      const cancel = this.context.targets.find(this.request, found => this.onTable(found));
      this.stopWaiting ??= cancel;
    } catch (error) {
      this.reply.crash(error);
    }
  }

  pause(): void {
    this.paused = true;
    this.forwarded?.pause();
  }

  resume(): void {
    this.paused = false;
    this.forwarded?.resume();
  }

  abort(reason: Error): void {
    if (this.aborted) return;
    this.aborted = reason;
    this.reply.finish(reason);
    this.stopWaiting?.();
    this.forwarded?.abort(reason);
  }

  private onTable(found: Found | XdsError): void {
    this.stopWaiting = undefined;
    const { context, request, reply } = this;
    if (reply.over) return;
    try {
      if (found instanceof XdsError) return this.withoutTable(found);
      reply.hold(found);
      const plan = route(context, found, request, reply, true);
      if (!plan) return;
      const isRouted = !(plan instanceof XdsError);
      if (isRouted && plan.filters.length === 0) return this.act(found, plan);
      const router = routerOf(context, found.table);
      const first = isRouted ? plan : undefined;
      const filters = first?.filters ?? this.unroutedFilters(found.table.http);
      const runner = new RoutedRunner(router, reply, first, filters, context.env);
      this.filter(runner, () => {
        const last = runner.route;
        if (!last)
          return reply.fail({ error: found.explain(router.noRoute(request)), status: 404 });
        const failure = last === first ? undefined : checkUpgrade(found, last, request, context);
        if (failure) reply.fail(failure);
        else this.act(found, last);
      });
    } catch (error) {
      reply.crash(error);
    }
  }

  private withoutTable(error: XdsError): void {
    const { reply } = this;
    if (error.code === 'REQUEST_INVALID') return reply.fail({ error, status: 400 });
    if (error.stage !== 'route') return reply.fail({ error, status: 503 });
    if (!this.request.peer) return reply.fail({ error, status: 404 });
    // A caller whom RBAC denies must not learn which hosts exist.
    this.stopWaiting = this.context.targets.manager(this.request.chain, http => {
      if (http instanceof XdsError) reply.fail({ error, status: 404 });
      else this.guard(() => this.withoutHost(http, error));
    });
  }

  private withoutHost(http: ConnectionManager, error: XdsError): void {
    const filters = this.unroutedFilters(http);
    const runner = new FilterRunner(this.request, undefined, filters, this.context.env);
    this.filter(runner, () => this.reply.fail({ error, status: 404 }));
  }

  /** As in Envoy, the filters run even with no route, and no override reaches them. */
  private unroutedFilters(http: ConnectionManager): readonly ActiveFilter[] {
    const { role, env } = this.context;
    return createFilters(http.filters, NONE, role, env.runtime?.snapshot);
  }

  private filter(runner: FilterRunner, next: () => void): void {
    const { reply } = this;
    reply.watch(runner);
    const proceed = (refusal: Refusal | undefined): void => {
      if (refusal) reply.refuse(refusal);
      else next();
    };
    const verdict = runner.start();
    if (verdict instanceof Promise) this.after(verdict, proceed);
    else proceed(verdict);
  }

  private act(found: Found, plan: HttpPlan): void {
    const { context, request, reply } = this;
    if (answerLocally(found, plan, request, reply)) return;
    const loading = plan.hashPolicies.length > 0 && loadXxhash();
    if (loading) return this.after(loading, () => this.act(found, plan));
    const forwarding = new RoutedForwarding(context, request, found, plan, reply);
    if (!forwarding.prepare()) return;
    this.forwarded = relay(forwarding, context, reply);
    if (this.aborted) this.forwarded.abort(this.aborted);
    else if (this.paused) this.forwarded.pause();
  }

  private after<T>(promise: Promise<T>, next: (value: T) => void): void {
    promise.then(
      value => this.guard(() => next(value)),
      (error: unknown) => this.reply.crash(error),
    );
  }

  private guard(step: () => void): void {
    try {
      if (!this.reply.over) step();
    } catch (error) {
      this.reply.crash(error);
    }
  }
}

function routerOf(
  { role, routers }: RouterContext,
  table: RouteTable,
): Router<RouteTable, HttpPlan> {
  let router = routers.get(table);
  if (!router) routers.set(table, (router = new Router(table, role, HttpPlan)));
  return router;
}

/** Gives an error if no route matches, and undefined if the request has been answered. */
function route(
  context: RouterContext,
  found: Found,
  request: HttpRequest,
  reply: Reply,
  isFirst: boolean,
): HttpPlan | XdsError | undefined {
  const { role, env } = context;
  const { table } = found;
  reply.plan = undefined;
  const why = unsupportedBy(role, table);
  if (why) {
    const problem = `Listener ${quote(table.listener.name)} cannot route HTTP: ${why}`;
    const error = found.explain(new XdsError('RESOURCE_INVALID', problem));
    return void reply.fail({ error, status: 503 });
  }
  request.localReplies = table.http.settings?.localReplies;
  const settings = context.self && table.http.settings?.gateway;
  reply.sidecar = settings;
  if (settings && isFirst) identifyOwn(request, context.self, settings);
  const refusal = admit(request, table, env, isFirst);
  if (refusal) {
    const { error } = refusal;
    measureRefusal(context, table, reply);
    return void reply.refuse(error ? { ...refusal, error: found.explain(error) } : refusal);
  }
  const router = routerOf(context, table);
  const plan = router.route(request, env);
  if (!plan) return found.explain(router.noRoute(request));
  // As in Envoy, the edits of a route that forwards go on local replies too.
  if (plan.route.action.kind === 'forward') reply.plan = plan;
  nameOperation(request, plan);
  const failure = checkUpgrade(found, plan, request, context);
  if (!failure) return plan;
  measureRefusal(context, table, reply);
  return void reply.fail(failure);
}

/** As in Envoy, a request that is refused ahead of every filter is still reported. */
function measureRefusal({ role, env }: RouterContext, { http }: RouteTable, reply: Reply): void {
  if (reply.runner) return;
  const filters = createFilters(http.filters, NONE, role, env.runtime?.snapshot).filter(measures);
  if (filters.length > 0) reply.watch(new FilterRunner(reply.request, reply.plan, filters, env));
}

/** A gateway or a sidecar allows only the upgrades that are listed. A process's own need only not be turned off. */
function checkUpgrade(
  found: Found,
  plan: RoutePlan,
  { upgrade, peer }: HttpRequest,
  { self }: RouterContext,
): Failure | undefined {
  if (upgrade === undefined) return undefined;
  const name = upgrade.toLowerCase();
  const listed =
    plan.settings.upgrades?.get(name) ?? found.table.http.settings?.upgrades?.get(name);
  const needsListing = peer ?? (self && !found.table.http.tcp);
  if (listed ?? !needsListing) return undefined;
  const problem = `An upgrade to ${quote(upgrade)} is not enabled in the \`upgrade_configs\` of the route or its connection manager`;
  return { error: found.explain(new XdsError('UNSUPPORTED_ACTION', problem)), status: 403 };
}

/** Gives false if the request, which has passed its filters, is to be forwarded. */
function answerLocally(found: Found, plan: RoutePlan, request: HttpRequest, reply: Reply): boolean {
  const error = plan.failure(request);
  const { action, match } = plan.route;
  if (error) {
    const status = plan.problem ? 500 : (plan.settings.clusterNotFoundStatus ?? 503);
    reply.fail({ error: found.explain(error), status });
  } else if (action.kind === 'redirect' || action.kind === 'directResponse') {
    reply.plan = plan;
    reply.local(actionResponse(action, request, match.path));
  }
  return reply.over;
}

/** A request that has passed its filters, made ready for its cluster. */
class RoutedForwarding implements Forwarding {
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
    private found: Found,
    private plan: HttpPlan,
    private readonly reply: Reply,
  ) {
    this.request = original;
    this.cluster = found.cluster(plan.cluster);
    this.affinity = reply.runner?.affinity;
  }

  get table(): RouteTable {
    return this.found.table;
  }

  get settings(): HttpForward {
    return this.plan.settings;
  }

  get traffic(): Traffic | undefined {
    return this.reply.runner?.traffic;
  }

  get bufferLimitBytes(): number {
    return Math.min(this.plan.bufferLimitBytes, this.context.maxBodyBytes);
  }

  get route(): object {
    return this.plan.route;
  }

  /** Gives false if the route's rewrites cannot be applied, and the request has been answered. */
  prepare(): boolean {
    if (!this.edit()) return false;
    const { request, plan, found } = this;
    if (plan.mirrors.length === 0 || request.upgrade !== undefined) return true;
    this.mirrors = drawMirrors(plan, request, this.context.env).map(({ mirror, cluster }) => {
      const copy = request.copy();
      editMirror(copy, mirror, plan.withCluster(cluster));
      return { cluster: found.cluster(cluster), request: copy };
    });
    return true;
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

  clusterFilters(cluster: Cluster): AttemptFilters | undefined {
    return cluster.filters && new AttemptFilters(cluster, this.plan, this.context.env);
  }

  answered(host: Host): void {
    this.reply.host = host;
  }

  reroute(done: (cluster: ClusterRef | XdsError) => void): (() => void) | undefined {
    this.reply.runner?.leaveRoute();
    return this.context.targets.find(this.original, found => {
      if (found instanceof XdsError) return done(found);
      try {
        if (this.follow(found)) return done(found.cluster(this.plan.cluster));
      } catch (error) {
        this.reply.crash(error);
      }
      // The caller has its answer, so this error only ends the transfer.
      done(new XdsError('NO_ROUTE', 'The new route does not forward the request'));
    });
  }

  explain(error: XdsError): XdsError {
    return this.found.explain(error);
  }

  private edit(): boolean {
    const { original, plan, reply } = this;
    const request = plan.changesRequest ? original.copy() : original;
    const error = plan.changesRequest ? editRequest(request, plan) : undefined;
    if (error) reply.fail({ error: this.explain(error), status: 400 });
    else this.request = reply.request = request;
    if (!error && (this.hashedBy || plan.hashPolicies.length > 0)) this.hashBy(plan.hashPolicies);
    return !error;
  }

  /**
   * The request takes the new route's rules, edits and limits, since those of the old were meant for
   * another cluster. Gives false if it has been answered instead.
   */
  private follow(found: Found): boolean {
    const { context, original, reply } = this;
    const plan = route(context, found, original, reply, false);
    if (plan instanceof XdsError) reply.fail({ error: plan, status: 404 });
    if (!plan || plan instanceof XdsError) return false;
    reply.runner ??= new FilterRunner(original, plan, NONE, context.env);
    const refusal = reply.runner.reroute(plan);
    if (refusal) reply.refuse(refusal);
    if (refusal || answerLocally(found, plan, original, reply)) return false;
    this.found = found;
    this.plan = plan;
    return this.edit();
  }
}
