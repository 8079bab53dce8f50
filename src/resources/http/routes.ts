// Adds the settings of HTTP requests to each level of a route configuration.
import type * as main from '../../wire/config';
import * as wire from '../../wire/http-routes';
import type { HttpLevel, HttpRetry, HttpRouteConfiguration } from '../model/http';
import type { HttpWeightedCluster } from '../model/http';
import type { ForwardAction, Route, VirtualHost } from '../model/routes';
import type { RouteScope } from '../route-action';
import type { Validation } from '../validation';
import { validateCorsField } from './cors-policy';
import { validateHttpForward } from './forward';
import { validateHeaderEdits } from './header-edits';
import { validateLocalAction } from './local-actions';
import { validateMirrors } from './mirrors';
import { validateRateLimitRules } from './rate-limit-rules';
import { decodeDeferred, defined, tolerantly, unlessEmpty } from './reading';
import { validateHttpRetry } from './retry';
import { headerToRead, hostText, token } from './text';

export { tlsRedirect } from './local-actions';

type Limits = Pick<wire.Route, 'perRequestBufferLimitBytes' | 'requestBodyBufferLimit'>;
type Deferring = Parameters<typeof decodeDeferred>[1];

export function validateConfiguration(
  outer: main.RouteConfiguration,
  outerCheck: Validation,
): { http?: HttpRouteConfiguration; maxBodyBytes?: number } {
  const { value, problem } = tolerantly(outerCheck, check => {
    const message = decodeDeferred(wire.route.RouteConfiguration, outer, check);
    const internal = check.each('internal_only_headers', message.internalOnlyHeaders, name =>
      token('', name, check).toLowerCase(),
    );
    const http = defined({
      ...validateHeaderEdits(message, check),
      mirrors: validateMirrors(message.requestMirrorPolicies, check),
      mostSpecificEditWins: message.mostSpecificHeaderMutationsWins || undefined,
      internalOnlyHeaders: unlessEmpty(internal),
      ignorePathParameters: message.ignorePathParametersInPathMatching || undefined,
    });
    return defined({ http, maxBodyBytes: message.maxDirectResponseBodySizeBytes?.value });
  });
  return value ?? { http: defined({ problem }) };
}

export function validateHost(
  outer: main.VirtualHost,
  outerCheck: Validation,
): { httpRetry?: HttpRetry; settings?: Pick<VirtualHost, 'http' | 'rateLimits'> } {
  const limits = tolerantly(outerCheck, check => validateLimitRules('VirtualHost', outer, check));
  const { value, problem = limits.problem } = tolerantly(outerCheck, check => {
    const message = decodeDeferred(wire.route.VirtualHost, outer, check);
    return {
      httpRetry: outer.retryPolicy ? validateHttpRetry(outer.retryPolicy, check) : undefined,
      http: {
        ...validateHeaderEdits(message, check),
        mirrors: validateMirrors(message.requestMirrorPolicies, check),
        bufferLimitBytes: bufferLimitOf(message),
        attemptCountInRequest: message.includeRequestAttemptCount || undefined,
        attemptCountInResponse: message.includeAttemptCountInResponse || undefined,
        timeoutRetryHeader: message.includeIsTimeoutRetryHeader || undefined,
        cors: validateCorsField(message, check),
      },
    };
  });
  const http = unlessEmpty(defined({ ...value?.http, problem }));
  return defined({ httpRetry: value?.httpRetry, settings: defined({ http, ...limits.value }) });
}

export function validateWeighted(outer: Deferring, outerCheck: Validation): HttpWeightedCluster {
  const { value, problem } = tolerantly(outerCheck, check => {
    const message = decodeDeferred(wire.route.WeightedCluster.ClusterWeight, outer, check);
    const hostRewrite = hostText('host_rewrite_literal', message.hostRewriteLiteral, check);
    return { ...validateHeaderEdits(message, check), hostRewrite };
  });
  return defined({ ...value, problem });
}

/** `route` is what gRPC makes of `outer`. */
export function extendRoute(
  route: Route,
  outer: main.Route,
  scope: RouteScope,
  outerCheck: Validation,
): Route {
  const { route: forward } = outer;
  const limits = tolerantly(
    outerCheck,
    check =>
      forward && check.within('route', () => validateLimitRules('RouteAction', forward, check)),
  );
  const { value, problem = limits.problem } = tolerantly(outerCheck, check => {
    const message = decodeDeferred(wire.route.Route, outer, check);
    const { mirrors, http } = forward
      ? check.within('route', () => validateForward(forward, scope, check))
      : {};
    const level = {
      ...validateHeaderEdits(message, check),
      bufferLimitBytes: bufferLimitOf(message),
      mirrors,
      action: forward ? undefined : validateLocalAction(outer, scope.maxBodyBytes, check),
    };
    return { level, http };
  });
  const http = unlessEmpty(defined({ ...value?.level, problem }));
  let { match, action } = route;
  if (action.kind === 'forward') {
    const clusterHeader = action.clusters.length ? undefined : forward?.clusterHeader.toLowerCase();
    action = { ...action, ...defined({ clusterHeader, http: value?.http }), ...limits.value };
    // gRPC passes over such a route (gRFC A28).
    if (clusterHeader && outerCheck.context.profile === 'grpc')
      match = { ...match, httpOnly: true };
  }
  return { ...route, match, action, ...(http && { http }) };
}

function validateForward(
  outer: main.RouteAction,
  { httpRetry }: RouteScope,
  check: Validation,
): Pick<HttpLevel, 'mirrors'> & Pick<ForwardAction, 'http'> {
  const message = decodeDeferred(wire.route.RouteAction, outer, check);
  if (outer.clusterHeader) headerToRead('cluster_header', outer.clusterHeader, check);
  return defined({
    mirrors: validateMirrors(message.requestMirrorPolicies, check),
    http: unlessEmpty(validateHttpForward(outer, message, httpRetry, check)),
  });
}

/** Read by themselves, since gRPC calls use them whatever is wrong with the other settings. */
function validateLimitRules(
  type: 'VirtualHost' | 'RouteAction',
  outer: Deferring,
  check: Validation,
): Pick<ForwardAction, 'rateLimits' | 'includesHostRateLimits'> {
  if (outer.deferred.length === 0) return {};
  const message = check.decode<Pick<wire.RouteAction, 'rateLimits' | 'includeVhRateLimits'>>(
    wire.route[type],
    Buffer.concat(outer.deferred),
    /^(?!rate_limits)/,
  );
  return defined({
    rateLimits: unlessEmpty(validateRateLimitRules(message.rateLimits, check)),
    includesHostRateLimits: message.includeVhRateLimits?.value || undefined,
  });
}

function bufferLimitOf(message: Limits): number | undefined {
  const limit = message.requestBodyBufferLimit ?? message.perRequestBufferLimitBytes;
  return limit ? Number(limit.value.toString()) : undefined;
}
