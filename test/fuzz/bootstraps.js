'use strict';

// Valid bootstraps for the fuzzer to spoil. They are only ever parsed.
const X = require('xds-mesh/testing');
const { typed } = require('../routing/filter-configs');
const E = require('../support/envoy');
const { certificate, commonTls, upstreamTls } = require('./resources');

const node = {
  id: 'orders-1',
  cluster: 'orders',
  locality: { region: 'r', zone: 'z', sub_zone: 's' },
  metadata: { a: [1, true, null], b: { c: 'd' } },
};
const files = {
  certificate_file: 'cert.pem',
  private_key_file: 'key.pem',
  ca_certificate_file: 'ca.pem',
  refresh_interval: '600s',
};
const server = (server_uri, fields) => ({
  server_uri,
  channel_creds: [{ type: 'insecure' }],
  ...fields,
});

const GRPC = {
  xds_servers: [
    server('dns:///localhost:9', {
      api_type: 'DELTA_GRPC',
      channel_creds: [{ type: 'tls', config: files }],
      call_creds: [{ type: 'jwt_token_file', config: { jwt_token_file: 'token' } }],
      server_features: ['ignore_resource_deletion', 'trusted_xds_server'],
    }),
    server('unix:xds.sock'),
  ],
  node,
  certificate_providers: { default: { plugin_name: 'file_watcher', config: files } },
  server_listener_resource_name_template: 'grpc/server?xds.resource.listening_address=%s',
  client_default_listener_resource_name_template: 'xdstp://a/envoy.config.listener.v3.Listener/%s',
  authorities: {
    a: {
      xds_servers: [server('[::1]:9')],
      client_listener_resource_name_template: 'xdstp://a/envoy.config.listener.v3.Listener/x/%s',
    },
    b: { fallback_on_reachability_only: true },
  },
  allowed_grpc_services: { 'localhost:9': { channel_creds: [{ type: 'insecure' }] } },
};

const google_grpc = {
  target_uri: 'localhost:9',
  stat_prefix: 'xds',
  channel_credentials: { ssl_credentials: { root_certs: { filename: 'ca.pem' } } },
};
const initial_metadata = [{ key: 'x-tenant', value: 'shop' }];
const [xds, rest] = E.managementClusters({ port: 9, restPort: 9 }).map(E.inline);

const ENVOY = {
  node,
  dynamic_resources: {
    ads_config: {
      api_type: 'GRPC',
      grpc_services: [{ envoy_grpc: { cluster_name: 'xds', authority: 'a' }, initial_metadata }],
    },
    lds_config: E.configSource('ADS'),
    cds_config: { ...E.configSource('REST'), initial_fetch_timeout: '1s' },
  },
  static_resources: { clusters: [xds, rest] },
  cluster_manager: { load_stats_config: E.apiSource('GRPC') },
};

const BOOTSTRAPS = [
  GRPC,
  ENVOY,
  {
    ...ENVOY,
    static_resources: {
      clusters: [{ ...xds, transport_socket: upstreamTls(commonTls[1]) }, rest],
      listeners: [E.inline(E.socketListener('edge', { routes: X.routes('edge', 'xds') }))],
      secrets: [{ name: 'own', tls_certificate: certificate }],
    },
  },
  {
    node,
    dynamic_resources: {
      ads_config: { api_type: 'DELTA_GRPC', grpc_services: [{ google_grpc, initial_metadata }] },
      lds_config: { path_config_source: { path: 'lds.yaml', watched_directory: { path: '.' } } },
    },
    layered_runtime: {
      layers: [
        { name: 'a', static_layer: { a: { b: 1 }, c: { numerator: 1, denominator: 'HUNDRED' } } },
        { name: 'b', rtds_layer: { name: 'b', rtds_config: { ads: {} } } },
      ],
    },
    hds_config: { api_type: 'GRPC', grpc_services: [{ google_grpc }] },
    stats_flush_interval: '5s',
    stats_sinks: [
      {
        name: 'envoy.stat_sinks.metrics_service',
        typed_config: typed('envoy.config.metrics.v3.MetricsServiceConfig', {
          grpc_service: { google_grpc },
        }),
      },
    ],
  },
];

module.exports = { BOOTSTRAPS, ENVOY, GRPC };
