// The messages that routes are read from. Inbound policy decodes the same matches and filters.
import type { io as destinationIo } from '../../wire/generated/linkerd-destination';
import type { io } from '../../wire/generated/linkerd-outbound';

export type Profile = destinationIo.linkerd.proxy.destination.DestinationProfile;
export type ProfileRoute = destinationIo.linkerd.proxy.destination.Route;
export type RequestMatch = destinationIo.linkerd.proxy.destination.RequestMatch;
export type ResponseMatch = destinationIo.linkerd.proxy.destination.ResponseMatch;

export type Policy = io.linkerd.proxy.outbound.OutboundPolicy;
export type HttpRoute = io.linkerd.proxy.outbound.HttpRoute;
export type GrpcRoute = io.linkerd.proxy.outbound.GrpcRoute;
export type OpaqueRoute = io.linkerd.proxy.outbound.OpaqueRoute;
export type TlsRoute = io.linkerd.proxy.outbound.TlsRoute;
export type HttpRule = HttpRoute['rules'][number];
export type Rule = HttpRule | GrpcRoute['rules'][number];
export type OpaqueRule = (OpaqueRoute | TlsRoute)['rules'][number];
export type Backend = io.linkerd.proxy.outbound.Backend;
export type Address = NonNullable<Backend['forward']>;
export type Backoff = io.linkerd.proxy.outbound.ExponentialBackoff;
export type FailureAccrual = io.linkerd.proxy.outbound.FailureAccrual;

export type Metadata = io.linkerd.proxy.meta.Metadata;
export type HostMatch = io.linkerd.proxy.http_route.HostMatch;
export type HttpMatch = io.linkerd.proxy.http_route.HttpRouteMatch;
export type GrpcMatch = io.linkerd.proxy.grpc_route.GrpcRouteMatch;
export type HeaderMatch = io.linkerd.proxy.http_route.HeaderMatch;
export type QueryMatch = io.linkerd.proxy.http_route.QueryParamMatch;
export type HeaderModifier = io.linkerd.proxy.http_route.RequestHeaderModifier;
export type Redirect = io.linkerd.proxy.http_route.RequestRedirect;
export type Ratio = io.linkerd.proxy.http_route.Ratio;
export type Method = io.linkerd.proxy.http_types.HttpMethod;

export type Maybe<T> = T | null | undefined;
