import { type MethodConfig, status } from '@grpc/grpc-js';
import type { Filter, Refusal } from '../filters/filter';
import type { DirectResponse, GrpcTimeoutRule, HttpRetry, Mirror } from '../resources/model/http';
import type {
  ConnectionManager,
  ForwardAction,
  RetryPolicy,
  Route,
  WeightedCluster,
} from '../resources/model/routes';
import { NONE } from '../resources/validation';
import { ClusterChoice } from '../routing/cluster-choice';
import { type EditPlan, planEdits } from '../routing/edit-plan';
import type { RouteRequest } from '../routing/request';
import { coversLoss } from '../routing/retry-conditions';
import { createRouteFinder, describeTable, type RouteFinder } from '../routing/route-index';
import type { Chance } from '../util/environment';
import { XdsError } from '../util/errors';
import { quote } from '../util/text';
import type { RouteTable } from '../watchers/graph/route-table';
import { filtersWithLimits } from './header-limits';
import { methodConfigFor } from './method-config';

/** What grpc-js needs for the calls of one route, worked out by the first of them. */
export interface RoutePlan {
  readonly route: Route;
  readonly action: ForwardAction;
  /** Zero is none. */
  readonly timeoutMs: number;
  readonly methodConfig: MethodConfig;
  readonly clusters: ClusterChoice;
  readonly limits: CallLimits;
  /** Whether any of `limits` is set. */
  readonly isTimed: boolean;
  /** Set if its retries are judged by us, attempt by attempt. */
  readonly retry: HttpRetry | undefined;
  readonly mirrors: readonly Mirror[];
  /** For each cluster whose calls are edited, mirrored or refused. Usually it is unset. */
  readonly edits: ReadonlyMap<WeightedCluster, EditPlan> | undefined;
  /** Whether an attempt needs nothing but its endpoint, edits and timeouts aside. */
  readonly isPlain: boolean;
}

/** The timeouts that grpc-js cannot keep. Zero is none. */
export interface CallLimits {
  /** From the end of the request to the end of the response, over all attempts. */
  readonly responseMs: number;
  /** From the call's start to the response's headers. */
  readonly answerMs: number;
  readonly idleMs: number;
  readonly perTryMs: number;
  readonly perTryIdleMs: number;
  /** Set if, as in Linkerd, a request is retried only once it has ended, and within this size. */
  readonly replayBytes: number | undefined;
  /** Set if the route's deadline depends on the caller's. */
  readonly rule: GrpcTimeoutRule | undefined;
  /** The deadline of a call that `rule` does not cover. */
  readonly fallbackMs: number;
}

/** A direct response, as the failure of a call and as the filter that gives it its status. */
export class DirectAnswer extends XdsError implements Filter {
  readonly #response: DirectResponse;

  constructor(response: DirectResponse) {
    super('UNSUPPORTED_ACTION', `The route answers by itself, with HTTP status ${response.status}`);
    this.#response = response;
  }

  onRequest(): Refusal {
    const { status: httpStatus, body } = this.#response;
    return { httpStatus, message: Buffer.from(body).toString() || this.message };
  }
}

const routers = new WeakMap<RouteTable, Router>();

/** Routes gRPC calls by one table. Channels to the same target share it. */
export class Router {
  private readonly finder: RouteFinder;
  private readonly plans = new Map<Route, RoutePlan>();

  private constructor(readonly table: RouteTable) {
    this.finder = createRouteFinder(table.virtualHost.routes);
  }

  static of(table: RouteTable): Router {
    const router = routers.get(table) ?? new Router(table);
    routers.set(table, router);
    return router;
  }

  route(request: RouteRequest, chance: Chance): RoutePlan | XdsError {
    const route = this.finder.find(request, chance);
    if (!route) {
      return new XdsError(
        'NO_ROUTE',
        `No route of ${describeTable(this.table)} matches ${quote(request.path)}`,
      );
    }
    const { action } = route;
    if (action.kind === 'forward' && !action.clusterHeader) {
      return this.plans.get(route) ?? this.plan(route, action);
    }
    const answer = route.http?.action;
    if (
      action.kind === 'unsupported' &&
      action.answersCalls &&
      answer?.kind === 'direct_response'
    ) {
      return new DirectAnswer(answer);
    }
    if (action.kind === 'unsupported' && !route.match.withoutTls) {
      return this.unsupported(
        request,
        `has ${action.field}, not \`route\`, so it forwards nothing`,
      );
    }
    const field = action.kind === 'forward' ? 'cluster_header' : action.field;
    return this.unsupported(request, `has ${field}, which only HTTP requests can follow`);
  }

