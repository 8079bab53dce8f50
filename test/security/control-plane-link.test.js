'use strict';

const http = require('node:http');
const net = require('node:net');
const { ServerCredentials } = require('@grpc/grpc-js');
const t = require('tap');
const { ClusterType, XdsClient, register } = require('xds-mesh');
const { route, routes, service } = require('xds-mesh/testing');
const { listen } = require('../health/support');
const { listenerWith } = require('../routing/filter-configs');
const { key: descriptor, limit, rule, shared } = require('../routing/rate-limit-configs');
const { startBackend } = require('../support/backend');
const { createCaller, until } = require('../support/caller');
const { startMesh } = require('../support/mesh');
const { startRateLimiter } = require('../support/rate-limiter');
const { scratch, setEnv } = require('../support/scratch');
const { ca, inline, startTlsServer, upstreamTls } = require('./support');

const node = { id: 'a', cluster: 'b' };

const fromSource = (api_config_source, clusters = []) => ({
  node,
  dynamic_resources: { cds_config: { api_config_source } },
  static_resources: { clusters },
});

function clusterAt(address, port_value, tls) {
  const lb_endpoints = [{ endpoint: { address: { socket_address: { address, port_value } } } }];
  return {
    name: 'xds',
    type: net.isIP(address) ? 'STATIC' : 'STRICT_DNS',
    dns_lookup_family: 'V4_ONLY',
    load_assignment: { cluster_name: 'xds', endpoints: [{ lb_endpoints }] },
    transport_socket: upstreamTls(tls),
  };
}

const overGrpc = service => ({ api_type: 'GRPC', grpc_services: [service] });
const REST = { api_type: 'REST', cluster_names: ['xds'], refresh_delay: '10s' };

/** Each way to name a server, as a bootstrap. */
const WAYS = {
  envoy_grpc: (...at) =>
    fromSource(overGrpc({ envoy_grpc: { cluster_name: 'xds' } }), [clusterAt(...at)]),
  REST: (...at) => fromSource(REST, [clusterAt(...at)]),
  google_grpc: (host, port) => {
    const channel_credentials = { ssl_credentials: { root_certs: inline(ca.cert) } };
    const google_grpc = { target_uri: `${host}:${port}`, stat_prefix: 'a', channel_credentials };
    return fromSource(overGrpc({ google_grpc }));
  },
  server_uri: (host, port) => {
    const channel_creds = [{ type: 'tls', config: { ca_certificate_file: caFile } }];
    return { node, xds_servers: [{ server_uri: `${host}:${port}`, channel_creds }] };
  },
};
const caFile = scratch(t)('ca.pem', ca.cert);

/** The SNI with which a request reached `server`, or else why none did. */
async function reach(server, bootstrap) {
  const warnings = [];
  const xds = new XdsClient({ bootstrap, logger: { warn: line => warnings.push(line) } });
  xds.watch(ClusterType, 'orders').on('error', error => warnings.push(error.message));
  const isFailure = line => /unreachable|certificate/.test(line);
  await until(() => server.seen.length > 0 || warnings.some(isFailure));
  await xds.close();
  return server.seen.splice(0)[0]?.sni ?? warnings.find(isFailure);
}

for (const [way, bootstrapFor] of Object.entries(WAYS)) {
  t.test(`the control plane must have its own name, not just the mesh's CA (${way})`, async t => {
    const real = await startTlsServer(t, { dns: ['localhost'], ip: ['127.0.0.1'] });
    const workload = await startTlsServer(t, { uri: ['spiffe://shop/ads'] });
    const attempt = (server, host, tls) => reach(server, bootstrapFor(host, server.port, tls));
    t.equal(await attempt(real, '127.0.0.1'), '', 'an address is no SNI');
    t.match(await attempt(real, 'localhost'), /^(localhost)?$/);
    t.match(await attempt(workload, '127.0.0.1'), /certificate.*127\.0\.0\.1/);
    t.match(await attempt(workload, 'localhost'), /certificate.*localhost/);
    if (!['envoy_grpc', 'REST'].includes(way)) return;
    t.equal(await attempt(real, '127.0.0.1', { sni: 'localhost' }), 'localhost');
    t.match(await attempt(real, '127.0.0.1', { sni: 'xds.test' }), /expected DNS "xds.test"/);
    const trust = { match_subject_alt_names: [{ exact: 'spiffe://shop/ads' }] };
    t.equal(await attempt(workload, '127.0.0.1', { sni: 'xds.test', trust }), 'xds.test');
  });
}

