import type { ApiTransport } from '../resources/model/config-source';

/**
 * By message name: the service, the stem of its methods' names, and its REST path if it has one.
 */
const SERVICES: Readonly<Record<string, readonly [string, string, string?]>> = {
  'config.listener.v3.Listener': ['listener.v3.Listener', 'Listeners', 'listeners'],
  'config.route.v3.RouteConfiguration': ['route.v3.Route', 'Routes', 'routes'],
  'config.route.v3.ScopedRouteConfiguration': [
    'route.v3.ScopedRoutes',
    'ScopedRoutes',
    'scoped-routes',
  ],
  'config.route.v3.VirtualHost': ['route.v3.VirtualHost', 'VirtualHosts'],
  'config.cluster.v3.Cluster': ['cluster.v3.Cluster', 'Clusters', 'clusters'],
  'config.endpoint.v3.ClusterLoadAssignment': ['endpoint.v3.Endpoint', 'Endpoints', 'endpoints'],
  'config.endpoint.v3.LbEndpoint': ['endpoint.v3.LocalityEndpoint', 'LocalityEndpoints'],
  'extensions.transport_sockets.tls.v3.Secret': ['secret.v3.Secret', 'Secrets', 'secrets'],
  'service.runtime.v3.Runtime': ['runtime.v3.Runtime', 'Runtime', 'runtime'],
  'config.core.v3.TypedExtensionConfig': [
    'extension.v3.ExtensionConfig',
    'ExtensionConfigs',
    'extension_configs',
  ],
};

/** The gRPC method or HTTP path of a type's own service. Those without REST are Delta only. */
export function pathOf(typeUrl: string, kind: ApiTransport['kind']): string | undefined {
  const name = /\/envoy\.(\w+\.[\w.]+)$/.exec(typeUrl)?.[1];
  const [service, stem, rest] = (name && SERVICES[name]) || [];
  if (!service || (!rest && kind !== 'DELTA_GRPC')) return undefined;
  if (kind === 'REST') return `/v3/discovery:${rest}`;
  return `/envoy.service.${service}DiscoveryService/${kind === 'GRPC' ? 'Stream' : 'Delta'}${stem}`;
}
