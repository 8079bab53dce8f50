// A route's `internal_redirect_policy`: an endpoint's redirect is followed, and the caller never
// learns where it led.
import type { HeaderList } from '../../routing/http-headers';
import type { HttpRequest } from '../../routing/http-request';
import type { Failure } from '../../routing/http-response';
import { normalizePath } from '../../routing/path';
import type { Forwarding } from '../../upstream/forward';
import { isOneShot } from '../../upstream/forward/body-source';
import { XdsError } from '../../util/errors';

const ABSOLUTE = /^https?:\/\//i;

/** Where the response leads, unless the policy leaves it to the caller. */
export function followsRedirect(
  { request, settings }: Forwarding,
  status: number,
  headers: HeaderList,
): URL | undefined {
  const policy = settings.internalRedirect;
  if (!policy?.statuses.includes(status) || countOf(request) >= policy.max) return undefined;
  const [location = ''] = headers.all('location');
  if (!ABSOLUTE.test(location) || !URL.canParse(location)) return undefined;
  const url = new URL(location);
  return policy.allowsOtherScheme || url.protocol === `${schemeOf(request)}:` ? url : undefined;
}

/** As in Envoy, it keeps the edits of the route that was redirected. */
export function redirectedRequest(
  { request, settings, table }: Forwarding,
  url: URL,
  status: number,
  response: HeaderList,
): HttpRequest | Failure {
  const becomesGet = status === 303 && request.method !== 'HEAD';
  const body = becomesGet ? null : request.body;
  if (isOneShot(body)) return failure("the request's body was a stream that could not be kept");
  // A gateway cleans a path before routing, so that no route or RBAC rule misreads it.
  const verdict = request.peer && normalizePath(url.pathname, table.http.settings?.gateway ?? {});
  if (verdict && 'problem' in verdict) return failure(`its path has ${verdict.problem}`);

  const headers = request.headers.copy();
  if (becomesGet) headers.remove('content-length');
  for (const name of settings.internalRedirect?.copiedHeaders ?? []) {
    headers.remove(name);
    for (const value of response.all(name)) headers.add(name, value);
  }
  const { authority, path, search } = request;
  headers.set('x-envoy-original-url', `${schemeOf(request)}://${authority}${path}${search}`);
  return Object.assign(request.copy(), {
    method: becomesGet ? 'GET' : request.method,
    scheme: url.protocol.slice(0, -1),
    authority: url.host,
    path: verdict?.path ?? url.pathname,
    search: url.search,
    headers,
    body,
    // Its own host names its Listener, unless the dispatcher or gateway has only one.
    dialled: undefined,
    redirects: countOf(request) + 1,
  });
}

/** How many redirects led to a request. */
function countOf(request: HttpRequest & { readonly redirects?: number }): number {
  return request.redirects ?? 0;
}

function schemeOf({ headers, peer, scheme }: HttpRequest): string {
  return (peer && headers.get('x-forwarded-proto')) ?? scheme;
}

/** The location is left out, since it may hold a signature. */
function failure(why: string): Failure {
  const problem = `The endpoint's redirect cannot be followed: ${why}`;
  return { error: new XdsError('UPSTREAM_FAILED', problem), status: 502 };
}
