// Adds the settings that gRPC's own clients ignore to each level of a route configuration.
import type * as main from '../../wire/config';
import * as wire from '../../wire/http-routes';
import type {
  HttpForward,
  HttpLevel,
  HttpRouteConfiguration,
  HttpWeightedCluster,
} from '../model/http';
import type { Route, VirtualHost } from '../model/routes';
import type { Validation } from '../validation';
import {
  validateCorsField,
  validateHostRewrite,
  validateHttpForward,
  validateMirrors,
  validatePathRewrite,
} from './forward';
import { type EditFields, validateHeaderEdits } from './header-edits';
import { readRateLimits } from './rate-limit-rules';
import {
  decodeDeferred,
  defined,
  failing,
  headerToRead,
  hostText,
  token,
  tolerantly,
  unlessEmpty,
} from './reading';
import { validateHttpRetry } from './retry';
import { type RouteScope, trustsRewrites } from './route-action';

type Limits = Pick<wire.Route, 'perRequestBufferLimitBytes' | 'requestBodyBufferLimit'>;
type Deferring = Parameters<typeof decodeDeferred>[1];

/** A level's edits and rewrites, like its rate limits, are read apart from its other fields. */
const AN_EDIT = /^(?:(?:request|response)_headers_to_|(?:host|path|regex)_rewrite)/;
const NOT_AN_EDIT = new RegExp(`^(?!${AN_EDIT.source})`);
const READ_APART = new RegExp(`${AN_EDIT.source}|^rate_limits`);
const HOST_REWRITE_FIELDS = {
  literal: 'host_rewrite_literal',
  header: 'host_rewrite_header',
  path: 'host_rewrite_path_regex',
  endpoint: undefined,
};

/**
 * Reads a level's edits and rewrites. No request may go on without them, whatever it speaks, and
 * a fault in another setting must not cost a gRPC call its edits.
 */
function readEdits<T extends object>(check: Validation, read: () => T): Partial<T> & HttpLevel {
  const { value, problem } = tolerantly(check, read, 'requests');
  return { ...defined(value ?? ({} as T)), ...defined({ problem, grpcProblem: problem }) };
}

function headerEditsOf(
  decoder: Parameters<typeof decodeDeferred<EditFields>>[0],
  outer: Deferring,
  check: Validation,
): HttpLevel {
  if (outer.deferred.length === 0) return {};
  return readEdits(check, () =>
    validateHeaderEdits(decodeDeferred(decoder, outer, check, NOT_AN_EDIT), check),
  );
}

export function validateConfiguration(
  outer: main.RouteConfiguration,
  check: Validation,
): { http: HttpRouteConfiguration; maxBodyBytes: number | undefined } {
  const edits = readEdits(check, () => {
    const message = decodeDeferred(wire.route.RouteConfiguration, outer, check, NOT_AN_EDIT);
    const internal = check.each('internal_only_headers', message.internalOnlyHeaders, name =>
      token('', name, check).toLowerCase(),
    );
    return {
      ...validateHeaderEdits(message, check),
      mostSpecificEditWins: message.mostSpecificHeaderMutationsWins || undefined,
      internalOnlyHeaders: unlessEmpty(internal),
    };
  });
  const { value, problem } = tolerantly(check, () => {
    const message = decodeDeferred(wire.route.RouteConfiguration, outer, check, READ_APART);
    return {
      mirrors: validateMirrors(message.requestMirrorPolicies, check),
      ignorePathParameters: message.ignorePathParametersInPathMatching || undefined,
      maxBodyBytes: message.maxDirectResponseBodySizeBytes?.value,
    };
  });
  const { maxBodyBytes, ...others } = value ?? {};
  return { http: defined({ ...others, ...failing(problem, check), ...edits }), maxBodyBytes };
}

export function validateHost(
  outer: main.VirtualHost,
  check: Validation,
): Partial<Pick<RouteScope, 'httpRetry' | 'lacking'>> & {
  settings?: Pick<VirtualHost, 'http' | 'rateLimits'>;
} {
  const limits = readRateLimits('VirtualHost', outer, check);
  const edits = headerEditsOf(wire.route.VirtualHost, outer, check);
  const { value, problem } = tolerantly(check, () => {
    const message = decodeDeferred(wire.route.VirtualHost, outer, check, READ_APART);
    const retry = outer.retryPolicy ? validateHttpRetry(outer.retryPolicy, check) : undefined;
    return {
      httpRetry: retry?.policy,
      lacking: { retry: retry?.lacking, hedges: message.hedgePolicy?.hedgeOnPerTryTimeout },
      http: {
        mirrors: validateMirrors(message.requestMirrorPolicies, check),
        bufferLimitBytes: bufferLimitOf(message),
        attemptCountInRequest: message.includeRequestAttemptCount || undefined,
        attemptCountInResponse: message.includeAttemptCountInResponse || undefined,
        timeoutRetryHeader: message.includeIsTimeoutRetryHeader || undefined,
        cors: validateCorsField(message, check),
      },
    };
  });
  const http = unlessEmpty(defined({ ...value?.http, ...failing(problem, check), ...edits }));
  const settings = defined({ http, ...limits });
  return defined({ httpRetry: value?.httpRetry, lacking: value?.lacking, settings });
}

