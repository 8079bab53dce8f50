// What grpc-js needs for the calls of one route, beyond what every adapter does.
import { type MethodConfig, status } from '@grpc/grpc-js';
import type { GrpcTimeoutRule, HttpRetry } from '../resources/model/http';
import type { ForwardAction, RetryPolicy } from '../resources/model/routes';
import { coversLoss } from '../routing/retry-conditions';
import { RoutePlan, Router as AnyRouter } from '../routing/route-plan';
import { MAX_TIMEOUT_MS } from '../util/clock';
import type { RouteTable } from '../watchers/graph/route-table';

export const PLAIN_METHOD: MethodConfig = { name: [] };

/** grpc-js adds up to a fifth as jitter, and Node would run too long a timer at once. */
const MAX_BACKOFF_MS = Math.floor(MAX_TIMEOUT_MS / 1.2);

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

export class CallPlan extends RoutePlan {
  /** It is unset unless the route forwards. */
  readonly action: ForwardAction | undefined;
  /** The deadline that grpc-js keeps. Zero is none. */
  readonly timeoutMs: number;
  readonly methodConfig: MethodConfig;
  /** Whether it has any timeout that we keep ourselves. */
  readonly isTimed: boolean;
  /** It is set if its retries are judged by us, attempt by attempt. */
  readonly retry: HttpRetry | undefined;
  /** Whether an attempt needs nothing but its endpoint, timeouts aside. */
  readonly isPlain: boolean;

  constructor(...given: ConstructorParameters<typeof RoutePlan>) {
    super(...given);
    const action = this.route.action.kind === 'forward' ? this.route.action : undefined;
    this.action = action;
    const { fallbackMs, ...own } = this.limits;
    const policy = this.settings.retry;
    const retry = policy?.retries && (policy.rules ?? policy.conditions[0]) ? policy : undefined;
    this.timeoutMs = own.rule?.replaces === 'max_stream_duration' ? 0 : fallbackMs;
    this.methodConfig = methodConfigFor(
      this.timeoutMs,
      retry ? retriesOfUnsent(retry, action?.retry) : action?.retry,
    );
    this.isTimed = Object.values(own).some(Boolean);
    this.retry = retry;
    const edits = this.changesRequest || this.mirrors.length > 0 || action?.rewritesHost;
    this.isPlain = !retry && !edits && !this.virtualHost.http;
  }

  get limits(): CallLimits {
    const { action, settings, route } = this;
    const manager = this.router.table.http;
    const responseMs = (settings.plain ? settings.timeoutMs : action?.responseTimeoutMs) ?? 0;
    const { perTryMs = 0, perTryIdleMs = 0, rules } = settings.retry ?? {};
    const fallbackMs = action?.timeoutMs ?? manager.timeoutMs;
    const rule = action?.grpcTimeout;
    // A rule that only repeats the caller's deadline, as Istio's do, costs a call nothing.
    const yields = rule?.replaces === 'max_stream_duration' && fallbackMs > 0;
    return {
      responseMs,
      answerMs: settings.answerTimeoutMs ?? 0,
      replayBytes: rules && (route.http?.bufferLimitBytes ?? Infinity),
      idleMs: settings.idleTimeoutMs ?? manager.settings?.streamIdleMs ?? 0,
      perTryMs: responseMs > 0 && perTryMs >= responseMs ? 0 : perTryMs,
      perTryIdleMs,
      rule: rule?.maxMs || rule?.offsetMs || yields ? rule : undefined,
      fallbackMs,
    };
  }
}

const routers = new WeakMap<RouteTable, Router>();

/** Routes gRPC calls by one table. Channels to the same target share it. */
export class Router extends AnyRouter<RouteTable, CallPlan> {
  static of(table: RouteTable): Router {
    let router = routers.get(table);
    if (!router) routers.set(table, (router = new Router(table, 'channel', CallPlan)));
    return router;
  }
}

/** What grpc-js retries by itself. An attempt that gets as far as a stream is judged by us. */
function retriesOfUnsent(policy: HttpRetry, byStatus: RetryPolicy | undefined): RetryPolicy {
  const { retries, baseBackoffMs, maxBackoffMs } = policy;
  const unreachable = coversLoss(policy, 'connect_failure') ? [status.UNAVAILABLE] : [];
  const grpcCodes = [...(byStatus?.grpcCodes ?? []), ...unreachable];
  return { retries, baseBackoffMs, maxBackoffMs, grpcCodes };
}

/** A route's timeout and retries, which grpc-js carries out. */
function methodConfigFor(timeoutMs: number, retry: RetryPolicy | undefined): MethodConfig {
  const config: MethodConfig = { name: [] };
  // grpc-js runs no timer past Node's longest, and throws on a deadline too far off to encode.
  if (timeoutMs > 0 && timeoutMs <= MAX_TIMEOUT_MS) {
    config.timeout = { seconds: Math.floor(timeoutMs / 1000), nanos: (timeoutMs % 1000) * 1e6 };
  }
  if (!retry) return config.timeout ? config : PLAIN_METHOD;
  const seconds = (ms: number): string => `${(Math.min(ms, MAX_BACKOFF_MS) / 1000).toFixed(6)}s`;
  config.retryPolicy = {
    maxAttempts: retry.retries + 1,
    initialBackoff: seconds(retry.baseBackoffMs),
    maxBackoff: seconds(retry.maxBackoffMs),
    backoffMultiplier: 2,
    retryableStatusCodes: [...retry.grpcCodes],
  };
  return config;
}

/** grpc-js reads a call's retryable codes each time that an attempt ends. */
export function retryingOn(config: MethodConfig, retryableStatusCodes: number[]): MethodConfig {
  const { retryPolicy } = config;
  return retryPolicy
    ? { ...config, retryPolicy: { ...retryPolicy, retryableStatusCodes } }
    : config;
}
