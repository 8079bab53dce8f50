export type { XdsDump } from './inspect/dump';
export type { XdsClientEvents } from './telemetry/reporter';
export type { ExplainOptions, Explanation } from './inspect/explain';
export type { XdsClientOptions } from './client/xds-client';
export type { RuntimeFlags } from './watchers/runtime';
export { XdsClient } from './client/xds-client';
export {
  type FilterDefinition,
  type FilterHeaders,
  type FilterRefusal,
  type FilterRequest,
  type FilterResponse,
  registerFilter,
} from './filters/custom/register';
export {
  type CustomPolicy,
  type PolicyDefinition,
  type PolicyEndpoint,
  type PolicyRequest,
  registerPolicy,
} from './lb/policies';
export { connect, type ConnectOptions } from './outbound/connect';
export { XdsChannelCredentials, XdsServerCredentials } from './rpc/grpc-internals';
export { register, type RegisterOptions } from './resolver/register';
export { LbEndpointCollectionType, LbEndpointType } from './resources/cluster/assignment';
export type { Cluster, Endpoint, Endpoints, Locality } from './resources/model/clusters';
export type { ExtensionConfig } from './resources/model/listener';
export type { Listener, Route, RouteConfiguration, VirtualHost } from './resources/model/routes';
export type { RuntimeLayer, RuntimeValue } from './resources/runtime';
export type { ScopedRouteConfiguration } from './resources/model/routes';
export type { Secret, SecretData } from './resources/model/tls';
export type { ResolvedCluster, ResolvedScope, TargetSnapshot } from './resources/model/target';
export { ScopedRouteConfigurationType, VirtualHostType } from './resources/types';
export {
  defineResourceType,
  type ResourceType,
  type ResourceTypeDefinition,
} from './resources/resource-type';
export {
  ClusterType,
  EndpointsType,
  ExtensionConfigType,
  ListenerType,
  RouteConfigurationType,
  RuntimeType,
  SecretType,
} from './resources/types';
export { serve, type ServedPort, type ServeOptions } from './server/serve';
export { getJwtClaims, getPeerIdentity } from './routing/served-request';
export type { PeerIdentity } from './security/peer-certificate';
export { XdsServer, type XdsServerEvents, type XdsServerOptions } from './server/xds-server';
export type { Clock, Timer } from './util/clock';
export { XdsError, type XdsErrorCode, type XdsErrorStage } from './util/errors';
export type { Logger } from './util/log';
export type { Watch } from './watchers/watch';