export function validateWeighted(outer: Deferring, check: Validation): HttpWeightedCluster {
  return readEdits(check, () => {
    const message = decodeDeferred(wire.route.WeightedCluster.ClusterWeight, outer, check);
    const hostRewrite = hostText('host_rewrite_literal', message.hostRewriteLiteral, check);
    const isUntrusted = hostRewrite && !trustsRewrites(check);
    const untrustedRewrite = isUntrusted ? 'host_rewrite_literal' : undefined;
    return { ...validateHeaderEdits(message, check), hostRewrite, untrustedRewrite };
  });
}

/** `route` is what gRPC makes of `outer`. */
export function extendRoute(
  route: Route,
  outer: main.Route,
  scope: RouteScope,
  check: Validation,
): Route {
  const { route: forward } = outer;
  const limits =
    forward && check.within('route', () => readRateLimits('RouteAction', forward, check));
  const edits = headerEditsOf(wire.route.Route, outer, check);
  const { pathRewrite, hostRewrite, appendForwardedHost, ...rewriting } = forward
    ? readEdits(check, () => check.within('route', () => validateRewrites(forward, check)))
    : {};
  const { value, problem } = tolerantly(check, () => {
    const message = decodeDeferred(wire.route.Route, outer, check, READ_APART);
    const { mirrors, settings, lacking } = forward
      ? check.within('route', () => validateForward(forward, scope, check))
      : {};
    const level = {
      bufferLimitBytes: bufferLimitOf(message),
      mirrors,
      ...(lacking && lacks(`route.${lacking.field}`, check, lacking.httpOnly)),
    };
    return { level, settings };
  });
  const http = unlessEmpty(
    defined({ ...failing(problem, check), ...value?.level, ...rewriting, ...edits }),
  );
  let { action } = route;
  if (action.kind === 'forward') {
    const clusterHeader = action.clusters.length ? undefined : forward?.clusterHeader.toLowerCase();
    const rewrites = defined({ pathRewrite, hostRewrite, appendForwardedHost });
    const settings = unlessEmpty({ ...value?.settings, ...rewrites });
    // A spread would give each route's action a hidden class of its own.
    action = Object.assign({}, action, defined({ clusterHeader, http: settings }), limits);
  }
  return { ...route, action, ...(http && { http }) };
}

/** Fails the requests of a route that has a valid setting which we lack, and nothing else. */
function lacks(field: string, check: Validation, httpOnly = false): HttpLevel {
  const problem = `${field} is not supported`;
  const level = httpOnly ? { problem } : failing(problem, check);
  const whom = level.grpcProblem ? 'requests' : 'HTTP requests';
  check.noteFailure(check.pathTo(problem), whom);
  return level;
}

function validateRewrites(
  outer: main.RouteAction,
  check: Validation,
): Pick<HttpForward, 'pathRewrite' | 'hostRewrite' | 'appendForwardedHost'> & HttpLevel {
  const message = decodeDeferred(wire.route.RouteAction, outer, check, NOT_AN_EDIT);
  const hostRewrite = validateHostRewrite(message, outer.autoHostRewrite?.value ?? false, check);
  const isUntrusted = hostRewrite && !trustsRewrites(check);
  return defined({
    pathRewrite: validatePathRewrite(message, check),
    hostRewrite,
    appendForwardedHost: message.appendXForwardedHost || undefined,
    untrustedRewrite: isUntrusted ? HOST_REWRITE_FIELDS[hostRewrite.kind] : undefined,
  });
}

function validateForward(
  outer: main.RouteAction,
  scope: RouteScope,
  check: Validation,
): Pick<HttpLevel, 'mirrors'> & Partial<ReturnType<typeof validateHttpForward>> {
  const message = decodeDeferred(wire.route.RouteAction, outer, check, READ_APART);
  if (outer.clusterHeader) headerToRead('cluster_header', outer.clusterHeader, check);
  return {
    ...defined({ mirrors: validateMirrors(message.requestMirrorPolicies, check) }),
    ...validateHttpForward(outer, message, scope, check),
  };
}

function bufferLimitOf(message: Limits): number | undefined {
  const limit = message.requestBodyBufferLimit ?? message.perRequestBufferLimitBytes;
  return limit ? Number(limit.value.toString()) : undefined;
}