  /** `problem` completes a sentence about the request's route. */
  unsupported({ path }: RouteRequest, problem: string): XdsError {
    const route = `The route of ${describeTable(this.table)} that matches ${quote(path)}`;
    return new XdsError('UNSUPPORTED_ACTION', `${route} ${problem}`);
  }

  private plan(route: Route, action: ForwardAction): RoutePlan {
    const { http, virtualHost, routeConfiguration } = this.table;
    const levels = [route, virtualHost, routeConfiguration];
    const overrides = levels.map(level => level.filterOverrides);
    const limits = limitsOf(route, action, http);
    const { fallbackMs, ...own } = limits;
    const timeoutMs = limits.rule?.replaces === 'max_stream_duration' ? 0 : fallbackMs;
    const cells = action.skipsEmpty ? this.table.cells : undefined;
    const policy = action.http?.retry;
    const retry = policy?.retries && (policy.rules ?? policy.conditions[0]) ? policy : undefined;
    const mirrors = levels.find(level => level.http?.mirrors)?.http?.mirrors ?? NONE;
    const hasSettings = action.http ?? [...levels, ...action.clusters].some(level => level.http);
    const plan = {
      route,
      action,
      timeoutMs,
      methodConfig: methodConfigFor(
        timeoutMs,
        retry ? retriesOfUnsent(retry, action) : action.retry,
      ),
      clusters: new ClusterChoice(
        action.clusters,
        filtersWithLimits(http),
        overrides,
        'grpc',
        cells,
      ),
      limits,
      isTimed: Object.values(own).some(Boolean),
      retry,
      mirrors,
      edits: hasSettings ? this.planEdits(route, action, mirrors.length > 0) : undefined,
      isPlain: !retry && !action.rewritesHost && !virtualHost.http,
    };
    this.plans.set(route, plan);
    return plan;
  }

  private planEdits(route: Route, action: ForwardAction, isMirrored: boolean): RoutePlan['edits'] {
    const plans = new Map<WeightedCluster, EditPlan>();
    for (const cluster of action.clusters) {
      const plan = planEdits(this.table, route, cluster);
      const { changesRequest, responseEdits, grpcProblem } = plan;
      if (isMirrored || changesRequest || responseEdits.length > 0 || grpcProblem) {
        plans.set(cluster, plan);
      }
    }
    return plans.size > 0 ? plans : undefined;
  }
}

/** What grpc-js retries by itself. An attempt that gets as far as a stream is judged by us. */
function retriesOfUnsent(policy: HttpRetry, { retry }: ForwardAction): RetryPolicy {
  const { retries, baseBackoffMs, maxBackoffMs } = policy;
  const unreachable = coversLoss(policy, 'connect_failure') ? [status.UNAVAILABLE] : [];
  const grpcCodes = [...(retry?.grpcCodes ?? []), ...unreachable];
  return { retries, baseBackoffMs, maxBackoffMs, grpcCodes };
}

function limitsOf(route: Route, action: ForwardAction, manager: ConnectionManager): CallLimits {
  const { http, grpcTimeout } = action;
  const responseMs = (http?.plain ? http.timeoutMs : action.responseTimeoutMs) ?? 0;
  const { perTryMs = 0, perTryIdleMs = 0 } = http?.retry ?? {};
  const fallbackMs = action.timeoutMs ?? manager.timeoutMs;
  // A rule that only repeats the caller's deadline, as Istio's do, costs a call nothing.
  const yields = grpcTimeout?.replaces === 'max_stream_duration' && fallbackMs > 0;
  return {
    responseMs,
    answerMs: http?.answerTimeoutMs ?? 0,
    replayBytes: http?.retry?.rules && (route.http?.bufferLimitBytes ?? Infinity),
    idleMs: http?.idleTimeoutMs ?? manager.settings?.streamIdleMs ?? 0,
    perTryMs: responseMs > 0 && perTryMs >= responseMs ? 0 : perTryMs,
    perTryIdleMs,
    rule: grpcTimeout?.maxMs || grpcTimeout?.offsetMs || yields ? grpcTimeout : undefined,
    fallbackMs,
  };
}
