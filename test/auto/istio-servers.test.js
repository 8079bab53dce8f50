'use strict';

// This process is an Istio pod at 127.0.0.2, with no sidecar. Its callers dial loopback, which stays
// outside the mesh on the way out.

const { once } = require('node:events');
const http = require('node:http');
const http2 = require('node:http2');
const https = require('node:https');
const net = require('node:net');
const { text } = require('node:stream/consumers');
const tls = require('node:tls');
const t = require('tap');
const { getPeerIdentity } = require('xds-mesh');
const { cluster, endpoints } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { request } = require('../support/gateway');
const { createPod, startIstiod } = require('../support/istiod');
const { freePort, serverTls } = require('../support/pod');
const { scratch } = require('../support/scratch');
const sidecar = require('../support/sidecar');

const POD = '127.0.0.2';
const UNLIMITED = 2 ** 32 - 1;
const { allowing, callerTls, downstreamTls, manager, named, networkRbac, tcpProxy } = sidecar;
const web = allowing({ authenticated: { principal_name: { exact: 'spiffe://shop/web' } } });

let controlPlane;
/** The pod's annotation keeps it outside the mesh. */
let excluded;
const cleanups = [];
t.before(async () => {
  const suite = { teardown: cleanup => cleanups.push(cleanup) };
  const istiod = await startIstiod(suite);
  ({ controlPlane } = istiod);
  excluded = await freePort();
  const annotations = { 'traffic.sidecar.istio.io/excludeInboundPorts': `${excluded}` };
  const { env } = createPod(suite, istiod, { annotations, env: { INSTANCE_IP: POD } });
  Object.assign(process.env, env);
  require('xds-mesh/auto');
});
t.teardown(() => Promise.all(cleanups.map(cleanup => cleanup())));

/** Sends one port's chain and its Cluster. `to` is a Sidecar's `defaultEndpoint`. */
async function configure(port, { limits, to, isTcp, chain, settings, fields } = {}) {
  const name = `inbound|${port}||`;
  const thresholds = ['connections', 'pending_requests', 'requests'].map(limit => [
    `max_${limit}`,
    limits?.[limit] ?? UNLIMITED,
  ]);
  const address = to?.path ? { pipe: to } : { socket_address: { address: '127.0.0.1', ...to } };
  const lb_endpoints = [{ endpoint: { address } }];
  const where = to
    ? { type: 'STATIC', load_assignment: { cluster_name: name, endpoints: [{ lb_endpoints }] } }
    : {
        type: 'ORIGINAL_DST',
        lb_policy: 'CLUSTER_PROVIDED',
        upstream_bind_config: { source_address: { address: '127.0.0.6', port_value: 0 } },
      };
  const circuit_breakers = { thresholds: [Object.fromEntries(thresholds)] };
  const decorator = { operation: `web:${port}/*` };
  const routes = [{ match: { prefix: '/' }, route: { cluster: name, timeout: '0s' }, decorator }];
  const rbac = named('rbac', 'filters.http.rbac.v3.RBAC', web);
  const filters = isTcp
    ? [networkRbac(web), tcpProxy({ cluster: name })]
    : [manager('in', { routes, filters: [rbac], tracing: {}, ...settings })];
  const transport_socket = downstreamTls({ alpn: ['istio-peer-exchange', 'h2', 'http/1.1'] });
  await controlPlane.push(
    cluster(name, { eds_cluster_config: undefined, circuit_breakers, ...where }),
  );
  await controlPlane.push(
    sidecar.inboundListener('virtualInbound', 15006, {
      listener_filters: [sidecar.originalDst(), sidecar.tlsInspector()],
      filter_chains: [
        { filter_chain_match: { destination_port: port }, transport_socket, filters, ...chain },
      ],
      ...fields,
    }),
  );
}

async function listening(t, server, ...args) {
  t.teardown(() => void server.close());
  await once(server.listen(...args), 'listening');
  return server.address().port;
}

function describe({ socket, headers }, response) {
  const { remoteAddress, localPort, encrypted } = socket;
  response.setHeader('content-type', 'application/json');
  response.end(JSON.stringify({ remoteAddress, localPort, encrypted, headers }));
}

