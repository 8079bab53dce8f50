'use strict';

// The resources of a secured client and server, in proto-JSON.
const { apiSource } = require('../../support/envoy');

const LISTENER_TEMPLATE = 'grpc/server?xds.resource.listening_address=%s';
const ROOTS = 'roots';

const typed = (name, fields) => ({ '@type': `type.googleapis.com/envoy.${name}`, ...fields });
const tlsType = (name, fields) => typed(`extensions.transport_sockets.tls.v3.${name}`, fields);
const socket = (name, fields) => ({
  name: 'envoy.transport_sockets.tls',
  typed_config: tlsType(name, fields),
});

/** Certificates come from the bootstrap's providers, unless `sds` is a config source. */
function commonTls({ identity, verifies = true, sans, sds }) {
  const checks = { match_subject_alt_names: sans };
  if (!sds) {
    const roots = { ca_certificate_provider_instance: { instance_name: ROOTS } };
    return {
      tls_certificate_provider_instance: identity ? { instance_name: identity } : undefined,
      validation_context: verifies ? { ...roots, ...checks } : undefined,
    };
  }
  return {
    tls_certificate_sds_secret_configs: identity ? [{ name: identity, sds_config: sds }] : [],
    combined_validation_context: {
      default_validation_context: checks,
      validation_context_sds_secret_config: { name: ROOTS, sds_config: sds },
    },
  };
}

const upstreamTls = options =>
  socket('UpstreamTlsContext', { common_tls_context: commonTls(options) });

const downstreamTls = ({ verifies = true, requires = verifies, ...options }) =>
  socket('DownstreamTlsContext', {
    common_tls_context: commonTls({ verifies, ...options }),
    require_client_certificate: requires,
  });

const secrets = ({ roots, identities }) => [
  tlsType('Secret', { name: ROOTS, validation_context: { trusted_ca: { inline_string: roots } } }),
  ...Object.entries(identities).map(([name, { cert, key }]) =>
    tlsType('Secret', {
      name,
      tls_certificate: {
        certificate_chain: { inline_string: cert },
        private_key: { inline_string: key },
      },
    }),
  ),
];

/** The secret service at a gRPC target. */
const secretSource = (apiType, target) => ({
  resource_api_version: 'V3',
  api_config_source: {
    ...apiSource(apiType),
    grpc_services: [{ google_grpc: { target_uri: target, stat_prefix: 'sds' } }],
  },
});

const serve = (prefix, fields) => ({ match: { prefix }, non_forwarding_action: {}, ...fields });

/** `filters` maps a name to an HTTP filter's configuration, and `host` adds to the virtual host. */
function serverResources(port, transportSocket, { filters = {}, host, rds = false }) {
  const name = LISTENER_TEMPLATE.replace('%s', `127.0.0.1:${port}`);
  const routes = {
    name: `inbound-${port}`,
    virtual_hosts: [{ name: 'all', domains: ['*'], routes: [serve('')], ...host }],
  };
  const all = { ...filters, router: typed('extensions.filters.http.router.v3.Router') };
  const manager = typed(
    'extensions.filters.network.http_connection_manager.v3.HttpConnectionManager',
    {
      http_filters: Object.entries(all).map(([name, typed_config]) => ({ name, typed_config })),
      ...(rds
        ? { rds: { config_source: { ads: {} }, route_config_name: routes.name } }
        : { route_config: routes }),
    },
  );
  const listener = typed('config.listener.v3.Listener', {
    name,
    address: { socket_address: { address: '127.0.0.1', port_value: port } },
    filter_chains: [
      {
        name: 'only',
        filters: [{ name: 'manager', typed_config: manager }],
        transport_socket: transportSocket,
      },
    ],
  });
  return rds ? [listener, typed('config.route.v3.RouteConfiguration', routes)] : [listener];
}

module.exports = {
  LISTENER_TEMPLATE,
  ROOTS,
  downstreamTls,
  secretSource,
  secrets,
  serve,
  serverResources,
  typed,
  upstreamTls,
};
