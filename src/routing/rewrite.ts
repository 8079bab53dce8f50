// What a route changes in a request before it is sent on.
import type { HostRewrite, Mirror, PathRewrite } from '../resources/model/http';
import type { PathMatcher } from '../resources/model/matchers';
import type { Chance } from '../util/environment';
import { XdsError } from '../util/errors';
import { quote } from '../util/text';
import { append, applyEdits } from './header-edits';
import { fractionOf } from './match';
import type { RoutePlan } from './route-plan';
import type { StreamRequest } from './stream';

/** An HTTP request, or one attempt at a gRPC call. */
export interface EditableRequest extends StreamRequest {
  authority: string;
  setTarget(target: string): void;
}

/** RFC 3986's host and port, which leaves out user information. */
const AUTHORITY = /^[\w.~!$&'()*+,;=%:[\]-]+$/;
const NOT_IN_A_TARGET = /[^\x21-\x7e\x80-\xff]+/g;
const DOT_SEGMENT = /(?:^|[/\\]|%2f|%5c)(?:\.|%2e){2}(?=$|[/\\;?#]|%2f|%5c)/gi;

/** In Envoy's order: headers, then the host, then the path. */
export function editRequest(request: EditableRequest, plan: RoutePlan): XdsError | undefined {
  const { hostRewrite, pathRewrite, appendForwardedHost } = plan.settings;
  const { headers, path, search } = request;
  const marks = !plan.router.table.http.settings?.suppressEnvoyHeaders;
  applyEdits(plan.requestEdits, headers, { request, route: plan });
  request.authority = plan.configured.http?.hostRewrite ?? request.authority;

  const host = hostRewrite && rewrittenHost(request, hostRewrite);
  if (host) {
    if (!AUTHORITY.test(host)) return invalid(`the host ${quote(host)}, which is not valid`);
    const before = request.authority;
    const last = headers.get('x-forwarded-host')?.split(',').at(-1);
    if (appendForwardedHost && last !== before) append(headers, 'x-forwarded-host', before);
    if (marks) headers.set('x-envoy-original-host', before);
    request.authority = host;
  }

  if (!pathRewrite) return undefined;
  const rewritten = rewrittenPath(path, pathRewrite, plan.route.match.path);
  // As in Envoy, a rewrite that leaves nothing at all is no rewrite.
  if (rewritten + search === '') return undefined;
  // Rewriting `/files` to `/public/` must not turn `/files../key` into `/public/../key`.
  if (countDotSegments(rewritten) > countDotSegments(path)) {
    return invalid(`the path ${quote(rewritten)}, which climbs out of its directory`);
  }
  if (marks) headers.set('x-envoy-original-path', path + search);
  request.setTarget(asTarget(rewritten + search));
  return undefined;
}

function rewrittenHost(request: EditableRequest, rewrite: HostRewrite): string | undefined {
  switch (rewrite.kind) {
    case 'literal':
      return rewrite.host;
    case 'header':
      return request.firstHeader(rewrite.name);
    case 'path':
      return rewrite.regex.replaceAll(request.path, rewrite.substitution);
    case 'endpoint':
      // It differs with each attempt.
      return undefined;
  }
}

/** `path` has no query. */
export function rewrittenPath(path: string, rewrite: PathRewrite, matched: PathMatcher): string {
  if (rewrite.kind === 'regex') return rewrite.regex.replaceAll(path, rewrite.substitution);
  return rewrite.prefix + (matched.kind === 'regex' ? '' : path.slice(matched.value.length));
}

/** Makes text fit for a request line or a `location`: it starts with a slash, and is escaped. */
export function asTarget(text: string): string {
  const escaped = text.replace(NOT_IN_A_TARGET, run =>
    Buffer.from(run).toString('hex').toUpperCase().replace(/../g, '%$&'),
  );
  return escaped.startsWith('/') ? escaped : `/${escaped}`;
}

function countDotSegments(path: string): number {
  return path.match(DOT_SEGMENT)?.length ?? 0;
}

function invalid(result: string): XdsError {
  return new XdsError('REQUEST_INVALID', `The route's rewrite gives this request ${result}`);
}

/** The mirrors that get a copy of a request, which has had its route's edits. */
export function drawMirrors(
  { mirrors }: RoutePlan,
  request: EditableRequest,
  chance: Chance,
): { mirror: Mirror; cluster: string }[] {
  // One draw serves all, as in Envoy, so a smaller share is a part of each larger one.
  const drawn = chance.random();
  return mirrors.flatMap(mirror => {
    const { clusterHeader } = mirror;
    const cluster = clusterHeader ? request.firstHeader(clusterHeader) : mirror.cluster;
    return drawn < fractionOf(mirror, chance) && cluster ? { mirror, cluster } : [];
  });
}

export function editMirror(
  request: EditableRequest,
  { requestHeaders, hostRewrite, marksHost }: Mirror,
  plan: RoutePlan,
): void {
  if (requestHeaders) applyEdits(requestHeaders, request.headers, { request, route: plan });
  if (hostRewrite) request.authority = hostRewrite;
  else if (marksHost) request.authority = shadowOf(request.authority);
}

/** An IPv6 literal has no room for the suffix. */
function shadowOf(authority: string): string {
  return authority.startsWith('[') ? authority : authority.replace(/(?=:)|$/, '-shadow');
}
