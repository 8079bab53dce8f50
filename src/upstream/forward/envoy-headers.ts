// The `x-envoy-*` headers: those with which a trusted caller overrides its route's timeouts and
// retries, and those that the router adds to each attempt and to the response.
import type { HttpForward, HttpRetry } from '../../resources/model/http';
import type { ValueMatcher } from '../../resources/model/matchers';
import {
  formatGrpcTimeout,
  GRPC_TIMEOUT,
  parseGrpcTimeout,
  timeoutBy,
} from '../../routing/grpc-timeout';
import type { HeaderList } from '../../routing/http-headers';
import type { HttpRequest } from '../../routing/http-request';
import { wholeNumber } from '../../routing/retry-conditions';
import type { Forwarding } from './index';

export const EXPECTED_TIMEOUT = 'x-envoy-expected-rq-timeout-ms';
export const OPERATION = 'x-envoy-decorator-operation';
export const SERVICE_TIME = 'x-envoy-upstream-service-time';

/** These can name a VirtualService or a Service, which is no business of a server outside the mesh. */
export function hideInnerNames(headers: { remove(name: string): void }): void {
  headers.remove(OPERATION);
  headers.remove('x-envoy-original-host');
}

function suppressesHeaders({ table, settings }: Forwarding): boolean {
  return settings.plain === true || table.http.settings?.suppressEnvoyHeaders === true;
}

/**
 * Gives an attempt's own copy of the request's headers, with those that Envoy's router adds and
 * then `host`. `hostname` is set if the endpoint's own name replaces the authority.
 */
export function attemptHeaders(
  forwarding: Forwarding,
  hostname: string | undefined,
  { attempts, followsTimeout }: { readonly attempts: number; readonly followsTimeout: boolean },
  expectedMs: number,
): string[] {
  const { request, settings, table } = forwarding;
  const options = table.virtualHost.http;
  const tellsTimeout = expectedMs > 0 && !suppressesHeaders(forwarding);
  const { flat } = request.headers;
  // Most attempts need no more than this, which costs measurably less than editing a copy.
  if (tellsTimeout && !hostname && !options && !flat.includes(EXPECTED_TIMEOUT)) {
    const all = new Array<string>(flat.length + 4);
    let i = 0;
    for (; i < flat.length; i++) all[i] = flat[i] as string;
    all[i++] = EXPECTED_TIMEOUT;
    all[i++] = `${expectedMs}`;
    all[i++] = 'host';
    all[i] = request.authority;
    return all;
  }
  const headers = request.headers.copy();
  if (hostname && settings.appendForwardedHost) {
    const earlier = headers.get('x-forwarded-host');
    if (earlier?.split(',').pop()?.trim() !== request.authority) {
      headers.set(
        'x-forwarded-host',
        earlier ? `${earlier},${request.authority}` : request.authority,
      );
    }
  }
  if (hostname && !suppressesHeaders(forwarding)) {
    headers.set('x-envoy-original-host', request.authority);
  }
  if (tellsTimeout) headers.set(EXPECTED_TIMEOUT, `${expectedMs}`);
  if (tellsTimeout && settings.grpcTimeout?.replaces === 'timeout' && request.isGrpc) {
    headers.set(GRPC_TIMEOUT, formatGrpcTimeout(expectedMs));
  }
  if (options?.attemptCountInRequest) headers.set('x-envoy-attempt-count', `${attempts}`);
  if (options?.timeoutRetryHeader && attempts > 1) {
    headers.set('x-envoy-is-timeout-retry', `${followsTimeout}`);
  }
  headers.add('host', hostname || request.authority);
  return headers.flat;
}

/** Adds the router's headers to a response. `serviceMs` is negative if there is none to tell. */
export function markResponse(
  forwarding: Forwarding,
  headers: HeaderList,
  attempts: number,
  serviceMs: number,
): void {
  // To Envoy, a request for an upgrade is never complete.
  if (serviceMs >= 0 && !forwarding.request.upgrade && !suppressesHeaders(forwarding)) {
    // It is seldom there already, and looking costs less than removing.
    if (headers.flat.includes(SERVICE_TIME)) headers.remove(SERVICE_TIME);
    headers.add(SERVICE_TIME, `${Math.floor(serviceMs)}`);
  }
  if (attempts > 0 && forwarding.table.virtualHost.http?.attemptCountInResponse) {
    headers.set('x-envoy-attempt-count', `${attempts}`);
  }
}

