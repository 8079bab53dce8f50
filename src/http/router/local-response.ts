// The responses that no endpoint sends: redirects, direct responses and filters' refusals.
import type { DirectResponse, Redirect } from '../../resources/model/http';
import type { PathMatcher } from '../../resources/model/matchers';
import { HeaderList } from '../../routing/http-headers';
import type { HttpRequest } from '../../routing/http-request';
import { asTarget, rewrittenPath } from '../../routing/rewrite';
import { grpcStatusOf, type Refusal } from '../../routing/stream';
import { mapLocalReply } from './local-reply';

export interface LocalResponse {
  readonly status: number;
  readonly headers: HeaderList;
  readonly body: Buffer;
  /** For a gRPC request. Unset is the usual reading of `status`. */
  readonly grpcStatus?: number | undefined;
  /** Set if a filter answers in good faith, as to a CORS preflight, which no Listener rewrites. */
  readonly isFinal?: boolean;
}

const EMPTY = Buffer.alloc(0);
const DEFAULT_PORTS: Readonly<Record<string, string | undefined>> = { http: ':80', https: ':443' };

export function actionResponse(
  action: Redirect | DirectResponse,
  request: HttpRequest,
  matched: PathMatcher,
): LocalResponse {
  const { status } = action;
  const headers = new HeaderList();
  if (action.kind === 'redirect') {
    headers.add('location', locationOf(action, request, matched));
    return { status, headers, body: EMPTY };
  }
  if (status === 201 || (status >= 300 && status < 400)) {
    headers.add('location', locationOf({ stripQuery: false }, request, matched));
  }
  // A copy, since whoever reads it may change it or detach its memory.
  return { status, headers, body: Buffer.from(action.body) };
}

export function refusalResponse(refusal: Refusal): LocalResponse {
  return {
    status: refusal.httpStatus ?? 200,
    headers: new HeaderList(refusal.headers?.flat()),
    body: refusal.body ? Buffer.from(refusal.body) : EMPTY,
    grpcStatus: refusal.grpcStatus,
    isFinal: (refusal.httpStatus ?? 500) < 400,
  };
}

/** Sets the headers that describe the body. A gRPC request gets its answer in gRPC's own form. */
export function framed(given: LocalResponse, request: HttpRequest): LocalResponse {
  const { localReplies } = request;
  const response =
    localReplies && !given.isFinal ? mapLocalReply(localReplies, given, request) : given;
  const { status, headers, body } = response;
  if (request.isGrpc) {
    const code = grpcStatusOf({ grpcStatus: response.grpcStatus, httpStatus: status });
    headers.set('content-type', 'application/grpc');
    headers.set('grpc-status', String(code));
    const message = body.toString().replace(/[^ -$&-~]+/g, encodeURIComponent);
    if (message) headers.set('grpc-message', message);
    return { status: 200, headers, body: EMPTY };
  }
  if (status === 204 || status === 304) return { status, headers, body: EMPTY };
  headers.set('content-length', String(body.length));
  if (body.length > 0 && !headers.get('content-type')) headers.add('content-type', 'text/plain');
  return request.method === 'HEAD' ? { status, headers, body: EMPTY } : response;
}

function locationOf(
  redirect: Omit<Redirect, 'kind' | 'status'>,
  request: HttpRequest,
  matched: PathMatcher,
): string {
  const { scheme = request.scheme, port, pathRewrite } = redirect;
  const host = redirect.host ?? hostOf(request, scheme, port !== undefined);
  let target = redirect.path ?? request.path;
  if (pathRewrite) target = rewrittenPath(target, pathRewrite, matched);
  // A query in `path_redirect` replaces the request's, and is never stripped.
  if (!redirect.path?.includes('?')) {
    target = redirect.stripQuery ? target.replace(/\?.*/s, '') : target + request.search;
  }
  return `${scheme}://${host}${port === undefined ? '' : `:${port}`}${asTarget(target)}`;
}

/** The port is dropped if there is a new one, or if it is the default of a scheme that is left. */
function hostOf({ authority, headers, scheme }: HttpRequest, to: string, newPort: boolean): string {
  const port = /:\d*$/.exec(authority)?.[0];
  if (!port) return authority;
  const from = headers.get('x-forwarded-proto') ?? scheme;
  const dropped = newPort || (from !== to && DEFAULT_PORTS[from] === port);
  return dropped ? authority.slice(0, -port.length) : authority;
}
