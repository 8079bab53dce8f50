// What stands between an endpoint's response and the caller, on the few routes that need it.
import type { Duplex } from 'node:stream';
import type { HeaderList } from '../../routing/http-headers';
import type { HttpRequest } from '../../routing/http-request';
import type { Failure, Flow, ResponseSink } from '../../routing/http-response';
import { normalizePath } from '../../routing/path';
import type { Pace } from '../../routing/stream';
import { forward, type Forwarding } from '../../upstream/forward';
import { isOneShot } from '../../upstream/forward/body';
import { XdsError } from '../../util/errors';
import type { Reply } from './reply';
import { RoutedRequest, type RouterContext } from './routed-request';

/** Forwards a request, and hands its response to `reply`. */
export function relay(forwarding: Forwarding, context: RouterContext, reply: Reply): Flow {
  const pace = reply.runner?.pace;
  if (pace ?? forwarding.settings.internalRedirect) {
    return new Relay(forwarding, context, reply, pace);
  }
  return forward(forwarding, context.upstreams, context.env, reply);
}

/** Follows an internal redirect, and slows a body down for a fault. */
class Relay implements ResponseSink, Flow {
  private flow: Flow | undefined;
  private paused = false;
  /** The pieces of the body that wait for their time, in order. */
  private paced = Promise.resolve();
  private held = 0;

  constructor(
    private readonly forwarding: Forwarding,
    private readonly context: RouterContext,
    private readonly reply: Reply,
    private readonly pace: Pace | undefined,
  ) {
    this.flow = forward(forwarding, context.upstreams, context.env, this);
  }

  pause(): void {
    this.paused = true;
    this.flow?.pause();
  }

  resume(): void {
    this.paused = false;
    if (this.held === 0) this.flow?.resume();
  }

  abort(reason: Error): void {
    this.flow?.abort(reason);
  }

  inform(status: number, headers: HeaderList): void {
    this.reply.inform(status, headers);
  }

  start(status: number, headers: HeaderList, statusText?: string): void {
    const { forwarding, reply } = this;
    const url = followsRedirect(forwarding, status, headers);
    if (!url) return reply.start(status, headers, statusText);
    const next = redirectedRequest(forwarding, url, status, headers);
    this.abort(new Error('The response is a redirect, which is followed'));
    if ('error' in next) return reply.fail(next);
    // The next route's edits and filters take the place of this one's.
    reply.runner?.end({ httpStatus: status });
    reply.plan = reply.runner = reply.cookies = undefined;
    const routed = (this.flow = new RoutedRequest(this.context, next, reply));
    if (this.paused) routed.pause();
    routed.begin();
  }

  data(chunk: Buffer): void {
    const { pace, reply } = this;
    if (!pace) return reply.data(chunk);
    // The connection reads into the same memory again.
    const copy = Buffer.from(chunk);
    this.held++;
    this.flow?.pause();
    this.paced = this.paced.then(async () => {
      if (!reply.over) await pace(copy.length);
      reply.data(copy);
      if (--this.held === 0 && !this.paused) this.flow?.resume();
    });
  }

  end(trailers: HeaderList | undefined): void {
    if (this.held === 0) this.reply.end(trailers);
    else void this.paced.then(() => this.reply.end(trailers));
  }

  upgrade(status: number, headers: HeaderList, socket: Duplex): void {
    this.reply.upgrade(status, headers, socket);
  }

  fail(failure: Failure): void {
    this.reply.fail(failure);
  }
}

// A route's `internal_redirect_policy`: an endpoint's redirect is followed, and the caller never
// learns where it led.

const ABSOLUTE = /^https?:\/\//i;

/** Where the response leads, unless the policy leaves it to the caller. */
function followsRedirect(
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
function redirectedRequest(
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
