// What a connection manager does with a request before any route sees it.
import type { GatewaySettings } from '../../resources/model/http-settings';
import { normalizePath } from '../../routing/path';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import { HeaderList } from '../headers';
import type { HttpRequest } from '../request';
import type { Failure } from '../response';
import type { Found } from '../targets';
import type { LocalResponse } from './local-response';

/** The request will not be routed as it was sent. */
export function invalid(problem: string, status = 400): Failure {
  return { status, error: new XdsError('REQUEST_INVALID', `The request ${problem}`) };
}

/** Gives the request's answer if it is to go no further. */
export function admit(found: Found, request: HttpRequest): Failure | LocalResponse | undefined {
  const { listener, http, routeConfiguration } = found.table;
  const why = http.settings?.problem ?? (request.peer && http.settings?.gatewayProblem);
  if (why) {
    const problem = `Listener ${quote(listener.name)} cannot route HTTP: ${why}`;
    return { error: found.explain(new XdsError('RESOURCE_INVALID', problem)), status: 503 };
  }
  const internalOnly = request.internal ? undefined : routeConfiguration.http?.internalOnlyHeaders;
  if (internalOnly) request.headers.removeWhere(name => internalOnly.includes(name));
  request.localReplies = http.settings?.localReplies;
  const settings = http.settings?.gateway;
  if (!settings) return undefined;
  if (settings.scheme) {
    request.scheme = settings.scheme;
    request.headers.set('x-forwarded-proto', settings.scheme);
  }
  // A gateway has done the rest already, and cleaning a path twice would decode it twice.
  if (request.peer) return undefined;
  const { headers, path, search } = request;
  const answer =
    checkLimits(path + search, headers.flat, settings) ??
    checkUnderscores(headers, settings) ??
    cleanPath(request, settings);
  return answer && 'error' in answer ? { ...answer, error: found.explain(answer.error) } : answer;
}

/** `flat` alternates the names and values of the request's headers. */
export function checkLimits(
  target: string,
  flat: readonly string[],
  { maxHeaderBytes, maxHeaderCount = Infinity }: GatewaySettings,
): Failure | undefined {
  if (flat.length / 2 > maxHeaderCount) {
    return invalid('has more headers than `max_headers_count`', 431);
  }
  if (!maxHeaderBytes) return undefined;
  const size = flat.reduce((sum, text) => sum + text.length, target.length);
  return size > maxHeaderBytes
    ? invalid('has headers over `max_request_headers_kb`', 431)
    : undefined;
}

/** Drops or refuses the headers whose names have one, if the Listener says to. */
export function checkUnderscores(
  headers: HeaderList,
  { underscores = 'allow' }: GatewaySettings,
): Failure | undefined {
  if (underscores === 'allow') return undefined;
  if (underscores === 'drop') return void headers.removeWhere(name => name.includes('_'));
  const name = headers.flat.find((text, i) => i % 2 === 0 && text.includes('_'));
  return name ? invalid(`has the header ${quote(name)}, and underscores are rejected`) : undefined;
}

/** A process's own paths are left alone, unless the Listener normalises paths. */
function cleanPath(
  request: HttpRequest,
  settings: GatewaySettings,
): Failure | LocalResponse | undefined {
  const { normalize = false, mergeSlashes = false, escapedSlashes = 'keep' } = settings;
  if (!normalize && !mergeSlashes && escapedSlashes === 'keep') return undefined;
  const verdict = normalizePath(request.path, { normalize, mergeSlashes, escapedSlashes });
  if ('problem' in verdict) {
    return invalid(`is for ${quote(request.path)}, which has ${verdict.problem}`);
  }
  request.path = verdict.path;
  if (!verdict.redirect) return undefined;
  const headers = new HeaderList(['location', verdict.path + request.search]);
  return { status: 307, headers, body: Buffer.alloc(0) };
}
