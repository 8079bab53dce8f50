import type { Exchange, Filter, Refusal } from '../../filters/filter';
import { loadXxhash } from '../../lb/policies/xxhash';
import type { ConnectionManager } from '../../resources/model/routes';
import { NONE } from '../../resources/validation';
import type { HttpRequest } from '../../routing/http-request';
import type { Failure, Flow, ResponseSink } from '../../routing/http-response';
import type { Upstreams } from '../../upstream/http';
import type { Environment } from '../../util/environment';
import { XdsError } from '../../util/errors';
import type { Found, HttpTargets } from '../targets';
import {
  type Destination,
  findDestination,
  noRoute,
  whyNoUpgrade,
  whyUnforwardable,
} from './destination';
import { FilterRun } from './filter-run';
import { RoutedForwarding } from './forwarding';
import { admit } from './listener-settings';
import { unroutedChoice } from './plan';
import { relay } from './relay';
import { Reply } from './reply';

/** What all the requests of one router share. */
export interface RouterContext {
  readonly env: Environment;
  readonly targets: HttpTargets;
  readonly upstreams: Upstreams;
  readonly maxBodyBytes: number;
  /** Random. It is hashed where a policy asks who the caller is, and that is this process. */
  readonly id: string;
}

/** One request, from finding its table until it is answered here or handed to `forward`. */
export class Passage implements Flow {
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
    this.reply = new Reply(request, sink, this, context.env);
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
    this.reply.finish();
    this.stopWaiting?.();
    this.forwarded?.abort(reason);
  }

  private onTable(found: Found | XdsError): void {
    this.stopWaiting = undefined;
    if (this.reply.over) return;
    try {
      if (found instanceof XdsError) this.withoutTable(found);
      else this.route(found);
    } catch (error) {
      this.reply.crash(error);
    }
  }

  private withoutTable(error: XdsError): void {
    const { reply } = this;
    if (error.code === 'REQUEST_INVALID') return reply.fail({ error, status: 400 });
    if (error.stage !== 'route') return reply.fail({ error, status: 503 });
    const failure = { error, status: 404 };
    if (!this.request.peer) return reply.fail(failure);
    // A caller whom RBAC denies must not learn which hosts exist.
    this.stopWaiting = this.context.targets.manager(http => {
      if (http instanceof XdsError) reply.fail(failure);
      else this.guard(() => this.withoutRoute(http, failure));
    });
  }

  private withoutRoute(http: ConnectionManager, failure: Failure): void {
    const filters = unroutedChoice(http).choose(this.request, this.context.env)?.filters ?? NONE;
    this.filter(filters, undefined, () => this.reply.fail(failure));
  }

  private route(found: Found): void {
    const { request, reply } = this;
    const { http, virtualHost } = found.table;
    reply.hold(found);
    const answer = admit(found, request);
    if (answer) return 'error' in answer ? reply.fail(answer) : reply.local(answer);
    const destination = findDestination(found, request, this.context.env);
    if (!destination) return this.withoutRoute(http, noRoute(found, request));
    const { plan, cluster, filters } = destination;
    // As in Envoy, the edits of a route that forwards go on local replies too.
    if (plan.route.action.kind === 'forward') reply.plan = plan;
    reply.cluster = cluster;
    const refused = whyNoUpgrade(found, plan, request);
    if (refused) return reply.fail(refused);
    if (filters.length === 0) return this.act(destination);
    const route = { route: plan.route, virtualHost, cluster };
    this.filter(filters, route, () => this.act(destination));
  }

  private filter(filters: readonly Filter[], route: Exchange['route'], next: () => void): void {
    const { reply } = this;
    reply.filters = new FilterRun(this.request, filters, this.context.env, route);
    const proceed = (refusal: Refusal | undefined): void => {
      if (refusal) reply.refuse(refusal);
      else next();
    };
    const outcome = reply.filters.start();
    if (outcome instanceof Promise) this.after(outcome, proceed);
    else proceed(outcome);
  }

  private act(destination: Destination): void {
    const { context, request, reply } = this;
    const { plan } = destination;
    if (reply.answerByRoute(plan, request)) return;
    const failure = whyUnforwardable(destination, request);
    if (failure) return reply.fail(failure);
    const loading = plan.hashPolicies.length > 0 && loadXxhash();
    if (loading) return this.after(loading, () => this.act(destination));

    const forwarding = new RoutedForwarding(context, request, destination, reply);
    const error = forwarding.prepare();
    if (error) return reply.fail({ error, status: 400 });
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
