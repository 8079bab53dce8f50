'use strict';

// Pieces of configuration that several tables use.
const { cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');

const TARGET = 'orders.shop.test';

const any = (type, fields) => ({ '@type': `type.googleapis.com/${type}`, ...fields });
const extension = (type, fields) => any(`envoy.extensions.${type}`, fields);
const percent = numerator => ({ numerator, denominator: 'HUNDRED' });
const socket = (address, port_value, more) => ({
  socket_address: { address, port_value, ...more },
});

const ROUTER = { name: 'router', typed_config: extension('filters.http.router.v3.Router') };
/** A filter that neither client has. */
const UNKNOWN = extension('filters.http.lua.v3.Lua', { stat_prefix: 'x' });
const fault = fields => extension('filters.http.fault.v3.HTTPFault', fields);
const abort = (grpc_status, share = 100) =>
  fault({ abort: { grpc_status, percentage: percent(share) } });
const filterConfig = fields => any('envoy.config.route.v3.FilterConfig', fields);
/** Connection manager fields: these filters by name, and then the router. */
const filters = configs => ({
  http_filters: [
    ...Object.entries(configs).map(([name, typed_config]) => ({ name, typed_config })),
    ROUTER,
  ],
});

const policy = (type, fields) => extension(`load_balancing_policies.${type}`, fields);
const policyList = (...configs) => ({
  policies: configs.map(typed_config => ({ typed_extension_config: { name: 'p', typed_config } })),
});
const policies = (...configs) => ({ load_balancing_policy: policyList(...configs) });
const ROUND_ROBIN = policy('round_robin.v3.RoundRobin');
const byLocality = (...configs) =>
  policy('wrr_locality.v3.WrrLocality', { endpoint_picking_policy: policyList(...configs) });

/** Cluster fields. */
const aggregateOf = (...clusters) => ({
  type: undefined,
  eds_cluster_config: undefined,
  cluster_type: {
    name: 'envoy.clusters.aggregate',
    typed_config: extension('clusters.aggregate.v3.ClusterConfig', { clusters }),
  },
});
const inline = (type, members) => ({
  type,
  eds_cluster_config: undefined,
  load_assignment: members && {
    cluster_name: 'inline',
    endpoints: endpoints('', members).endpoints,
  },
});

/**
 * A whole snapshot. Each backend is also a cluster of its own, by the same name. With `members`
 * there is a cluster `main` as well, which takes every call unless `routes` says otherwise.
 */
function snapshotOf(backends, config) {
  const { members, virtualHost, connectionManager, more = [] } = config;
  const table = config.routes ?? [route(members ? 'main' : 'a', { action: config.action })];
  return [
    listener(TARGET, { connectionManager }),
    routes(TARGET, table, { virtualHost, ...config.routeConfiguration }),
    Object.values(backends).map(backend => [
      cluster(backend.name),
      endpoints(backend.name, [backend]),
    ]),
    members ? [cluster('main', config.cluster), endpoints('main', members, config.endpoints)] : [],
    more,
  ];
}

module.exports = {
  ROUND_ROBIN,
  ROUTER,
  TARGET,
  UNKNOWN,
  abort,
  aggregateOf,
  any,
  byLocality,
  extension,
  fault,
  filterConfig,
  filters,
  inline,
  percent,
  policies,
  policy,
  snapshotOf,
  socket,
};