const CALLERS = { web: callerTls('web'), ads: callerTls('ads') };
const closed = () => ({ status: 'closed' });
const ask = (port, path = '/', { as = 'web', ...init } = {}) =>
  request(port, path, {
    host: POD,
    transport: https,
    ...(!init.agent && CALLERS[as]),
    ...init,
  }).catch(closed);
const askPlainly = (port, host, init) => request(port, '/', { host, ...init }).catch(closed);

/** Gives a server a plaintext caller whose socket shows addresses that loopback cannot have. */
async function askFrom(t, server, remoteAddress, localAddress) {
  const front = net.createServer(socket => {
    const ends = { remoteAddress, localAddress, localPort: server.address().port };
    for (const [name, value] of Object.entries(ends)) {
      Object.defineProperty(socket, name, { value, configurable: true });
    }
    server.emit('connection', socket);
  });
  return askPlainly(await listening(t, front, 0, '127.0.0.1'), '127.0.0.1');
}

async function askOverHttp2(t, port, path = '/', as = 'web') {
  const session = http2.connect(`https://${POD}:${port}`, CALLERS[as]);
  t.teardown(() => session.destroy());
  const stream = session.request({ ':path': path });
  const [headers] = await once(stream, 'response');
  return { status: headers[':status'], headers, body: await text(stream) };
}

t.test("the pod's own callers on loopback are not judged, and wait for nothing", async t => {
  const port = await listening(t, http.createServer(describe), 0, '0.0.0.0');
  t.match(await askPlainly(port, '127.0.0.1'), { seen: { remoteAddress: '127.0.0.1' } });
  await configure(port);
  t.equal((await askPlainly(port, '127.0.0.1')).status, 200);
  t.equal((await askPlainly(port, POD)).status, 'closed');
  t.equal((await askPlainly(port, '127.0.0.1', { localAddress: POD })).status, 'closed');
  t.equal((await ask(port, '/', { as: 'ads' })).status, 403);
});

t.test("an application sees its sidecar's connection, and not the caller's", async t => {
  const port = await listening(t, http.createServer(describe), 0, '0.0.0.0');
  await configure(port);
  const { seen } = await ask(port, '/', { headers: { connection: 'keep-alive' } });
  t.match(seen, { remoteAddress: '127.0.0.6', localPort: port });
  t.same([seen.encrypted, seen.headers.connection], [undefined, undefined]);
  t.equal(JSON.parse((await askOverHttp2(t, port)).body).remoteAddress, '127.0.0.6');

  const dual = http.createServer(describe);
  await configure(await listening(t, dual, 0));
  const { address, port: both } = dual.address();
  const shown = address === '::' ? '::ffff:127.0.0.6' : '127.0.0.6';
  t.equal((await ask(both)).seen.remoteAddress, shown);
  t.equal(JSON.parse((await askOverHttp2(t, both)).body).remoteAddress, shown);

  const other = await listening(t, http2.createServer(describe), 0, '0.0.0.0');
  await configure(other);
  const { remoteAddress, encrypted } = JSON.parse((await askOverHttp2(t, other)).body);
  t.same([remoteAddress, encrypted], ['127.0.0.6', undefined]);
});

t.test("only the application's own answers have a service time", async t => {
  const port = await listening(t, http.createServer(describe), 0);
  const TIME = 'x-envoy-upstream-service-time';
  await configure(port);
  t.match((await ask(port)).headers[TIME], /^\d+$/);
  t.match((await askOverHttp2(t, port)).headers[TIME], /^\d+$/);
  t.equal((await ask(port, '/', { as: 'ads' })).headers[TIME], undefined);
});

t.test("a route's operation is named to callers that have not named one", async t => {
  const server = http.createServer(describe).on('upgrade', (_, socket) => {
    socket.end('HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: a\r\n\r\n');
  });
  const port = await listening(t, server, 0);
  const OPERATION = 'x-envoy-decorator-operation';
  await configure(port, { settings: { upgrade_configs: [{ upgrade_type: 'a' }] } });
  t.equal((await ask(port)).headers[OPERATION], `web:${port}/*`);
  t.equal((await ask(port, '/', { as: 'ads' })).headers[OPERATION], `web:${port}/*`);
  const { headers, seen } = await ask(port, '/', { headers: { [OPERATION]: 'mine' } });
  t.same([headers[OPERATION], seen.headers[OPERATION]], [undefined, undefined]);

  const offer = { connection: 'upgrade', upgrade: 'a' };
  const upgrade = https.get({ host: POD, port, headers: offer, ...callerTls('web') });
  const [response, socket] = await once(upgrade, 'upgrade');
  socket.destroy();
  t.match(response.headers, { [OPERATION]: `web:${port}/*`, date: /GMT$/ });
  const refused = await ask(port, '/', { headers: { ...offer, upgrade: 'b' } });
  t.match(refused, { status: 403, headers: { date: /GMT$/ } });
});

