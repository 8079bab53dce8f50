'use strict';

// grpc-js channels under `auto`. A call that our resolver routes has its endpoint for a peer, and one
// that meets the socket does not. 233.252.0.0/24 is for multicast, so TCP that escapes sends nothing.

const http = require('node:http');
const net = require('node:net');
const path = require('node:path');
const { buildSync } = require('esbuild');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { ControlPlane, route, routes, service } = require('xds-mesh/testing');
const { ca } = require('../security/support');
const { startBackend, startBackends } = require('../support/backend');
const { until } = require('../support/caller');
const { staticCluster } = require('../support/envoy');
const { serve } = require('../support/http-upstream');
const L = require('../support/linkerd');
const outbound = require('../support/outbound');
const { launch } = require('../support/pod');

const { httpListener, originalDstCluster, tcpListener, virtualOutbound } = outbound;
const CALLER = require.resolve('./fixtures/grpc-caller');
const TEST_HOSTS = JSON.stringify({
  orders: '233.252.0.1',
  vault: '233.252.0.2',
  'outside.example': '233.252.0.9',
  'near.example': '127.0.0.1',
});

/** `call(target, how)` has the program make a call, and `exit()` ends its input. */
function startCaller(t, env, program = CALLER) {
  const command = [process.execPath, '-r', 'xds-mesh/auto', program];
  const run = launch(t, command, { env: { TEST_HOSTS, ...env } });
  return {
    call: (target, how) =>
      run.line(run.child.stdin.write(`${JSON.stringify({ target, ...how })}\n`)),
    exit: () => (run.child.stdin.end(), run.ended),
  };
}

async function startControlPlane(t) {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  return controlPlane;
}

/** A sidecar's configuration, where `orders:7070` is HTTP and `vault:8200` is TCP. */
async function startSidecarMesh(t, vaultOptions) {
  const orders = await startBackend(t, 'orders');
  const vault = await startBackend(t, 'vault', vaultOptions);
  const controlPlane = await startControlPlane(t);
  await controlPlane.replace(
    originalDstCluster('passthrough'),
    staticCluster('orders', [orders.address]),
    staticCluster('vault', [vault.address]),
    httpListener('0.0.0.0', 7070, { orders: ['orders', 'orders.shop'] }),
    tcpListener('233.252.0.2', 8200, 'vault'),
    virtualOutbound(),
  );
  const env = { GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.envoyBootstrap()) };
  return { orders, vault, controlPlane, env };
}

/** It leads every tunnel to `backend`, and lists the hosts that it is `asked` for. */
async function startProxy(t, backend) {
  const asked = [];
  const server = http.createServer().on('connect', ({ url }, socket) => {
    asked.push(url);
    const upstream = net.connect(backend.port, backend.host).on('error', () => socket.destroy());
    socket.on('error', () => upstream.destroy()).write('HTTP/1.1 200 OK\r\n\r\n');
    socket.pipe(upstream).pipe(socket);
  });
  return { asked, url: `http://${(await serve(t, server)).address}` };
}

t.test("with a sidecar's configuration, each channel takes the way that suits it", async t => {
  const { orders, vault, env } = await startSidecarMesh(t);
  const near = await startBackend(t, 'near');
  const { call, exit } = startCaller(t, env);
  const resolved = { name: 'orders', peer: orders.address };

  t.match(await call('orders:7070'), { ...resolved, target: 'dns:orders:7070' });
  t.equal(orders.lastCall.authority, 'orders:7070');
  t.match(await call('dns:///orders.shop:7070'), resolved, 'a name that only the routes know');
  t.match(await call('xds:///orders:7070'), resolved, 'xds: needs no register()');
  const options = { 'grpc.default_authority': 'orders' };
  t.match(await call('233.252.0.1:7070', { options }), resolved, 'the authority picks the host');
  t.match(await call('orders:7070', { token: 'secret' }), resolved);
  t.equal(orders.lastCall.metadata.authorization, 'secret', 'call credentials go as before');

  const tcp = await call('vault:8200');
  t.ok(tcp.name === 'vault' && tcp.peer !== vault.address, 'a TCP chain gets the connection');
  t.match(await call(`near.example:${near.port}`), { name: 'near', peer: near.address });
  t.match(await call(near.address), { name: 'near', peer: near.address });
  t.equal(await exit(), 0, 'idle channels let the process exit');
});

t.test("a channel's own retry policy still applies", async t => {
  const { orders, env } = await startSidecarMesh(t);
  const retryPolicy = {
    ...{ maxAttempts: 2, retryableStatusCodes: ['ABORTED'] },
    ...{ initialBackoff: '0.01s', maxBackoff: '0.01s', backoffMultiplier: 1 },
  };
  const config = { methodConfig: [{ name: [{}], retryPolicy }] };
  const options = { 'grpc.service_config': JSON.stringify(config) };
  orders.failWith(grpc.status.ABORTED, { times: 1 });
  const { call, exit } = startCaller(t, env);
  t.match(await call('orders:7070', { options }), { name: 'orders' });
  t.equal(orders.calls.length, 2);
  t.equal(await exit(), 0, 'an idle session lets the process exit');
});

