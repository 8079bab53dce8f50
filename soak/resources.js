'use strict';

// What the control plane serves. A service is `{ protocol, main, canary }`, and each of its two
// routes leads to a pool, `{ name, policy, backends }`.
const { cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');
const { typed, upstreamTls } = require('../test/interop/security/shapes');
const { CLIENT, spiffe } = require('./identity');

const HTTP2 = {
  'envoy.extensions.upstreams.http.v3.HttpProtocolOptions': typed(
    'extensions.upstreams.http.v3.HttpProtocolOptions',
    { explicit_http_config: { http2_protocol_options: {} } },
  ),
};

const matching = matcher => ({ prefix: '', headers: [{ name: 'x-route', string_match: matcher }] });

/** The HTTP/2 service has its certificates by SDS, and the others from files. */
function clusterOf(protocol, { name, policy }, overrides) {
  const isHttp2 = protocol === 'http2';
  return cluster(name, {
    lb_policy: policy,
    lrs_server: { self: {} },
    transport_socket: upstreamTls({
      identity: CLIENT,
      sans: [{ exact: spiffe(protocol) }],
      sds: isHttp2 ? { ads: {} } : undefined,
    }),
    typed_extension_protocol_options: isHttp2 ? HTTP2 : undefined,
    ...overrides,
  });
}

function resourcesOf({ protocol, main, canary }, pools) {
  const match = matching({ exact: 'canary' });
  return [
    listener(protocol),
    routes(protocol, [route(canary.name, { match }), route(main.name)]),
    ...pools.flatMap(pool => [clusterOf(protocol, pool), endpoints(pool.name, pool.backends)]),
  ];
}

const ROUTER = {
  name: 'router',
  typed_config: { '@type': 'type.googleapis.com/envoy.extensions.filters.http.router.v3.Router' },
};

/** By type. Each would send the main route's calls to the canary, if any of it were applied. */
const BAD_UPDATES = {
  Listener: ({ protocol, canary }) =>
    listener(protocol, {
      routes: routes(protocol, canary.name),
      connectionManager: { http_filters: [ROUTER, ROUTER] },
    }),
  RouteConfiguration: ({ protocol, main, canary }) =>
    routes(protocol, [
      route(canary.name),
      route(main.name, { match: matching({ safe_regex: { regex: '(' } }) }),
    ]),
  Cluster: ({ protocol, main, canary }) =>
    clusterOf(protocol, main, {
      eds_cluster_config: { eds_config: { ads: {} }, service_name: canary.name },
      outlier_detection: { max_ejection_percent: 101 },
    }),
  ClusterLoadAssignment: ({ main, canary }) =>
    endpoints(main.name, [...canary.backends, ...canary.backends]),
};

module.exports = { BAD_UPDATES, resourcesOf };
