// What a connection manager does with a request before any route sees it.
import type { GatewaySettings } from '../../resources/model/http-settings';
import { applyUnderscores, findExcess } from '../../routing/header-limits';
import { HeaderList } from '../../routing/http-headers';
import type { HttpRequest } from '../../routing/http-request';
import type { Failure } from '../../routing/http-response';
import { normalizePath } from '../../routing/path';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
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

export function checkLimits(
  target: string,
  flat: readonly string[],
  settings: GatewaySettings,
): Failure | undefined {
  const excess = findExcess(flat, target, settings);
  return excess ? invalid(`has ${excess}`, 431) : undefined;
}

export function checkUnderscores(
  headers: HeaderList,
  settings: GatewaySettings,
): Failure | undefined {
  const refused = applyUnderscores(
    headers.flat,
    names => headers.removeWhere(name => names.has(name)),
    settings,
  );
  return refused ? invalid(`has ${refused}`) : undefined;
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
