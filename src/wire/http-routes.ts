// Short names for the decoders of the route fields that the main path leaves as bytes.
import { envoy } from './generated/http-routes';

export const route = envoy.config.route.v3;
export const cors = envoy.extensions.filters.http.cors.v3;

export type CorsPolicy = envoy.extensions.filters.http.cors.v3.CorsPolicy;
export type HeaderMutation = envoy.config.common.mutation_rules.v3.HeaderMutation;
export type HeaderValueOption = envoy.config.core.v3.HeaderValueOption;
export type MirrorPolicy = envoy.config.route.v3.RouteAction.RequestMirrorPolicy;
export type RateLimit = envoy.config.route.v3.RateLimit;
export type RateLimitAction = envoy.config.route.v3.RateLimit.Action;
export type RegexRewrite = envoy.type.matcher.v3.RegexMatchAndSubstitute;
export type RetryPolicy = envoy.config.route.v3.RetryPolicy;
export type Route = envoy.config.route.v3.Route;
export type RouteAction = envoy.config.route.v3.RouteAction;