export interface Controls extends HttpForward {
  /** Takes the place of the route's timeout. Zero is none. */
  readonly askedTimeoutMs?: number | undefined;
  /** Whether a timeout is answered with 204 instead of a failure. */
  readonly quietTimeout?: boolean;
  /** The request's headers before its control headers were removed, if it had any. */
  readonly given?: HeaderList;
}

const CONSUMED = new Set([
  'x-envoy-retry-on',
  'x-envoy-retry-grpc-on',
  'x-envoy-max-retries',
  'x-envoy-retriable-status-codes',
  'x-envoy-retriable-header-names',
  'x-envoy-hedge-on-per-try-timeout',
  'x-envoy-upstream-rq-timeout-ms',
  'x-envoy-upstream-rq-per-try-timeout-ms',
  'x-envoy-upstream-rq-timeout-alt-response',
  'x-envoy-upstream-alt-stat-name',
  // undici refuses it, and sends the body without waiting.
  'expect',
]);

const NO_POLICY: HttpRetry = {
  retries: 1,
  conditions: [],
  statuses: [],
  responseHeaders: [],
  requestHeaders: [],
  perTryMs: 0,
  perTryIdleMs: 0,
  baseBackoffMs: 25,
  maxBackoffMs: 250,
  repicks: 0,
};

const GRPC_WORD = /^(cancelled|deadline-exceeded|internal|resource-exhausted|unavailable)$/;

/** Removes the control headers from `request`, and gives `settings` as they change them. */
export function takeControls(request: HttpRequest, route: HttpForward): Controls {
  const { flat } = request.headers;
  if (route.plain) {
    request.headers.remove('expect');
    return route;
  }
  const settings = withGrpcTimeout(request, route);
  for (let i = 0; i < flat.length; i += 2) {
    if (!CONSUMED.has(flat[i] as string)) continue;
    const given = request.headers.copy();
    const controls = request.internal ? readControls(request, settings) : settings;
    request.headers.removeWhere(name => CONSUMED.has(name));
    return { ...controls, given };
  }
  return settings;
}

/** The endpoint is told of a timeout that is shorter than the caller's. */
export function withGrpcTimeout(
  request: Pick<HttpRequest, 'headers' | 'isGrpc'>,
  route: HttpForward,
): HttpForward {
  if (!(route.grpcTimeout ?? route.maxStreamMs) || !request.isGrpc) return route;
  const { headers } = request;
  const { grpcTimeout: rule } = route;
  const askedMs = parseGrpcTimeout(headers.get(GRPC_TIMEOUT));
  const ms = (rule && timeoutBy(rule, askedMs)) ?? route.maxStreamMs;
  if (ms && ms < (askedMs ?? Infinity)) headers.set(GRPC_TIMEOUT, formatGrpcTimeout(ms));
  return rule?.replaces === 'timeout' ? { ...route, timeoutMs: ms } : { ...route, maxStreamMs: ms };
}

function readControls({ headers }: HttpRequest, settings: HttpForward): Controls {
  const words = (name: string): string[] => headers.get(name)?.match(/[^\s,]+/g) ?? [];
  const number = (name: string): number | undefined => wholeNumber(headers.get(name));
  const policy = settings.retry ?? NO_POLICY;
  return {
    ...settings,
    askedTimeoutMs: number('x-envoy-upstream-rq-timeout-ms'),
    quietTimeout: headers.get('x-envoy-upstream-rq-timeout-alt-response') !== undefined,
    retry: {
      ...policy,
      retries: number('x-envoy-max-retries') ?? policy.retries,
      perTryMs: number('x-envoy-upstream-rq-per-try-timeout-ms') ?? policy.perTryMs,
      conditions: [
        ...policy.conditions,
        ...words('x-envoy-retry-on').filter(word => !GRPC_WORD.test(word)),
        ...words('x-envoy-retry-grpc-on').filter(word => GRPC_WORD.test(word)),
      ],
      statuses: [
        ...policy.statuses,
        ...words('x-envoy-retriable-status-codes').flatMap(word => wholeNumber(word) ?? []),
      ],
      responseHeaders: [
        ...policy.responseHeaders,
        ...words('x-envoy-retriable-header-names').map(presenceOf),
      ],
    },
  };
}

function presenceOf(name: string): ValueMatcher {
  const test = { kind: 'present', present: true } as const;
  return { name: name.toLowerCase(), test, invert: false, missingIsEmpty: false };
}