t.test('a rate limit service must have its own name too', async t => {
  const { cert, key } = ca.issue({ dns: ['rls.test'] });
  const pair = { cert_chain: Buffer.from(cert), private_key: Buffer.from(key) };
  const limiter = await startRateLimiter(t, ServerCredentials.createSsl(null, [pair]));
  const virtualHost = { rate_limits: [rule(descriptor('all'))] };
  const backend = await startBackend(t, 'blue');
  for (const [sni, answer] of [['rls.test', 'blue'], ['other.test'], ['']]) {
    const { controlPlane, client } = await startMesh(t);
    await controlPlane.push(
      service('orders', [backend]),
      service('rls', [limiter], { cluster: { transport_socket: upstreamTls({ sni }) } }),
    );
    await controlPlane.push(
      listenerWith(limit(shared({ failure_mode_deny: true }))),
      routes('orders', [route('orders')], { virtualHost }),
    );
    t.equal((await client.call('orders')).name, answer, `with sni "${sni}"`);
  }
  t.equal(limiter.requests.length, 1);
});

t.test("a misspelt CA file does not leave the system's roots in its place", t => {
  const channel_creds = [{ type: 'tls', config: { ca_cert_file: caFile } }];
  const bootstrap = { xds_servers: [{ server_uri: 'localhost:1', channel_creds }] };
  t.throws(() => new XdsClient({ bootstrap }), /unknown "ca_cert_file"/);
  t.end();
});

/** A proxy that tunnels to `onward`, or with none refuses. `variable` names it until the test ends. */
async function startProxy(t, variable, onward) {
  const asked = [];
  const server = http.createServer().on('connect', ({ url }, socket) => {
    asked.push(url);
    if (!onward) return socket.end('HTTP/1.1 403 Forbidden\r\n\r\n');
    socket.write('HTTP/1.1 200 OK\r\n\r\n');
    onward.emit('connection', socket);
  });
  const { address } = await listen(t, server);
  const unset = { grpc_proxy: undefined, https_proxy: undefined, http_proxy: undefined };
  const exempt = { no_proxy: undefined, no_grpc_proxy: undefined };
  setEnv(t, { ...unset, ...exempt, [variable]: `http://user:hunter2@${address}` });
  return { address, asked };
}

for (const variable of ['grpc_proxy', 'https_proxy', 'http_proxy']) {
  t.test(`${variable} diverts neither an xds: target nor a local control plane`, async t => {
    const proxy = await startProxy(t, variable);
    const { controlPlane, xds } = await startMesh(t);
    await controlPlane.push(service('orders:80', [await startBackend(t, 'blue')]));
    register({ client: xds });
    const channelOptions = { 'grpc.enable_http_proxy': undefined };
    t.equal(await createCaller(t, 'xds:///orders:80', { channelOptions }).whoAnswers(), 'blue');
    t.strictSame(proxy.asked, []);
    await createCaller(t, 'dns:///other.test:80', { channelOptions }).failure();
    t.equal(proxy.asked[0], 'other.test:80', 'other channels are left to it');
  });
}

t.test('a remote control plane is reached through the proxy, and must still be itself', async t => {
  const server = await startTlsServer(t, { dns: ['xds.test'] });
  await startProxy(t, 'https_proxy', server.server);
  t.equal(await reach(server, WAYS.server_uri('xds.test', 443)), 'xds.test');
  t.match(await reach(server, WAYS.server_uri('other.test', 443)), /other\.test.*not in the cert/);
});

t.test('an error about a proxy names it, without its password', async t => {
  const proxy = await startProxy(t, 'https_proxy');
  const problem = await reach({ seen: [] }, WAYS.server_uri('xds.test', 443));
  t.match(problem, `the proxy opened no tunnel (through the proxy ${proxy.address},`);
  t.notMatch(problem, /hunter2|undefined/);
});
