import { readName } from '../wire/fields';
import { decodeAssignment } from './cluster/assignment';
import { decodeCluster } from './cluster/cluster';
import { validateExtensionConfig } from './listener/extension-config';
import { validateListener } from './listener/listener';
import { decodeScope } from './listener/scoped-routes';
import type { Cluster, Endpoints } from './model/clusters';
import type { ExtensionConfig } from './model/listener';
import type {
  Listener,
  RouteConfiguration,
  ScopedRouteConfiguration,
  VirtualHost,
} from './model/routes';
import type { Secret } from './model/tls';
import type { ResourceType } from './resource-type';
import { decodeRouteConfiguration, decodeVirtualHost } from './route/route-configuration';
import { type RuntimeLayer, validateRuntime } from './runtime';

export const ListenerType: ResourceType<Listener> = {
  typeUrl: 'type.googleapis.com/envoy.config.listener.v3.Listener',
  label: 'Listener',
  fullState: true,
  nameOf: readName,
  decode: validateListener,
};

export const RouteConfigurationType: ResourceType<RouteConfiguration> = {
  typeUrl: 'type.googleapis.com/envoy.config.route.v3.RouteConfiguration',
  label: 'RouteConfiguration',
  fullState: false,
  outlivesRemoval: true,
  nameOf: readName,
  decode: (bytes, check) => decodeRouteConfiguration(bytes, check),
};

export const ExtensionConfigType: ResourceType<ExtensionConfig> = {
  typeUrl: 'type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig',
  label: 'TypedExtensionConfig',
  fullState: false,
  nameOf: readName,
  decode: (bytes, check) => validateExtensionConfig(bytes, check),
};

export const RuntimeType: ResourceType<RuntimeLayer> = {
  typeUrl: 'type.googleapis.com/envoy.service.runtime.v3.Runtime',
  label: 'Runtime',
  fullState: false,
  nameOf: readName,
  decode: (bytes, check) => validateRuntime(bytes, check),
};

export const SecretType: ResourceType<Secret> = {
  typeUrl: 'type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret',
  label: 'Secret',
  fullState: false,
  opaque: true,
  isSecret: true,
  nameOf: readName,
  decode: (bytes, check) =>
    (require('./tls/secrets') as typeof import('./tls/secrets')).validateSecret(bytes, check),
};

export const ClusterType: ResourceType<Cluster> = {
  typeUrl: 'type.googleapis.com/envoy.config.cluster.v3.Cluster',
  label: 'Cluster',
  fullState: true,
  isMostlyUnused: true,
  nameOf: readName,
  decode: (bytes, check) => decodeCluster(bytes, check),
};

export const EndpointsType: ResourceType<Endpoints> = {
  typeUrl: 'type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment',
  label: 'ClusterLoadAssignment',
  fullState: false,
  outlivesRemoval: true,
  nameOf: readName,
  isMostlyUnused: true,
  staleAfter: ({ staleAfterMs }) => staleAfterMs,
  decode: (bytes, check) => decodeAssignment(bytes, check),
};

// The resource types of SRDS and VHDS.

export const ScopedRouteConfigurationType: ResourceType<ScopedRouteConfiguration> = {
  typeUrl: 'type.googleapis.com/envoy.config.route.v3.ScopedRouteConfiguration',
  label: 'ScopedRouteConfiguration',
  fullState: true,
  nameOf: readName,
  keyOf: ({ key }) => JSON.stringify(key),
  decode: (bytes, check) => decodeScope(bytes, check),
};

/** Served over Delta only, under names of the form `<route configuration>/<host>`. */
export const VirtualHostType: ResourceType<VirtualHost> = {
  typeUrl: 'type.googleapis.com/envoy.config.route.v3.VirtualHost',
  label: 'VirtualHost',
  fullState: false,
  bodilessIsAbsent: true,
  nameOf: readName,
  decode: decodeVirtualHost,
};
