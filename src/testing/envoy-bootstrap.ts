import type { ApiType } from './protocol';

export interface EnvoyBootstrapOptions {
  /** `GRPC` by default. */
  apiType?: ApiType;
  /** False takes Listeners and Clusters from their own services, as REST always does. */
  ads?: boolean;
  node?: object;
}

/** An Envoy bootstrap in proto-JSON, which a test may edit. */
// eslint-disable-next-line @typescript-eslint/no-explicit-any
export type EnvoyBootstrap = Record<string, any>;

const HTTP_OPTIONS = 'envoy.extensions.upstreams.http.v3.HttpProtocolOptions';

export function envoyBootstrap(
  { path, port, restPort }: { path?: string; port: number; restPort: number },
  { apiType = 'GRPC', ads = apiType !== 'REST', node }: EnvoyBootstrapOptions,
): EnvoyBootstrap {
  if (apiType === 'REST' && ads) throw new TypeError('ADS cannot run over REST');
  if (apiType === 'REST' && !restPort) {
    throw new TypeError('REST is served only after ControlPlane.start({ rest: true })');
  }
  const api = () => ({
    api_type: apiType,
    transport_api_version: 'V3',
    ...(apiType === 'REST'
      ? { cluster_names: ['xds-rest'], refresh_delay: '0.05s', request_timeout: '10s' }
      : { grpc_services: [{ envoy_grpc: { cluster_name: 'xds' } }] }),
  });
  const source = () => ({
    ...(ads ? { ads: {} } : { api_config_source: api() }),
    resource_api_version: 'V3',
  });
  const overGrpc = {
    ...staticCluster('xds', path ? { pipe: { path } } : loopback(port)),
    typed_extension_protocol_options: {
      [HTTP_OPTIONS]: {
        '@type': `type.googleapis.com/${HTTP_OPTIONS}`,
        explicit_http_config: { http2_protocol_options: {} },
      },
    },
  };
  return {
    node: node ?? { id: 'test-node', cluster: 'test' },
    static_resources: {
      clusters: restPort ? [overGrpc, staticCluster('xds-rest', loopback(restPort))] : [overGrpc],
    },
    dynamic_resources: {
      ...(ads && { ads_config: api() }),
      lds_config: source(),
      cds_config: source(),
    },
  };
}

const loopback = (port: number): object => ({
  socket_address: { address: '127.0.0.1', port_value: port },
});

const staticCluster = (name: string, address: object): object => ({
  name,
  type: 'STATIC',
  load_assignment: {
    cluster_name: name,
    endpoints: [{ lb_endpoints: [{ endpoint: { address } }] }],
  },
});