t.test("a connection's headers are the sidecar's, unless it is proxied as TCP", async t => {
  const agent = new https.Agent({ ...CALLERS.web, keepAlive: true });
  t.teardown(() => agent.destroy());
  const server = http.createServer(describe);
  let connections = 0;
  const port = await listening(
    t,
    server.on('connection', () => connections++),
    0,
  );
  await configure(port);
  const hops = { connection: 'x-hop', 'keep-alive': 'timeout=9', te: 'gzip' };
  const { headers, seen } = await ask(port, '/', { agent, headers: hops });
  t.same(
    Object.keys({ ...headers, ...seen.headers }).filter(name => name in hops),
    [],
  );
  t.equal((await ask(port, '/', { agent })).status, 200);
  t.equal(connections, 1);
  t.equal(JSON.parse((await askOverHttp2(t, port)).body).headers.connection, undefined);

  const other = await listening(t, http.createServer(describe), 0);
  await configure(other, { isTcp: true });
  t.equal((await ask(other, '/', { agent })).headers['keep-alive'], 'timeout=5');
});

t.test('a server that speaks only HTTP/2 answers HTTP/1 callers', async t => {
  const agent = new https.Agent({ ...CALLERS.web, keepAlive: true, maxSockets: 1 });
  t.teardown(() => agent.destroy());
  let abandoned;
  const server = http2.createServer().on('stream', (stream, { ':path': path }) => {
    stream.on('error', () => {});
    if (path === '/refused') return stream.close(http2.constants.NGHTTP2_INTERNAL_ERROR);
    if (path === '/empty') return stream.respond({ ':status': 204 });
    const who = `${getPeerIdentity(stream).spiffeId} ${stream.session.socket.remoteAddress}`;
    stream.respond({ ':status': 200, 'x-who': who, 'set-cookie': ['a=1', 'b=2'] });
    if (path === '/cut') return stream.write('half', () => stream.session.destroy());
    if (path === '/endless') return void ((abandoned = once(stream, 'close')), stream.write('a'));
    stream.pipe(stream);
  });
  const port = await listening(t, server, 0, '0.0.0.0');
  await configure(port);
  const body = 'x'.repeat(1_000_000);
  const echo = await ask(port, '/', { agent, method: 'POST', body });
  t.ok(echo.body === body);
  t.match(echo.headers, { 'x-who': 'spiffe://shop/web 127.0.0.6', 'set-cookie': ['a=1', 'b=2'] });
  t.equal((await ask(port, '/empty', { agent })).status, 204);
  t.equal((await ask(port, '/', { as: 'ads' })).status, 403);
  t.equal((await ask(port, '/refused', { agent })).status, 'closed');
  t.equal((await ask(port, '/cut', { agent })).status, 'closed', 'half never looks whole');

  const endless = https.get({ host: POD, port, path: '/endless', ...callerTls('web') });
  await once(
    endless.on('error', () => {}),
    'response',
  );
  endless.destroy();
  await t.resolves(abandoned, 'the stream ends when its caller goes');
});

t.test("a check by HTTP has the marks of the sidecar's router", async t => {
  const checks = [];
  const service = http.createServer((request, response) => {
    checks.push(request.headers);
    response.writeHead(403).end();
  });
  const backend = `127.0.0.1:${await listening(t, service, 0, '127.0.0.1')}`;
  const port = await listening(t, http.createServer(describe), 0);
  const server_uri = { uri: 'http://authz', cluster: 'authz', timeout: '9s' };
  const check = named('authz', 'filters.http.ext_authz.v3.ExtAuthz', {
    http_service: { server_uri },
  });
  await controlPlane.push(cluster('authz'), endpoints('authz', [backend]));
  await configure(port, { settings: { filters: [check] } });
  t.match(await ask(port), { status: 403, headers: { 'x-envoy-upstream-service-time': /^\d+$/ } });
  t.match(checks, [{ 'x-envoy-internal': 'true', 'x-envoy-expected-rq-timeout-ms': '9000' }]);
});

