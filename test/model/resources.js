// The few resources that sequences are made of. Each is told by a label, which is all that the model
// knows of it: `build` turns a label into bytes, and `read` turns the client's value back into it.
const xds = require('xds-mesh');
const { cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');
const { encodeAny } = require('../../dist/wire/json');

const INVALID = 'invalid';

const toRoutes = (name, label) =>
  routes(
    name,
    label.split('+').map(to => route(to, { match: { prefix: `/${to}` } })),
  );
const readHost = host => host.routes.map(({ action }) => action.clusters[0].name).join('+');

const KINDS = {
  // The name of its routes, or the clusters of inline ones.
  listener: {
    type: xds.ListenerType,
    names: ['l0', 'l1'],
    labels: ['r0', 'r1', 'r0', 'r1', 'c0', 'c1+c2'],
    valid: (name, label) =>
      listener(name, { routes: label.startsWith('r') ? label : toRoutes(name, label) }),
    invalid: name => listener(name, { connectionManager: { rds: undefined } }),
    read: ({ http }) =>
      http.routes.virtualHosts ? readHost(http.routes.virtualHosts[0]) : http.routes,
  },
  // Its clusters.
  routes: {
    type: xds.RouteConfigurationType,
    names: ['r0', 'r1'],
    labels: ['c0', 'c1', 'c2', 'c0+c1', 'c1+c2'],
    valid: toRoutes,
    invalid: name => routes(name, [route('c0', { match: {} })]),
    read: ({ virtualHosts }) => readHost(virtualHosts[0]),
  },
  // The name of its endpoints, and its limit on requests.
  cluster: {
    type: xds.ClusterType,
    names: ['c0', 'c1', 'c2'],
    labels: ['e0/1', 'e0/2', 'e1/1', 'e1/2', 'e2/1'],
    valid(name, label) {
      const [service_name, limit] = label.split('/');
      const eds_cluster_config = { eds_config: { ads: {} }, service_name };
      const circuit_breakers = { thresholds: [{ max_requests: Number(limit) }] };
      return cluster(name, { eds_cluster_config, circuit_breakers });
    },
    invalid: name => cluster(name, { eds_cluster_config: {} }),
    read: ({ discovery, maxRequests }) => `${discovery.name}/${maxRequests}`,
  },
  // Its one address, which nothing dials.
  endpoints: {
    type: xds.EndpointsType,
    names: ['e0', 'e1', 'e2'],
    labels: ['127.0.0.1:1', '127.0.0.1:2', '127.0.0.1:3'],
    valid: (name, label) => endpoints(name, [label]),
    invalid: name => endpoints(name, ['127.0.0.1:1', '127.0.0.1:1']),
    read: ({ priorities }) => priorities[0][0].endpoints[0].address,
  },
};

const NAMES = Object.values(KINDS).flatMap(({ names }) => names);
const kindOf = name => ({ l: 'listener', r: 'routes', c: 'cluster', e: 'endpoints' })[name[0]];

/** The kinds that have a wildcard, and whose State-of-the-World responses list every resource. */
const isListed = kind => kind === 'listener' || kind === 'cluster';

const built = new Map();

function build(name, label) {
  const key = `${name} ${label}`;
  if (!built.has(key)) {
    const { valid, invalid } = KINDS[kindOf(name)];
    built.set(key, encodeAny(label === INVALID ? invalid(name) : valid(name, label)).bytes);
  }
  return built.get(key);
}

module.exports = { INVALID, KINDS, NAMES, build, isListed, kindOf, readHost };
