'use strict';

const { endpoints, listener } = require('xds-mesh/testing');

const TCP_PROXY = 'envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy';

/** A filter chain that ends in a connection manager. `routes` is a name, or routes to inline. */
function chain(routes, { ahead = [], connectionManager, ...fields } = {}) {
  const manager = listener('', { routes, connectionManager }).api_listener.api_listener;
  return { filters: [...ahead, { name: 'http', typed_config: manager }], ...fields };
}

/** A Listener as a proxy has it. Nothing listens on its address. */
function proxyListener(name, chains, fields) {
  const address = { socket_address: { address: '0.0.0.0', port_value: 10000 } };
  return listener(name, { api_listener: undefined, address, filter_chains: chains, ...fields });
}

/** An entry of `static_resources.clusters`, for anything that has an `address`. */
function staticCluster(name, { address }) {
  const { '@type': _, ...load_assignment } = endpoints(name, [address]);
  return { name, type: 'STATIC', load_assignment };
}

/** An Envoy bootstrap that takes its Listeners and Clusters from a server's ADS. */
function adsBootstrap(server, apiType, { listeners = [], clusters = [] } = {}) {
  return {
    node: { id: 'envoy', cluster: 'test' },
    dynamic_resources: {
      ads_config: { api_type: apiType, grpc_services: [{ envoy_grpc: { cluster_name: 'xds' } }] },
      lds_config: { ads: {} },
      cds_config: { ads: {} },
    },
    static_resources: { listeners, clusters: [staticCluster('xds', server), ...clusters] },
  };
}

module.exports = { TCP_PROXY, adsBootstrap, chain, proxyListener, staticCluster };
