// Short names for the generated decoders that the main path uses.
import { envoy, google } from './generated/config';

export const Any = google.protobuf.Any;
export const aggregate = envoy.extensions.clusters.aggregate.v3;
export const cluster = envoy.config.cluster.v3;
export const core = envoy.config.core.v3;
export const discovery = envoy.service.discovery.v3;
export const endpoint = envoy.config.endpoint.v3;
export const listener = envoy.config.listener.v3;
export const route = envoy.config.route.v3;
export const connectionManager = envoy.extensions.filters.network.http_connection_manager.v3;
export const router = envoy.extensions.filters.http.router.v3;

export type Any = google.protobuf.Any;
export type Duration = google.protobuf.Duration;
export type FractionalPercent = envoy.type.v3.FractionalPercent;
export type RegexMatcher = envoy.type.matcher.v3.RegexMatcher;
export type StringMatcher = envoy.type.matcher.v3.StringMatcher;

export type Address = envoy.config.core.v3.Address;
export type ConfigSource = envoy.config.core.v3.ConfigSource;
export type ExtensionConfigSource = envoy.config.core.v3.ExtensionConfigSource;
export type Cluster = envoy.config.cluster.v3.Cluster;
export type ClusterLoadAssignment = envoy.config.endpoint.v3.ClusterLoadAssignment;
export type LoadBalancingPolicy = envoy.config.cluster.v3.LoadBalancingPolicy;
export type OutlierDetection = envoy.config.cluster.v3.OutlierDetection;
export type LbEndpoint = envoy.config.endpoint.v3.LbEndpoint;
export type LocalityLbEndpoints = envoy.config.endpoint.v3.LocalityLbEndpoints;

export type Listener = envoy.config.listener.v3.Listener;
export type FilterChain = envoy.config.listener.v3.FilterChain;
export type HttpConnectionManager =
  envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager;
export type HttpFilter = envoy.extensions.filters.network.http_connection_manager.v3.HttpFilter;
export type HashPolicy = envoy.config.route.v3.RouteAction.HashPolicy;
export type HeaderMatcher = envoy.config.route.v3.HeaderMatcher;
export type QueryParameterMatcher = envoy.config.route.v3.QueryParameterMatcher;
export type RetryPolicy = envoy.config.route.v3.RetryPolicy;
export type Route = envoy.config.route.v3.Route;
export type RouteAction = envoy.config.route.v3.RouteAction;
export type RouteConfiguration = envoy.config.route.v3.RouteConfiguration;
export type RouteMatch = envoy.config.route.v3.RouteMatch;
export type VirtualHost = envoy.config.route.v3.VirtualHost;
export type WeightedCluster = envoy.config.route.v3.WeightedCluster;

export type Resource = envoy.service.discovery.v3.Resource;
export type ResourceError = envoy.service.discovery.v3.ResourceError;
