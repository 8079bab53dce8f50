const envoy = (name: string): string => `type.googleapis.com/envoy.${name}`;

export const LISTENER = envoy('config.listener.v3.Listener');
export const ROUTES = envoy('config.route.v3.RouteConfiguration');
export const CLUSTER = envoy('config.cluster.v3.Cluster');
export const ENDPOINTS = envoy('config.endpoint.v3.ClusterLoadAssignment');
/** The envelope that gives a resource a TTL. */
export const WRAPPER = envoy('service.discovery.v3.Resource');
export const CONNECTION_MANAGER = envoy(
  'extensions.filters.network.http_connection_manager.v3.HttpConnectionManager',
);
export const ROUTER = envoy('extensions.filters.http.router.v3.Router');
