// The actions that answer a request without forwarding it.
import type * as main from '../../wire/config';
import * as wire from '../../wire/http-routes';
import { NO_OVERRIDES } from '../listener/http-filters';
import type { DirectResponse, Redirect } from '../model/http';
import type { Route, RouteAction, RouteMatch } from '../model/routes';
import { NONE, type Validation } from '../validation';
import { validatePathRewrite } from './forward';
import { atMostOne, decodeDeferred, defined, fromEnum, hostText, pathText } from './reading';

export const REDIRECT_STATUSES = [301, 302, 303, 307, 308];
const SCHEME = /^[a-z][a-z\d+.-]*$/i;
const MAX_BODY_BYTES = 4096;

type Deferring = Parameters<typeof decodeDeferred>[1];

/** Its body may hold anything, so neither JSON nor `util.inspect` shows it. */
class DirectResponseAction implements DirectResponse {
  readonly kind = 'directResponse';
  readonly #body: Uint8Array;

  constructor(
    readonly status: number,
    body: Uint8Array,
    readonly answersCalls: boolean,
  ) {
    // A copy, which keeps neither the discovery response nor a pool of buffers alive.
    this.#body = new Uint8Array(body);
  }

  get body(): Uint8Array {
    return this.#body;
  }
}

export const ANY_REQUEST: RouteMatch = {
  path: { kind: 'prefix', value: '', ignoreCase: false },
  headers: NONE,
  query: NONE,
  grpcOnly: false,
  fraction: 1,
};

/** `problem` begins with a field's path. */
export function unsupportedAction(problem: string): RouteAction {
  return { kind: 'unsupported', field: problem.replace(/ .*/s, ''), problem };
}

export function validateLocalAction(
  { redirect, directResponse }: main.Route,
  maxBodyBytes: number | undefined,
  check: Validation,
): RouteAction | undefined {
  if (redirect) return check.within('redirect', () => validateRedirect(redirect, check));
  if (!directResponse) return undefined;
  return check.within('direct_response', () =>
    validateDirectResponse(directResponse, maxBodyBytes ?? MAX_BODY_BYTES, check),
  );
}

/** The route that goes before all others of a virtual host with `require_tls`. */
export function tlsRedirect(requirement: number, check: Validation): Route {
  if (!check.rules.routesCallsAsHttp) check.refuse('require_tls');
  if (requirement !== 1 && requirement !== 2)
    check.reject('require_tls', `is unknown (${requirement})`);
  return {
    name: '',
    match: { ...ANY_REQUEST, withoutTls: requirement === 1 ? 'external' : 'all' },
    action: { kind: 'redirect', status: 301, scheme: 'https', stripQuery: false },
    filterOverrides: NO_OVERRIDES,
  };
}

function validateRedirect(outer: Deferring, check: Validation): Redirect {
  const message = decodeDeferred(wire.route.RedirectAction, outer, check);
  const { httpsRedirect, schemeRedirect: scheme, portRedirect: port, pathRedirect: path } = message;
  const { prefixRewrite, regexRewrite } = message;
  atMostOne({ https_redirect: httpsRedirect, scheme_redirect: scheme }, check);
  atMostOne(
    { path_redirect: path, prefix_rewrite: prefixRewrite, regex_rewrite: regexRewrite },
    check,
  );
  if (scheme && !SCHEME.test(scheme)) check.reject('scheme_redirect', 'is not a valid scheme');
  if (port > 65_535) check.reject('port_redirect', `is ${port}, above 65535`);
  return {
    kind: 'redirect',
    status: fromEnum('response_code', message.responseCode, REDIRECT_STATUSES, check),
    stripQuery: message.stripQuery,
    ...defined({
      scheme: httpsRedirect ? 'https' : scheme || undefined,
      host: hostText('host_redirect', message.hostRedirect, check),
      port: port || undefined,
      path: pathText('path_redirect', path, check) || undefined,
      pathRewrite: validatePathRewrite(message, check),
    }),
  };
}

function validateDirectResponse(
  outer: Deferring,
  limit: number,
  check: Validation,
): DirectResponse {
  const { status, body } = decodeDeferred(wire.route.DirectResponseAction, outer, check);
  if (status < 200 || status > 599) check.reject('status', `is ${status}, not from 200 to 599`);
  // Either would let a control plane publish what is on this machine.
  if (body?.filename != null)
    check.refuse('body.filename', 'is not supported; give the body inline');
  if (body?.environmentVariable != null) {
    check.refuse('body.environment_variable', 'is not supported; give the body inline');
  }
  const bytes = body?.inlineBytes ?? Buffer.from(body?.inlineString ?? '');
  if (bytes.length > limit) {
    const setting = '`max_direct_response_body_size_bytes`';
    check.reject('body', `is ${bytes.length} bytes, over the limit of ${limit} (${setting})`);
  }
  return new DirectResponseAction(status, bytes, check.rules.routesCallsAsHttp);
}
