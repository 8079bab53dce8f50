'use strict';

// The Listeners and Clusters that a sidecar is sent for the way out, shaped as Istio shapes them.

const dns = require('node:dns');
const { once } = require('node:events');
const net = require('node:net');
const { cluster, listener, route, routes } = require('xds-mesh/testing');
const { staticCluster } = require('./envoy');
const { httpInspector, manager, tcpProxy } = require('./sidecar');

const outboundListener = (address, port_value, fields, name = `${address}_${port_value}`) =>
  listener(name, {
    api_listener: undefined,
    address: { socket_address: { address, port_value } },
    traffic_direction: 'OUTBOUND',
    ...fields,
  });

const tcpChain = (to, filter_chain_match) => ({
  filter_chain_match,
  filters: [tcpProxy({ stat_prefix: to, cluster: to })],
});

const virtualOutbound = (to = 'passthrough') =>
  outboundListener(
    '0.0.0.0',
    15001,
    { use_original_dst: true, filter_chains: [tcpChain(to)] },
    'virtualOutbound',
  );

const tcpListener = (address, port, to) =>
  outboundListener(address, port, { filter_chains: [tcpChain(to)] });

/**
 * A Listener and its routes. `hosts` gives each cluster's domains, any other host goes to `otherwise`,
 * and so does whatever is not HTTP. `filters` are its HTTP filters.
 */
function httpListener(
  address,
  port,
  hosts,
  { otherwise = 'passthrough', filters, ...fields } = {},
) {
  const name = `${address}:${port}:routes`;
  const rds = { route_config_name: name, config_source: { ads: {} } };
  const chain = {
    filter_chain_match: {
      transport_protocol: 'raw_buffer',
      application_protocols: ['http/1.1', 'h2c'],
    },
    filters: [manager('out', { route_config: undefined, rds, filters })],
  };
  const virtual_hosts = [...Object.entries(hosts), [otherwise, ['*']]].map(([to, domains]) => ({
    name: to,
    domains,
    routes: [route(to, { match: { prefix: '/' } })],
  }));
  return [
    outboundListener(address, port, {
      listener_filters: [httpInspector()],
      listener_filters_timeout: '0s',
      filter_chains: [chain],
      default_filter_chain: tcpChain(otherwise),
      ...fields,
    }),
    routes(name, [], { virtual_hosts, ignore_port_in_host_matching: true }),
  ];
}

const originalDstCluster = (name, fields) =>
  cluster(name, {
    type: 'ORIGINAL_DST',
    lb_policy: 'CLUSTER_PROVIDED',
    eds_cluster_config: undefined,
    ...fields,
  });

const blackHole = () => staticCluster('blackhole', [], { load_assignment: undefined });

/** A TCP server that says its name, and then echoes. */
async function startTcpBackend(t, name, { host = '127.0.0.1', port = 0 } = {}) {
  const sockets = new Set();
  const server = net.createServer({ allowHalfOpen: true }, socket => {
    sockets.add(socket.on('error', () => {}).on('close', () => sockets.delete(socket)));
    socket.write(`${name}:`);
    socket.pipe(socket);
  });
  await once(server.listen(port, host), 'listening');
  t.teardown(() => {
    server.close();
    for (const socket of sockets) socket.destroy();
  });
  return { sockets, port: server.address().port, address: `${host}:${server.address().port}` };
}

/** Sends `text`, ends, and gives all that comes back. */
const exchange = async (socket, text = 'hi') => (await socket.end(text).toArray()).join('');

/** Has `dns.lookup` know only `records`, and gives the names that it is asked for. */
function stubDns(t, records) {
  const asked = [];
  const originals = [dns.lookup, dns.promises.lookup];
  t.teardown(() => void ([dns.lookup, dns.promises.lookup] = originals));
  const find = (host, { all } = {}) => {
    const isName = !net.isIP(host);
    if (isName) asked.push(host);
    const address = isName ? records[host] : host;
    if (!address) throw Object.assign(new Error(`ENOTFOUND ${host}`), { code: 'ENOTFOUND' });
    const found = [address].flat().map(each => ({ address: each, family: net.isIP(each) }));
    return all ? found : found[0];
  };
  dns.promises.lookup = async (host, options) => find(host, options);
  dns.lookup = (host, ...rest) => {
    const done = rest.pop();
    (async () => find(host, rest[0]))().then(
      found => done(null, ...(Array.isArray(found) ? [found] : [found.address, found.family])),
      done,
    );
  };
  // This has `util.promisify` give an object, as it does for the original.
  for (const key of Object.getOwnPropertySymbols(originals[0])) dns.lookup[key] = originals[0][key];
  return asked;
}

module.exports = {
  blackHole,
  exchange,
  httpListener,
  originalDstCluster,
  outboundListener,
  startTcpBackend,
  stubDns,
  tcpChain,
  tcpListener,
  virtualOutbound,
};
