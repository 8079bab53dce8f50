// Whether the outcome of an attempt is one that a policy retries.
import type { HttpRetry, Loss } from '../resources/model/http';
import { GRPC_CODES } from '../resources/route/retry';
import type { EditableHeaders } from './header-edits';
import { matchesHeader } from './match';
import type { RouteRequest } from './request';

export function coversRequest(policy: HttpRetry, request: RouteRequest): boolean {
  const { retries, conditions, requestHeaders } = policy;
  if (policy.rules) return retries > 0;
  if (retries === 0 || conditions.length === 0) return false;
  return (
    requestHeaders.length === 0 || requestHeaders.some(matcher => matchesHeader(matcher, request))
  );
}

export function coversLoss({ conditions, rules }: HttpRetry, loss: Loss): boolean {
  if (rules) return rules.coversLoss(loss);
  return conditions.some(condition => {
    switch (condition) {
      case '5xx':
      case 'gateway-error':
      case 'reset':
        return true;
      case 'reset-before-request':
        return loss === 'connect_failure' || loss === 'unsent';
      case 'connect-failure':
        return loss === 'connect_failure';
      case 'refused-stream':
        return loss === 'refused_stream';
      default:
        return false;
    }
  });
}

export function coversResponse(
  policy: Pick<HttpRetry, 'conditions' | 'rules' | 'statuses' | 'responseHeaders'>,
  status: number,
  headers: Pick<EditableHeaders, 'get' | 'all'>,
): boolean {
  const { conditions, rules } = policy;
  if (rules) return rules.coversResponse(status, headers.get('grpc-status'));
  // Another proxy's rate limit is retried only by name, whatever its status.
  if (headers.get('x-envoy-ratelimited') !== undefined) {
    return conditions.includes('envoy-ratelimited');
  }
  const grpcStatus = headers.get('grpc-status');
  return conditions.some(condition => {
    switch (condition) {
      case '5xx':
        return status >= 500 && status < 600;
      case 'gateway-error':
        return status >= 502 && status <= 504;
      case 'retriable-4xx':
        return status === 409;
      case 'retriable-status-codes':
        return policy.statuses.includes(status);
      case 'retriable-headers':
        return policy.responseHeaders.some(matcher =>
          matchesHeader(matcher, {
            headers,
            header: name => (name === ':status' ? `${status}` : headers.get(name)),
          }),
        );
      default:
        return grpcStatus !== undefined && GRPC_CODES.get(condition)?.toString() === grpcStatus;
    }
  });
}

/** Of the hosts of the attempts so far, those whose priorities the next attempt is to pass over. */
export function hostsOfLeftPriorities<Host>(
  { leavesPrioritiesEvery: every }: HttpRetry,
  tried: readonly Host[],
): readonly Host[] | undefined {
  return every ? tried.slice(0, tried.length - (tried.length % every)) : undefined;
}

/** How long a response asks its caller to wait, if the policy heeds that. */
export function askedDelayMs(
  { rateLimitedBackoff: backoff }: HttpRetry,
  response: Pick<EditableHeaders, 'all'>,
): number | undefined {
  if (!backoff) return undefined;
  for (const { name, format } of backoff.headers) {
    const value = wholeNumber(response.all(name)[0]);
    if (value === undefined) continue;
    const ms = 1000 * (format === 'unix' ? value - Math.floor(Date.now() / 1000) : value);
    if (ms >= 0 && ms <= backoff.maxMs) return ms;
  }
  return undefined;
}

export function wholeNumber(text: string | undefined): number | undefined {
  return text !== undefined && /^\+?\d{1,15}$/.test(text.trim()) ? Number(text) : undefined;
}