t.test("a node:http2 stream with no route fails alone, with the mesh's cause", async t => {
  const { controlPlane, env } = await startSidecarMesh(t);
  const match = { prefix: '/test.Service/' };
  await controlPlane.push(routes('0.0.0.0:7070:routes', [route('orders', { match })]));
  const program = `
    const session = require('node:http2').connect('http://orders:7070');
    const call = { ':method': 'POST', ':path': '/test.Service/Call', 'content-type': 'application/grpc' };
    session.request().on('error', ({ code, cause }) => {
      session.request(call).end(Buffer.alloc(5)).resume().on('trailers', trailers => {
        console.log(JSON.stringify([code, cause.name, cause.code, trailers['grpc-status']]));
        session.close();
      });
    });`;
  const command = [process.execPath, '-r', 'xds-mesh/auto', '-e', program];
  const run = launch(t, command, { env: { TEST_HOSTS, ...env } });
  t.same(await run.line(), ['ECONNREFUSED', 'XdsError', 'NO_ROUTE', '0']);
  t.equal(await run.ended, 0);
});

t.test('a bundled grpc-js is routed too', async t => {
  const { orders, env } = await startSidecarMesh(t);
  const outfile = path.join(t.testdir(), 'bundle.js');
  buildSync({ entryPoints: [CALLER], bundle: true, platform: 'node', outfile });
  const { call, exit } = startCaller(t, env, outfile);
  for (const target of ['orders:7070', 'orders.shop:7070']) {
    t.match(await call(target), { name: 'orders' });
    t.equal(orders.lastCall.authority, target);
  }
  t.equal(await exit(), 0);
});

t.test("only hosts outside the mesh go through the environment's proxy", async t => {
  const { cert, key } = ca.issue({ dns: ['vault'] });
  const pair = { cert_chain: Buffer.from(cert), private_key: Buffer.from(key) };
  const credentials = grpc.ServerCredentials.createSsl(null, [pair]);
  const { env, controlPlane } = await startSidecarMesh(t, { credentials });
  const [outside, late] = await startBackends(t, 'outside', 'late');
  const proxy = await startProxy(t, outside);
  const variables = { http_proxy: proxy.url, XDS_MESH_EXCLUDE_HOSTS: 'orders.shop' };
  const { call, exit } = startCaller(t, { ...env, ...variables });

  t.match(await call('orders:7070'), { name: 'orders' });
  t.match(await call('vault:8200', { roots: ca.cert }), { name: 'vault' }, 'with its own TLS');
  t.match(await call('outside.example:9000'), { name: 'outside' });
  t.equal(outside.lastCall.authority, 'outside.example:9000');
  t.match(await call('orders.shop:7070'), { name: 'outside' }, 'a host that is excluded');
  t.same(proxy.asked, ['outside.example:9000', 'orders.shop:7070']);

  // A host that joins the mesh leaves the proxy when it next connects.
  await controlPlane.push(
    staticCluster('late', [late.address]),
    tcpListener('233.252.0.9', 9000, 'late'),
  );
  outside.dropConnections();
  await until(async () => (await call('outside.example:9000')).name === 'late');
  t.equal(await exit(), 0);
});

t.test('under a gRPC bootstrap, a channel is routed again after it has been idle', async t => {
  const orders = await startBackend(t, 'orders');
  const controlPlane = await startControlPlane(t);
  await controlPlane.push(service('orders:7070', [orders]));
  const { call } = startCaller(t, {
    GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.bootstrap()),
    XDS_MESH_INCLUDE_HOSTS: 'orders:7070',
  });
  const options = { 'grpc.client_idle_timeout_ms': 1000 };
  const resolved = { name: 'orders', peer: orders.address };
  t.match(await call('orders:7070', { options }), resolved);
  t.match(await call('orders:7070', { options, whenIdle: true }), resolved);
});

t.test('calls wait a bounded time for the configuration, and recover when it comes', async t => {
  const orders = await startBackend(t, 'orders');
  const controlPlane = await startControlPlane(t);
  const { call } = startCaller(t, {
    GRPC_XDS_BOOTSTRAP_CONFIG: JSON.stringify(controlPlane.bootstrap()),
    XDS_MESH_WAIT_MS: '300',
  });
  t.match(await call('orders:7070'), { code: grpc.status.UNAVAILABLE, details: /orders:7070/ });
  const patient = call('orders:7070', { waitForReady: true });
  await controlPlane.push(service('orders:7070', [orders]));
  t.match(await patient, { name: 'orders', peer: orders.address });
});

t.test('under Linkerd, ordinary and linkerd: targets take the resolver', async t => {
  const name = 'orders.shop.svc.cluster.local:8080';
  const linkerd = await L.startLinkerd(t);
  const orders = await linkerd.startBackend('orders');
  linkerd.setEndpoints(name, [orders]);
  const { call } = startCaller(t, linkerd.env({ account: 'web' }));
  for (const target of [name, `linkerd:///${name}`]) {
    t.match(await call(target), { name: 'orders', peer: /^127\.0\.0\.1:/ });
    t.match(orders.lastCall, { clientId: /^web\./, authority: name });
  }
});
