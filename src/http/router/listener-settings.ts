// What a connection manager does with a request before any route sees it.
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import { HeaderList } from '../headers';
import { normalizePath } from '../../routing/path';
import type { HttpRequest } from '../request';
import type { Failure } from '../response';
import type { Found } from '../targets';
import type { LocalResponse } from './local-response';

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
  // A gateway has cleaned the path already, and doing so twice would decode it twice.
  return request.peer ? undefined : cleanPath(found, request);
}

/** A process's own paths are left alone, unless the Listener normalises paths. */
function cleanPath(found: Found, request: HttpRequest): Failure | LocalResponse | undefined {
  const asked = found.table.http.settings?.gateway;
  if (!asked) return undefined;
  const { normalize = false, mergeSlashes = false, escapedSlashes = 'keep' } = asked;
  if (!normalize && !mergeSlashes && escapedSlashes === 'keep') return undefined;
  const verdict = normalizePath(request.path, { normalize, mergeSlashes, escapedSlashes });
  if ('problem' in verdict) {
    const problem = `The request is for ${quote(request.path)}, which has ${verdict.problem}`;
    return { error: found.explain(new XdsError('REQUEST_INVALID', problem)), status: 400 };
  }
  request.path = verdict.path;
  if (!verdict.redirect) return undefined;
  const headers = new HeaderList(['location', verdict.path + request.search]);
  return { status: 307, headers, body: Buffer.alloc(0) };
}
