const envoy = (name: string): string => `type.googleapis.com/envoy.${name}`;

export const LISTENER = envoy('config.listener.v3.Listener');
export const ROUTES = envoy('config.route.v3.RouteConfiguration');
export const CLUSTER = envoy('config.cluster.v3.Cluster');
export const ENDPOINTS = envoy('config.endpoint.v3.ClusterLoadAssignment');
export const SCOPE = envoy('config.route.v3.ScopedRouteConfiguration');
export const VIRTUAL_HOST = envoy('config.route.v3.VirtualHost');
export const LB_ENDPOINT = envoy('config.endpoint.v3.LbEndpoint');
export const LB_ENDPOINT_COLLECTION = envoy('config.endpoint.v3.LbEndpointCollection');
export const SECRET = envoy('extensions.transport_sockets.tls.v3.Secret');
export const RUNTIME = envoy('service.runtime.v3.Runtime');
export const EXTENSION = envoy('config.core.v3.TypedExtensionConfig');
/** The envelope that gives a resource a TTL, a name or aliases. */
export const WRAPPER = envoy('service.discovery.v3.Resource');
export const CONNECTION_MANAGER = envoy(
  'extensions.filters.network.http_connection_manager.v3.HttpConnectionManager',
);
export const ROUTER = envoy('extensions.filters.http.router.v3.Router');
export const DOWNSTREAM_TLS = envoy('extensions.transport_sockets.tls.v3.DownstreamTlsContext');
