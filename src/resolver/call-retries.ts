// grpc-js retries by status alone, unless a trailer tells it to wait or to stop (gRFC A6). The
// route's other conditions are applied by writing that trailer, for grpc-js's eyes only.
import { status } from '@grpc/grpc-js';
import { constants } from 'node:http2';
import type { HttpRetry } from '../resources/model/http';
import {
  askedDelayMs,
  coversLoss,
  coversRequest,
  coversResponse,
  wholeNumber,
} from '../routing/retry-conditions';
import type { OpenStream, StreamStatus } from '../rpc/grpc-internals';
import { MAX_TIMEOUT_MS } from '../util/clock';
import type { Environment } from '../util/environment';
import type { RoutedCall } from './call';
import { MetadataHeaders } from './call-edits';
import { retryingOn } from './route-plan';

const PUSHBACK = 'grpc-retry-pushback-ms';
const NEVER = -1;
/** All that grpc-js tells of a response with no gRPC status, such as a proxy's 503. */
const NOT_GRPC = /^Received HTTP status code (\d+)$/;

/** `isLast` says that no attempt can follow this one. */
export function judgeRetries(
  open: OpenStream,
  call: RoutedCall,
  policy: HttpRetry,
  isLast: boolean,
  env: Environment,
): OpenStream {
  return (metadata, host, path, listener, id) => {
    let answered = false;
    const relay: typeof listener = {
      onReceiveMetadata(received) {
        answered = true;
        listener.onReceiveMetadata(received);
      },
      onReceiveMessage: message => listener.onReceiveMessage(message),
      onReceiveStatus(result) {
        if (answered || result.code === status.OK) {
          policy.rules?.budget?.earn(env.clock.now());
          return listener.onReceiveStatus(result);
        }
        call.lastFailure = result;
        const trailers = result.metadata;
        const sent = trailers.get(PUSHBACK);
        const delayMs = delayAfter(result, call, policy, isLast, env);
        if (delayMs !== undefined) trailers.set(PUSHBACK, String(Math.round(delayMs)));
        const { methodConfig } = call;
        call.methodConfig = retryingOn(methodConfig, [result.code]);
        listener.onReceiveStatus(result);
        call.methodConfig = methodConfig;
        trailers.remove(PUSHBACK);
        for (const value of sent) trailers.add(PUSHBACK, value);
      },
    };
    return open(metadata, host, path, relay, id);
  };
}

/** The wait before the next attempt. Undefined leaves it to grpc-js's backoff. */
function delayAfter(
  result: StreamStatus,
  call: RoutedCall,
  policy: HttpRetry,
  isLast: boolean,
  { clock, random }: Environment,
): number | undefined {
  if (call.ended || call.timeouts?.status) return NEVER;
  const { rules } = policy;
  const headers = new MetadataHeaders(result.metadata);
  if (!coversRequest(policy, call) || !covers(result, headers, call, policy)) {
    rules?.budget?.earn(clock.now());
    return NEVER;
  }
  const pushback = headers.get(PUSHBACK);
  const pushbackMs = pushback === undefined ? undefined : (wholeNumber(pushback) ?? NEVER);
  if (pushbackMs === NEVER || isLast) return NEVER;
  if (call.timeouts?.isReplayable === false) return NEVER;
  if (rules?.budget?.spend(clock.now()) === false) return NEVER;
  const ms =
    pushbackMs ?? rules?.delayMs(call.retried + 1, random) ?? askedDelayMs(policy, headers);
  return ms && Math.min(ms, MAX_TIMEOUT_MS);
}

function covers(
  result: StreamStatus,
  headers: MetadataHeaders,
  { plan, timeouts, hasSidecar }: RoutedCall,
  policy: HttpRetry,
): boolean {
  // As in every gRPC client, a status counts whether the backend sent it or it was made up here.
  // Envoy goes by the backend's alone, and so does not repeat a call that may have been served.
  const type = headers.get('content-type');
  const counts = !hasSidecar || type !== undefined;
  if (counts && plan?.action?.retry?.grpcCodes.includes(result.code)) return true;
  // A backend's own status has those words too, if it passes on the error of a call that it made.
  const httpStatus = !type?.startsWith('application/grpc') && NOT_GRPC.exec(result.details)?.[1];
  if (httpStatus) return coversResponse(policy, Number(httpStatus), headers);
  if (timeouts?.attemptTimedOut) return coversLoss(policy, 'timeout');
  const { code, rstCode } = result;
  if (rstCode === constants.NGHTTP2_REFUSED_STREAM) return coversLoss(policy, 'refused_stream');
  // A lost connection has no reset code.
  if (rstCode !== undefined || (code === status.UNAVAILABLE && type === undefined)) {
    return coversLoss(policy, 'reset');
  }
  const get = (name: string): string | undefined =>
    name === 'grpc-status' ? String(code) : headers.get(name);
  return coversResponse(policy, 200, { get, all: name => headers.all(name) });
}