t.test("requests wait, and then overflow, at the limits of the port's Cluster", async t => {
  const held = [];
  const server = http.createServer((_, response) => held.push(response));
  const port = await listening(t, server, 0);
  await configure(port, { limits: { connections: 1, pending_requests: 1 } });
  const first = ask(port);
  await until(() => held.length === 1);
  const others = [ask(port), ask(port)];
  t.match(await Promise.race(others), {
    status: 503,
    headers: { 'x-envoy-overloaded': 'true' },
    body: /reset reason: overflow$/,
  });
  t.equal(held.length, 1);
  held[0].end();
  await until(() => held.length === 2);
  held[1].end();
  const statuses = (await Promise.all([first, ...others])).map(({ status }) => status);
  t.same(statuses.sort(), [200, 200, 503]);

  await configure(port, { limits: { requests: 1 } });
  const next = ask(port);
  await until(() => held.length === 3);
  t.equal((await ask(port)).status, 503);
  held[2].end();
  t.equal((await next).status, 200);
});

t.test('a TCP port takes only so many connections, and never agrees to peer exchange', async t => {
  const server = net.createServer(socket => socket.on('error', () => {}).write('hello'));
  const port = await listening(t, server, 0);
  await configure(port, { isTcp: true, limits: { connections: 1 } });
  const greeting = async () => {
    const ALPNProtocols = ['istio-peer-exchange', 'istio'];
    const socket = tls.connect(port, POD, callerTls('web', { ALPNProtocols }));
    t.teardown(() => socket.destroy());
    const said = await new Promise(resolve =>
      socket
        .on('data', resolve)
        .on('close', resolve)
        .on('error', () => {}),
    );
    return { socket, said: Buffer.isBuffer(said) ? String(said) : 'closed' };
  };
  const first = await greeting();
  t.same([first.said, first.socket.alpnProtocol], ['hello', false]);
  t.equal((await greeting()).said, 'closed');
  first.socket.destroy();
  await until(async () => (await greeting()).said === 'hello');
});

t.test("a rule on SNI holds for the application's own TLS", async t => {
  const port = await listening(t, https.createServer(serverTls('app'), describe), 0);
  const permissions = [{ requested_server_name: { exact: 'admin.shop' } }];
  const policies = { admin: { permissions, principals: [{ any: true }] } };
  const filters = [networkRbac({ rules: { action: 'DENY', policies } }), tcpProxy()];
  await configure(port, { chain: { transport_socket: undefined, filters } });
  t.match(await ask(port, '/', { servername: 'www.shop' }), { seen: { encrypted: true } });
  t.equal((await ask(port, '/', { servername: 'admin.shop' })).status, 'closed');
});

t.test(
  'a caller that speaks HTTP/1.0 is told to upgrade, and its connection is closed',
  async t => {
    const port = await listening(t, http.createServer(describe), 0);
    await configure(port);
    const socket = tls.connect(port, POD, callerTls('web'));
    socket.write('GET / HTTP/1.0\r\nhost: web\r\nconnection: keep-alive\r\n\r\n');
    t.match(await text(socket), /^HTTP\/1.1 426 .*connection: close/is);
  },
);

t.test('a pod with both families of addresses is served', async t => {
  const port = await listening(t, http.createServer(describe), 0);
  const address = { socket_address: { address: '::', port_value: 15006 } };
  await configure(port, { fields: { additional_addresses: [{ address }] } });
  t.equal((await ask(port)).status, 200);
});

