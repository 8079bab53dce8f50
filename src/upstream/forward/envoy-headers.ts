// The headers that Envoy's router adds to each attempt, and to the response.
import type { Host } from '../../lb/host';
import type { HeaderList } from '../../routing/http-headers';
import type { Forwarding } from './forwarding';

interface AttemptFacts {
  /** From 1. */
  readonly attempts: number;
  readonly followsTimeout: boolean;
}

const EXPECTED_TIMEOUT = 'x-envoy-expected-rq-timeout-ms';

function suppressesHeaders({ table, settings }: Forwarding): boolean {
  return settings.plain === true || table.http.settings?.suppressEnvoyHeaders === true;
}

/** A flat list, with `host`. */
export function attemptHeaders(
  forwarding: Forwarding,
  host: Host,
  { attempts, followsTimeout }: AttemptFacts,
  expectedMs: number,
): string[] {
  const { request, settings, table } = forwarding;
  const options = table.virtualHost.http;
  const hostname = settings.hostRewrite?.kind === 'endpoint' && host.endpoint.hostname;
  const tellsTimeout = expectedMs > 0 && !suppressesHeaders(forwarding);
  const { flat } = request.headers;
  if (tellsTimeout && !hostname && !options && !flat.includes(EXPECTED_TIMEOUT)) {
    return withTimeoutAndHost(flat, expectedMs, request.authority);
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
  if (options?.attemptCountInRequest) headers.set('x-envoy-attempt-count', `${attempts}`);
  if (options?.timeoutRetryHeader && attempts > 1) {
    headers.set('x-envoy-is-timeout-retry', `${followsTimeout}`);
  }
  headers.add('host', hostname || request.authority);
  return headers.flat;
}

let lastExpected = { ms: 0, text: '0' };

/** All that most attempts need, in a list that does not have to grow. */
function withTimeoutAndHost(flat: string[], expectedMs: number, host: string): string[] {
  const { length } = flat;
  if (expectedMs !== lastExpected.ms) lastExpected = { ms: expectedMs, text: `${expectedMs}` };
  const all = new Array<string>(length + 4);
  for (let i = 0; i < length; i++) all[i] = flat[i] as string;
  all[length] = EXPECTED_TIMEOUT;
  all[length + 1] = lastExpected.text;
  all[length + 2] = 'host';
  all[length + 3] = host;
  return all;
}

/** `serviceMs` is negative if there is none to tell. */
export function markResponse(
  forwarding: Forwarding,
  headers: HeaderList,
  attempts: number,
  serviceMs: number,
): void {
  // To Envoy, a request for an upgrade is never complete.
  if (serviceMs >= 0 && !forwarding.request.upgrade && !suppressesHeaders(forwarding)) {
    replace(headers, 'x-envoy-upstream-service-time', `${Math.floor(serviceMs)}`);
  }
  if (attempts > 0 && forwarding.table.virtualHost.http?.attemptCountInResponse) {
    headers.set('x-envoy-attempt-count', `${attempts}`);
  }
}

/** Cheaper than `set` for a header that is seldom there. */
function replace(headers: HeaderList, name: string, value: string): void {
  if (headers.flat.includes(name)) headers.remove(name);
  headers.add(name, value);
}
