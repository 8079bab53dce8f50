// What a connection manager does with a request before any route sees it.
import type { GatewaySettings } from '../resources/model/http-settings';
import type { Environment } from '../util/environment';
import { XdsError } from '../util/errors';
import { quote } from '../util/text';
import type { EditableHeaders } from './header-edits';
import { normalizePath } from './path';
import { isInternal } from './request';
import type { Table } from './route-plan';
import type { Refusal, StreamRequest } from './stream';

const RESOURCE_EXHAUSTED = 8;
const PATH_RULES = { sidecar: { keepsEmptySegments: true }, own: { isOwn: true } };

type Request = StreamRequest & { scheme?: string; setTarget(target: string): void };

/** `problem` completes a sentence about a request that will not be routed as it was sent. */
export function invalid(problem: string, httpStatus = 400): Refusal & { error: XdsError } {
  const error = new XdsError('REQUEST_INVALID', `The request ${problem}`);
  const grpc = httpStatus === 431 && { grpcStatus: RESOURCE_EXHAUSTED };
  return { httpStatus, ...grpc, message: error.message, error };
}

const STATUS_TEXTS = {
  400: 'Bad Request',
  426: 'Upgrade Required',
  431: 'Request Header Fields Too Large',
};

/** The same, for a fault that Envoy's codec would find, whose answer has the status's text for a body. */
export function malformed(
  problem: string,
  httpStatus: keyof typeof STATUS_TEXTS = 400,
): ReturnType<typeof invalid> {
  return { ...invalid(problem, httpStatus), body: STATUS_TEXTS[httpStatus] };
}

/**
 * Gives a refusal if the request is to go no further. One from another process has been through
 * `checkRequest` or its parts on the way in, and cleaning its path again would decode it twice.
 */
export function admit(
  request: Request,
  { http, routeConfiguration }: Pick<Table, 'http' | 'routeConfiguration'>,
  env: Environment,
  isFirstRouting = true,
): Refusal | undefined {
  const internalOnly = routeConfiguration.http?.internalOnlyHeaders;
  if (internalOnly && !isInternal(request)) {
    request.headers.removeWhere(name => internalOnly.includes(name));
  }
  const settings = http.settings?.gateway;
  if (!settings) return undefined;
  const refusal = request.peer
    ? undefined
    : checkRequest(request, settings, env.podAddress ? 'own' : undefined);
  if (refusal) return refusal;
  if (settings.scheme && !request.isCall) {
    request.scheme = settings.scheme;
    request.headers.set('x-forwarded-proto', settings.scheme);
  }
  if (settings.via && isFirstRouting) addVia(request.headers, settings.via);
  if (settings.addsUserAgent) addUserAgent(request, env);
  return undefined;
}

/** Holds a request to the limits on its headers, and makes its path plain where that is asked for. */
export function checkRequest(
  request: Request,
  settings: GatewaySettings,
  role?: 'sidecar' | 'own',
): Refusal | undefined {
  const { headers, path, search, peer } = request;
  // Over HTTP/2, a served port's headers have the path among them.
  const excess =
    (settings.maxHeaderBytes ?? settings.maxHeaderCount) !== undefined &&
    checkLimits(headers.get(':path') ? '' : path + search, headers.pairs().flat(), settings);
  const refusal = excess || checkUnderscores(headers, settings);
  if (refusal) return refusal;
  // grpc-js finds a method by its exact path, and a process trusts its own, so a path is left alone
  // unless the Listener asks. An escaped slash from another process is then refused by default.
  const { normalize = false, mergeSlashes = false, escapedSlashes: asked } = settings;
  if (role !== 'sidecar' && !normalize && !mergeSlashes && (asked ?? 'keep') === 'keep')
    return undefined;
  // An application gets the slashes that a sidecar would give it, and its routes may depend on them.
  const escapedSlashes = asked ?? (peer && !role ? 'reject' : 'keep');
  const verdict = normalizePath(
    path,
    { normalize, mergeSlashes, escapedSlashes },
    role && PATH_RULES[role],
  );
  if ('problem' in verdict) return invalid(`is for ${quote(path)}, which has ${verdict.problem}`);
  const target = verdict.path + search;
  if (verdict.redirect && request.isCall) return invalid('has a path with an escaped slash');
  if (verdict.path !== path) request.setTarget(target);
  if (!verdict.redirect) return undefined;
  const message = `The Listener redirects to ${quote(verdict.path)}, with status 307`;
  return { httpStatus: 307, message, headers: [['location', target]] };
}

/** `flat` alternates names and values. `target` is any path that it lacks. */
export function checkLimits(
  target: string,
  flat: readonly string[],
  { maxHeaderBytes, maxHeaderCount = Infinity }: GatewaySettings,
): ReturnType<typeof invalid> | undefined {
  if (flat.length / 2 > maxHeaderCount) {
    return malformed('has more headers than `max_headers_count`', 431);
  }
  if (!maxHeaderBytes) return undefined;
  const size = flat.reduce((sum, text) => sum + text.length, target.length);
  return size > maxHeaderBytes
    ? malformed('has headers over `max_request_headers_kb`', 431)
    : undefined;
}

export function checkUnderscores(
  headers: EditableHeaders,
  { underscores = 'allow' }: GatewaySettings,
): ReturnType<typeof invalid> | undefined {
  if (underscores === 'allow') return undefined;
  if (underscores === 'drop') return void headers.removeWhere(name => name.includes('_'));
  const [name] = headers.pairs().find(([name]) => name.includes('_')) ?? [];
  return name
    ? malformed(`has the header ${quote(name)}, and underscores are rejected`)
    : undefined;
}

export function addVia(headers: EditableHeaders, via: string): void {
  headers.set('via', [...headers.all('via'), via].join(', '));
}

function addUserAgent({ headers, isCall }: Request, env: Environment): void {
  const [cluster, node] = [env.localCluster, env.localNode].map(name =>
    name?.replace(/[^ -~]/g, '?'),
  );
  if (node) headers.set('x-envoy-downstream-service-node', node);
  if (!cluster) return;
  headers.set('x-envoy-downstream-service-cluster', cluster);
  // grpc-js gives each call an agent of its own, later.
  if (!isCall && !headers.get('user-agent')) headers.set('user-agent', cluster);
}
