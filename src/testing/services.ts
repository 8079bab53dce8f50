// Where each type is served apart from ADS. It is written out apart from the client's table, so
// that a mistake in either shows in a test.
import * as types from './type-urls';

export interface Service {
  /** The full name of the gRPC service. */
  readonly name: string;
  /** Its methods are this with `Stream` or `Delta` in front. */
  readonly stem: string;
  /** The last part of `/v3/discovery:…`. The types without one have only a Delta method. */
  readonly rest?: string;
  /** What it carries; the first is meant by a request that names no type. Empty for ADS. */
  readonly typeUrls: readonly string[];
}

const row = (name: string, stem: string, rest: string | undefined, ...typeUrls: string[]) => ({
  name: `envoy.service.${name}DiscoveryService`,
  stem,
  rest,
  typeUrls,
});

export const ADS: Service = row('discovery.v3.Aggregated', 'AggregatedResources', undefined);

export const SERVICES: readonly Service[] = [
  row('listener.v3.Listener', 'Listeners', 'listeners', types.LISTENER),
  row('route.v3.Route', 'Routes', 'routes', types.ROUTES),
  row('route.v3.ScopedRoutes', 'ScopedRoutes', 'scoped-routes', types.SCOPE),
  row('route.v3.VirtualHost', 'VirtualHosts', undefined, types.VIRTUAL_HOST),
  row('cluster.v3.Cluster', 'Clusters', 'clusters', types.CLUSTER),
  row('endpoint.v3.Endpoint', 'Endpoints', 'endpoints', types.ENDPOINTS),
  row(
    'endpoint.v3.LocalityEndpoint',
    'LocalityEndpoints',
    undefined,
    types.LB_ENDPOINT,
    types.LB_ENDPOINT_COLLECTION,
  ),
  row('secret.v3.Secret', 'Secrets', 'secrets', types.SECRET),
  row('runtime.v3.Runtime', 'Runtime', 'runtime', types.RUNTIME),
  row('extension.v3.ExtensionConfig', 'ExtensionConfigs', 'extension_configs', types.EXTENSION),
];

/** The type that a request to this service is for. Throws if the service does not carry it. */
export function typeFor({ name, typeUrls }: Service, requested: string): string {
  const typeUrl = requested || typeUrls[0];
  if (!typeUrl) throw new Error('type_url is required');
  if (typeUrls.length > 0 && !typeUrls.includes(typeUrl)) {
    throw new Error(`${name} serves only ${typeUrls.join(' and ')}`);
  }
  return typeUrl;
}
