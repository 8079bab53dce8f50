// One check, for a request or a connection: whether it is made, the call with its retries, and what
// it leaves in the log and in the metadata.
import { GRPC_CODES } from '../../resources/route/retry';
import { coversResponse } from '../../routing/retry-conditions';
import type { Stream } from '../../routing/stream';
import { Backoff } from '../../util/backoff';
import { statusName, UNAVAILABLE } from '../../util/protocol';
import { matchesMetadata } from '../metadata';
import { GrpcStatusError, type HttpServiceRequest, isProvoked } from '../services';
import { type Answer, type Failed, readGrpcAnswer, readHttpAnswer } from './answer';
import type { CheckConfig, GrpcService, HttpService, Retry } from './settings';

const METHOD = '/envoy.service.auth.v3.Authorization/Check';
const WARN_EVERY_MS = 60_000;
/** A check changes nothing, so each of these covers any attempt that got no answer. */
const ON_LOSS = [
  '5xx',
  'gateway-error',
  'reset',
  'reset-before-request',
  'connect-failure',
  'refused-stream',
];

/** Makes one attempt, and returns what cancels it. */
type Attempt = (
  timeoutMs: number,
  done: (answer: Answer, isRetriable: boolean) => void,
) => () => void;

/** A condition that cannot be evaluated leaves the filter on. */
export function isOffByMetadata({ enabledByMetadata }: CheckConfig, stream: Stream): boolean {
  return !!enabledByMetadata && matchesMetadata(enabledByMetadata, stream.metadata) === false;
}

export function askByGrpc(
  service: GrpcService,
  message: Uint8Array,
  stream: Stream,
): Promise<Answer | undefined> {
  return ask(service, stream, (timeoutMs, done) =>
    stream.services.grpc(service.source, { method: METHOD, message, timeoutMs }, result =>
      result instanceof Error
        ? done(failureOf(result), coversError(service.retry, result))
        : done(readGrpcAnswer(result), false),
    ),
  );
}

export function askByHttp(
  service: HttpService,
  request: Omit<HttpServiceRequest, 'timeoutMs'>,
  stream: Stream,
): Promise<Answer | undefined> {
  const { retry } = service;
  const { podAddress, clock } = stream.env;
  const startedAt = clock.now();
  // An Istio sidecar sends the check through its own router, which leaves its marks both ways.
  if (podAddress) {
    request.headers.set('x-envoy-internal', 'true');
    if (service.timeoutMs)
      request.headers.set('x-envoy-expected-rq-timeout-ms', `${service.timeoutMs}`);
  }
  return ask(service, stream, (timeoutMs, done) =>
    stream.services.http(service.cluster, { ...request, timeoutMs }, result => {
      if (result instanceof Error) return done(failureOf(result), coversError(retry, result));
      const serviceMs = Math.floor(clock.now() - startedAt);
      if (podAddress) result.headers.set('x-envoy-upstream-service-time', `${serviceMs}`);
      const policy = retry && { conditions: retry.conditions, statuses: [], responseHeaders: [] };
      const isCovered = !!policy && coversResponse(policy, result.status, result.headers);
      done(readHttpAnswer(result, service), isCovered);
    }),
  );
}

/** Resolves with nothing if the stream ends first, which cancels the call. */
function ask(
  { timeoutMs, retry }: CheckConfig['service'],
  stream: Stream,
  attempt: Attempt,
): Promise<Answer | undefined> {
  const { clock, random } = stream.env;
  const deadline = timeoutMs > 0 ? clock.now() + timeoutMs : Infinity;
  let retriesLeft = retry?.retries ?? 0;
  let backoff: Backoff | undefined;
  let cancelCall: (() => void) | undefined;
  let timer: { cancel(): void } | undefined;
  return new Promise(resolve => {
    const done = (answer: Answer, isRetriable: boolean): void => {
      if (!retry || !isRetriable || retriesLeft-- <= 0) return resolve(answer);
      const { baseBackoffMs: initialMs, maxBackoffMs: maxMs } = retry;
      const delayMs = (backoff ??= new Backoff({ initialMs, maxMs, multiplier: 2 }, random)).next();
      const leftMs = deadline - clock.now() - delayMs;
      if (leftMs < 1) return resolve(answer);
      timer = clock.after(delayMs, () => (cancelCall = attempt(timeoutMs && leftMs, done)));
    };
    stream.onEnd(() => {
      cancelCall?.();
      timer?.cancel();
      resolve(undefined);
    });
    if (!stream.outcome) cancelCall = attempt(timeoutMs, done);
  });
}

function failureOf(error: Error): Failed {
  const problem =
    error instanceof GrpcStatusError
      ? `the call ended with ${statusName(error.code)}`
      : error.message;
  return { kind: 'failed', problem, isProvoked: isProvoked(error) };
}

function coversError(retry: Retry | undefined, error: Error): boolean {
  if (!retry || isProvoked(error)) return false;
  const code = error instanceof GrpcStatusError ? error.code : UNAVAILABLE;
  return retry.conditions.some(
    word => GRPC_CODES.get(word) === code || (code === UNAVAILABLE && ON_LOSS.includes(word)),
  );
}

/** Logs a failure, at most once a minute, and says whether the caller is let in despite it. */
export function isWaived(config: CheckConfig, failure: Failed, { env, request }: Stream): boolean {
  const isLetIn = config.shadowMode || (config.failureModeAllow && !failure.isProvoked);
  const callers = request.isConnection ? 'Connections' : 'Requests';
  const effect = `${callers} ${isLetIn ? 'go unchecked' : 'are refused'}`;
  const service = `Asking ${config.service.description}`;
  const period = Math.floor(env.clock.now() / WARN_EVERY_MS);
  env.log.warn(
    `${service} failed: ${failure.problem}. ${effect}`,
    `${service} ${effect} ${period}`,
  );
  return isLetIn;
}

/** A service may supply any key, so one that it has left out is absent, and not in doubt. */
const WITH_EVERY_KEY: ProxyHandler<object> = {
  getOwnPropertyDescriptor: (values, key) =>
    Reflect.getOwnPropertyDescriptor(values, key) ?? { value: undefined, configurable: true },
  get: (values, key) => Reflect.getOwnPropertyDescriptor(values, key)?.value as unknown,
};
const NOTHING = new Proxy({}, WITH_EVERY_KEY);

/** Adds to what earlier filters of this kind have left. */
export function shareMetadata({ metadata }: Stream, namespace: string, values?: object): void {
  const before = metadata.get(namespace) as object | undefined;
  if (values) metadata.set(namespace, new Proxy({ ...before, ...values }, WITH_EVERY_KEY));
  else if (!before) metadata.set(namespace, NOTHING);
}
