// The responses that no endpoint sends: redirects, direct responses and filters' refusals.
import type { DirectResponse, Redirect } from '../resources/model/http';
import type { LocalReplies, ReplyFilter, ReplyPart } from '../resources/model/http-settings';
import type { PathMatcher } from '../resources/model/matchers';
import type { XdsErrorCode } from '../util/errors';
import { applyEdits, type Facts } from './header-edits';
import { HeaderList } from './http-headers';
import type { HttpRequest } from './http-request';
import type { Failure } from './http-response';
import { matchesHeader } from './match';
import type { RouteRequest } from './request';
import { asTarget, rewrittenPath } from './rewrite';
import { grpcStatusOf, type Refusal } from './stream';

export interface LocalResponse {
  readonly status: number;
  readonly headers: HeaderList;
  readonly body: Buffer;
  /** For a gRPC request. Unset is the usual reading of `status`. */
  readonly grpcStatus?: number | undefined;
  /** Set if a filter answers in good faith, as to a CORS preflight, which no Listener rewrites. */
  readonly isFinal?: boolean;
}

type Located = Pick<HttpRequest, 'scheme' | 'authority' | 'path' | 'search'> & {
  readonly headers: Pick<HeaderList, 'get'>;
};

const EMPTY = Buffer.alloc(0);
const DEFAULT_PORTS: Readonly<Record<string, string | undefined>> = { http: ':80', https: ':443' };

export function actionResponse(
  action: Redirect | DirectResponse,
  request: Located,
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

export const NO_HEALTHY_UPSTREAM = 'no healthy upstream';
const FAILURE_TEXTS: Partial<Record<XdsErrorCode, string>> = {
  DNS_FAILED: NO_HEALTHY_UPSTREAM,
  NO_ENDPOINTS: NO_HEALTHY_UPSTREAM,
  NO_HEALTHY_ENDPOINTS: NO_HEALTHY_UPSTREAM,
  DROPPED: 'drop overload',
};

/** What a sidecar answers where the mesh has no response to give. */
export function failureResponse(failure: Failure): LocalResponse {
  const { error, status, grpcStatus, headers = new HeaderList() } = failure;
  const { text = FAILURE_TEXTS[error.code] ?? '' } = failure;
  return { status, grpcStatus, headers, body: Buffer.from(text) };
}

/** Sets the headers that describe the body. A gRPC request gets its answer in gRPC's own form. */
export function framed(given: LocalResponse, request: HttpRequest, flag?: string): LocalResponse {
  const { localReplies } = request;
  const response =
    localReplies && !given.isFinal ? mapLocalReply(localReplies, given, request, flag) : given;
  const { status, headers, body } = response;
  if (request.isGrpc) {
    headers.set('content-type', 'application/grpc');
    setGrpcStatus(headers, response);
    return { status: 200, headers, body: EMPTY };
  }
  if (status === 204 || status === 304) return { status, headers, body: EMPTY };
  const isSized = body.length > 0 || request.protocol !== 'HTTP/2';
  if (isSized) headers.set('content-length', String(body.length));
  else headers.remove('content-length');
  if (body.length > 0 && !headers.get('content-type')) headers.add('content-type', 'text/plain');
  return request.method === 'HEAD' ? { status, headers, body: EMPTY } : response;
}

/** Puts a response's status and body in the headers or trailers that end a gRPC call. */
export function setGrpcStatus(
  headers: HeaderList,
  { status, grpcStatus, body }: Omit<LocalResponse, 'headers'>,
): void {
  headers.set('grpc-status', String(grpcStatusOf({ grpcStatus, httpStatus: status })));
  const message = body.toString().replace(/[^ -$&-~]+/g, encodeURIComponent);
  if (message) headers.set('grpc-message', message);
}

function locationOf(
  redirect: Omit<Redirect, 'kind' | 'status'>,
  request: Located,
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
function hostOf({ authority, headers, scheme }: Located, to: string, newPort: boolean): string {
  const port = /:\d*$/.exec(authority)?.[0];
  if (!port) return authority;
  const from = headers.get('x-forwarded-proto') ?? scheme;
  const dropped = newPort || (from !== to && DEFAULT_PORTS[from] === port);
  return dropped ? authority.slice(0, -port.length) : authority;
}

// Applies a Listener's `local_reply_config`.

type Request = Pick<RouteRequest, 'header' | 'headers'>;

/** `flag` is Envoy's response flag, if the response has one. */
export function mapLocalReply(
  { mappers, format: usualFormat }: LocalReplies,
  response: LocalResponse,
  request: Request,
  flag?: string,
): LocalResponse {
  const { headers } = response;
  const mapper = mappers.find(({ filter }) => matches(filter, response.status, flag, request));
  const status = mapper?.status ?? response.status;
  const format = mapper?.format ?? usualFormat;
  if (!mapper && !format) return response;
  // The values have no operators, so they read no facts.
  if (mapper) applyEdits([{ remove: [], add: mapper.headers }], headers, {} as Facts);
  let body = mapper?.body === undefined ? response.body : Buffer.from(mapper.body);
  if (format) {
    const text = body.toString();
    body = Buffer.from(format.parts.map(part => write(part, status, text, request)).join(''));
    headers.set('content-type', format.contentType);
  }
  return { ...response, status, body };
}

/** Envoy's response flag, where a code tells it. */
export function flagOf({ error, status }: Failure): string | undefined {
  switch (error.code) {
    case 'NO_SCOPE':
    case 'NO_VIRTUAL_HOST':
    case 'NO_ROUTE':
      return status === 404 ? 'NR' : undefined;
    case 'DNS_FAILED':
    case 'NO_ENDPOINTS':
    case 'NO_HEALTHY_ENDPOINTS':
      return 'UH';
    case 'CIRCUIT_OPEN':
      return 'UO';
    case 'UPSTREAM_TIMEOUT':
      return status === 504 ? 'UT' : undefined;
    case 'ENDPOINTS_UNREACHABLE':
    case 'HANDSHAKE_FAILED':
    case 'CERTIFICATE_UNAVAILABLE':
      return 'UF';
    case 'UPSTREAM_FAILED':
      return status === 502 ? 'UPE' : 'UC';
    default:
      return error.stage === 'resource' ? 'NC' : undefined;
  }
}

function matches(
  filter: ReplyFilter,
  status: number,
  flag: string | undefined,
  request: Request,
): boolean {
  switch (filter.kind) {
    case 'status': {
      const { op, status: other } = filter;
      return {
        EQ: status === other,
        NE: status !== other,
        GE: status >= other,
        LE: status <= other,
      }[op];
    }
    case 'header':
      return matchesHeader(filter.matcher, request);
    case 'flag':
      return flag !== undefined && filter.flags.includes(flag);
    case 'and':
      return filter.filters.every(each => matches(each, status, flag, request));
    case 'or':
      return filter.filters.some(each => matches(each, status, flag, request));
  }
}

function write(part: ReplyPart, status: number, body: string, request: Request): string {
  if (typeof part === 'string') return part;
  const { source, place } = part;
  const sent = typeof source === 'object' ? request.header(source.header) : undefined;
  const value =
    source === 'status'
      ? status
      : source === 'body'
        ? body
        : sent && Buffer.from(sent, 'latin1').toString();
  if (place === 'json') return JSON.stringify(value ?? null);
  const text = String(value ?? '-');
  if (place === 'string') return JSON.stringify(text).slice(1, -1);
  // A body comes from the configuration, which may well give it markup of its own.
  return place === 'markup' && sent ? text.replace(/[&<>"']/g, c => `&#${c.charCodeAt(0)};`) : text;
}
