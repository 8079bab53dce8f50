'use strict';

// Configuration as Envoy's users write it, for a management server on loopback.

const YAML = require('yaml');
const { XdsClient, register } = require('xds-mesh');
const { cluster, endpoints, listener } = require('xds-mesh/testing');
const { createCaller } = require('./caller');

const HTTP_OPTIONS = 'envoy.extensions.upstreams.http.v3.HttpProtocolOptions';

/** A resource as it is written inside another message. */
const inline = resource =>
  Object.fromEntries(Object.entries(resource).filter(([key]) => key !== '@type'));

const apiSource = apiType => ({
  api_type: apiType,
  transport_api_version: 'V3',
  ...(apiType === 'REST'
    ? { cluster_names: ['xds-rest'], refresh_delay: '0.02s', request_timeout: '10s' }
    : { grpc_services: [{ envoy_grpc: { cluster_name: 'xds' } }] }),
});

/** `via` is `ADS`, or the API type with which to reach the type's own service. */
const configSource = via => ({
  ...(via === 'ADS' ? { ads: {} } : { api_config_source: apiSource(via) }),
  resource_api_version: 'V3',
});

const staticCluster = (name, backends, overrides) =>
  cluster(name, {
    type: 'STATIC',
    eds_cluster_config: undefined,
    load_assignment: inline(endpoints(name, backends)),
    ...overrides,
  });

/** The static clusters that `configSource()` refers to. */
const managementClusters = ({ port, restPort }) => [
  staticCluster('xds', [`127.0.0.1:${port}`], {
    typed_extension_protocol_options: {
      [HTTP_OPTIONS]: {
        '@type': `type.googleapis.com/${HTTP_OPTIONS}`,
        explicit_http_config: { http2_protocol_options: {} },
      },
    },
  }),
  staticCluster('xds-rest', [`127.0.0.1:${restPort}`]),
];

/** A Listener with an address and one filter chain. The options are those of `listener()`. */
function socketListener(name, options) {
  const manager = { stat_prefix: name, ...listener(name, options).api_listener.api_listener };
  const filter = { name: 'envoy.filters.network.http_connection_manager', typed_config: manager };
  return listener(name, {
    api_listener: undefined,
    address: { socket_address: { address: '127.0.0.1', port_value: 10000 } },
    filter_chains: [{ filters: [filter] }],
  });
}

/** Saves `bootstrap` as YAML in the scratch directory `file`, and registers a client of it. */
function startEnvoyClient(t, file, bootstrap, options) {
  const warnings = [];
  const warn = message => warnings.push(message);
  const xds = new XdsClient({
    bootstrap: file('envoy.yaml', YAML.stringify(bootstrap)),
    logger: { warn },
    ...options,
  });
  t.teardown(() => xds.close());
  register({ client: xds });
  const dial = (name, callerOptions) => createCaller(t, `xds:///${name}`, callerOptions);
  return { xds, warnings, dial };
}

module.exports = {
  apiSource,
  configSource,
  inline,
  managementClusters,
  socketListener,
  startEnvoyClient,
  staticCluster,
};