t.test("a Sidecar's defaultEndpoint leads a port to a server elsewhere", async t => {
  const path = scratch(t)('app.sock');
  for (const [where, samePort] of [
    [[0, '127.0.0.1'], true],
    [[0, '127.0.0.1'], false],
    [[0], false],
    [[path], false],
  ]) {
    const server = http.createServer(describe);
    const own = await listening(t, server, ...where);
    const port = samePort ? own : await freePort();
    t.equal((await ask(port)).status, 'closed');
    await configure(port, { to: own ? { port_value: own } : { path } });
    await until(async () => (await ask(port)).status === 200);
    if (own) t.match((await ask(port)).seen, { remoteAddress: /127.0.0.1$/, localPort: own });
    t.equal((await ask(port, '/', { as: 'ads' })).status, 403);
    t.equal((await askPlainly(port, POD)).status, 'closed');
    t.equal((await askPlainly(own, '127.0.0.1', own ? {} : { socketPath: path })).status, 200);

    if (samePort) await configure(port);
    else await once(server.close(), 'close');
    await until(async () => (await ask(port)).status === 'closed');
  }
});

t.test('a server gets no caller that its Cluster sends to another', async t => {
  const port = await listening(t, http.createServer(describe), 0);
  await configure(port, { to: { port_value: port } });
  t.equal((await ask(port)).status, 200);
  await configure(port, { to: { port_value: 1 } });
  t.equal((await ask(port)).status, 'closed');
});

t.test('only a caller from 127.0.0.1 or ::1 is spared, in any spelling', async t => {
  const server = http.createServer(describe);
  await configure(await listening(t, server, 0));
  for (const [from, to, seen] of [
    ['::1', '::1', '::1'],
    ['::ffff:127.0.0.1', '::ffff:127.0.0.1', '::ffff:127.0.0.1'],
    ['127.0.0.1', '192.0.2.1', '192.0.2.1'],
    ['192.0.2.1', '192.0.2.1', undefined],
    ['192.0.2.9', '127.0.0.1', undefined],
    ['127.0.0.6', '192.0.2.1', undefined],
  ]) {
    const answer = await askFrom(t, server, from, to);
    if (seen) t.match(answer.seen.remoteAddress, seen, `${from} to ${to}`);
    else t.equal(answer.status, 'closed', `${from} to ${to}`);
  }
});

t.test("an endpoint on an excluded port sees its direct callers' own addresses", async t => {
  const server = http.createServer(describe);
  await listening(t, server, excluded, '0.0.0.0');
  const port = await freePort();
  await configure(port, { to: { port_value: excluded } });
  await until(async () => (await ask(port)).status === 200);
  t.match(await askFrom(t, server, '192.0.2.9', '192.0.2.1'), {
    seen: { remoteAddress: '192.0.2.9' },
  });
});

t.test('an excluded port is not opened for a defaultEndpoint', async t => {
  for (const host of ['127.0.0.1', '0.0.0.0']) {
    const own = await listening(t, http.createServer(describe), 0, host);
    await configure(excluded, { to: { port_value: own } });
    t.equal((await ask(excluded)).status, 'closed', host);
  }
});

t.test("a server's close waits for the requests that came by a Sidecar's port", async t => {
  for (const host of ['127.0.0.1', '0.0.0.0']) {
    let held;
    const server = http.createServer(({ url }, response) =>
      url === '/held' ? (held = response) : response.end(),
    );
    server.keepAliveTimeout = 0;
    const own = await listening(t, server, 0, host);
    // This connection is idle from before the Sidecar is known, and must not hold up the close.
    const agent = new http.Agent({ keepAlive: true });
    t.teardown(() => agent.destroy());
    await askPlainly(own, '127.0.0.1', { agent });
    const port = await freePort();
    await configure(port, { to: { port_value: own } });
    await until(async () => (await ask(port)).status === 200);
    const answer = ask(port, '/held');
    await until(() => held);
    if (host === '0.0.0.0') agent.destroy();
    let isClosed = false;
    server.close(() => (isClosed = true));
    t.equal((await ask(port)).status, 'closed');
    await configure(port);
    t.notOk(isClosed, host);
    held.end();
    t.equal((await answer).status, 200);
    await until(() => isClosed, 'the close');
  }
});

t.test('an HTTP/1 caller that an HTTP/2 server throws at lets nobody else in', async t => {
  const server = http2.createServer(describe);
  const port = await listening(t, server, 0, '0.0.0.0');
  await configure(port);
  const addresses = [];
  server.prependOnceListener('connection', socket => {
    addresses.push(socket.remoteAddress);
    throw new Error('not now');
  });
  t.equal((await ask(port)).status, 'closed');
  t.same(addresses, ['127.0.0.6']);
  t.equal((await askOverHttp2(t, port, '/', 'ads')).status, 403);
});
