'use strict';

// A client with a sidecar's bootstrap, the Listeners that a sidecar is sent, and callers of its ports.

const { once } = require('node:events');
const http = require('node:http');
const net = require('node:net');
const tls = require('node:tls');
const { ListenerType, XdsClient, serve } = require('xds-mesh');
const { ControlPlane, ManualClock, listener } = require('xds-mesh/testing');
const { ca, inline, typed } = require('../security/support');
const { until } = require('./caller');
const { apiSource, managementClusters, inline: bare } = require('./envoy');

const named = (name, type, fields) => ({ name, typed_config: typed(type, fields) });
const listenerFilter = (name, message) => (fields, filter_disabled) => ({
  ...named(name, `filters.listener.${name}.v3.${message}`, fields),
  filter_disabled,
});
const tlsInspector = listenerFilter('tls_inspector', 'TlsInspector');
const httpInspector = listenerFilter('http_inspector', 'HttpInspector');
const proxyProtocol = listenerFilter('proxy_protocol', 'ProxyProtocol');
const originalDst = listenerFilter('original_dst', 'OriginalDst');

const tcpProxy = fields =>
  named('tcp', 'filters.network.tcp_proxy.v3.TcpProxy', { cluster: 'app', ...fields });
const networkRbac = fields => named('rbac', 'filters.network.rbac.v3.RBAC', fields);
const allowing = principal => ({
  rules: { policies: { allowed: { permissions: [{ any: true }], principals: [principal] } } },
});

/** A connection manager whose one route gives the application each request, marked with `x-chain`. */
function manager(mark = 'http', { filters = [], routes, ...fields } = {}) {
  const request_headers_to_add = [{ header: { key: 'x-chain', value: mark } }];
  const all = routes ?? [{ match: { prefix: '/' }, route: { cluster: 'app' } }];
  return named('http', 'filters.network.http_connection_manager.v3.HttpConnectionManager', {
    stat_prefix: 'in',
    route_config: {
      virtual_hosts: [{ name: 'app', domains: ['*'], routes: all, request_headers_to_add }],
    },
    http_filters: [...filters, named('router', 'filters.http.router.v3.Router')],
    ...fields,
  });
}

const own = ca.issue({ uri: ['spiffe://shop/app'] });

/** A chain's `transport_socket`, which by default requires a certificate from `ca`. */
function downstreamTls({ alpn, mutual = true } = {}) {
  return named('tls', 'transport_sockets.tls.v3.DownstreamTlsContext', {
    require_client_certificate: mutual,
    common_tls_context: {
      tls_certificates: [{ certificate_chain: inline(own.cert), private_key: inline(own.key) }],
      validation_context: mutual ? { trusted_ca: inline(ca.cert) } : undefined,
      alpn_protocols: alpn,
    },
  });
}

const inboundListener = (name, port_value, fields, address = '0.0.0.0') =>
  listener(name, {
    api_listener: undefined,
    address: { socket_address: { address, port_value } },
    traffic_direction: 'INBOUND',
    ...fields,
  });

/** Node's TLS options for a caller with the SPIFFE ID `spiffe://shop/NAME`, or with no certificate. */
const callerTls = (name, options) => ({
  ca: ca.cert,
  checkServerIdentity() {},
  ...(name && ca.issue({ uri: [`spiffe://shop/${name}`] })),
  ...options,
});

const echoRequest = (req, res) => res.end(JSON.stringify({ url: req.url, headers: req.headers }));

/**
 * Serves `server` on a free port of loopback. `push(fields)` sends that port's Listener, and
 * `open({ tls, prefix, localAddress })` makes a connection, on which `prefix` is sent before any TLS.
 */
async function startSidecar(t, { server, apiType = 'GRPC', manualClock, ...options } = {}) {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  const clock = manualClock ? new ManualClock() : undefined;
  const warnings = [];
  const xds = new XdsClient({
    bootstrap: {
      node: { id: 'app', cluster: 'app' },
      dynamic_resources: { ads_config: apiSource(apiType), lds_config: { ads: {} } },
      static_resources: { clusters: managementClusters(controlPlane).slice(0, 1).map(bare) },
    },
    logger: { warn: message => warnings.push(message) },
    clock,
    ...options.client,
  });
  t.teardown(() => xds.close());
  server ??= http.createServer(echoRequest);
  const served = await serve(xds, server, { host: '127.0.0.1', port: 0, ...options.serve });
  t.teardown(() => served.close({ graceMs: 0 }));
  const { port } = served;
  await until(() => controlPlane.subscriptions(ListenerType).length > 0);
  const push = fields => controlPlane.push(inboundListener('in', port, fields));

  async function open({ tls: secure, prefix, localAddress } = {}) {
    let socket = net.connect({ host: '127.0.0.1', port, localAddress, noDelay: true });
    const tcp = socket.on('error', () => {});
    t.teardown(() => tcp.destroy());
    await once(socket, 'connect');
    if (prefix) await new Promise(resolve => socket.write(prefix, resolve));
    if (secure) socket = tls.connect({ socket, ...secure }).on('error', () => {});
    return caller(socket);
  }

  /** Makes one request on a new connection. */
  const get = async (how, ...request) => (await open(how)).get(...request);
  return { controlPlane, xds, clock, warnings, served, server, port, push, open, get };
}

function caller(socket) {
  const closed = new Promise(resolve => socket.once('close', resolve));
  const agent = new http.Agent({ keepAlive: true, maxSockets: 1 });
  agent.createConnection = () => socket;
  /** Gives `{ status, headers, body, seen }`, where `seen` is the request at the application. */
  const get = (path = '/', headers = {}) =>
    new Promise(resolve => {
      if (socket.destroyed) return resolve({ status: 'closed' });
      const request = http.get({ agent, path, headers: { host: 'app', ...headers } }, async res => {
        const body = Buffer.concat(await res.toArray()).toString();
        const seen = body.startsWith('{"url"') ? JSON.parse(body) : undefined;
        const chain = seen?.headers['x-chain'];
        resolve({ status: res.statusCode, headers: res.headers, body, seen, chain });
      });
      request.on('error', () => resolve({ status: 'closed' }));
    });
  /** Writes bytes, and gives the next that come, or "closed". */
  const say = bytes => {
    const answer = new Promise(resolve => socket.once('data', data => resolve(String(data))));
    if (bytes) socket.write(bytes);
    return Promise.race([answer, closed.then(() => 'closed')]);
  };
  return { socket, closed, get, say };
}

module.exports = {
  allowing,
  callerTls,
  downstreamTls,
  echoRequest,
  httpInspector,
  inboundListener,
  manager,
  named,
  networkRbac,
  originalDst,
  proxyProtocol,
  startSidecar,
  tcpProxy,
  tlsInspector,
};
