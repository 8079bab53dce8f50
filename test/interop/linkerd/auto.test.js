'use strict';

const { once } = require('node:events');
const net = require('node:net');
const t = require('tap');
const { until } = require('../../support/caller');
const L = require('../../support/linkerd');
const { APP, launch } = require('../../support/pod');
const { answerAsRedis } = require('../../support/redis');
const { startGoMesh } = require('./mesh');

const [CART, ORDERS, REDIS] = ['cart', 'orders', 'redis'].map(
  name => `${name}.shop.svc.cluster.local:8080`,
);
const [WEB, CALLER] = ['web', 'caller'].map(name => L.identityOf(name));

/** Both are held at once, so that they differ. */
async function twoFreePorts() {
  const probes = [0, 1].map(() => net.createServer().listen(0));
  await Promise.all(probes.map(probe => once(probe, 'listening')));
  const ports = probes.map(probe => probe.address().port);
  await Promise.all(probes.map(probe => once(probe.close(), 'close')));
  return ports;
}

t.test('an application that imports nothing of ours joins Linkerd under auto', async t => {
  const mesh = await startGoMesh(t);
  const redis = net.createServer(answerAsRedis).listen(0, '127.0.0.1');
  t.teardown(() => void redis.close());
  await once(redis, 'listening');
  await mesh.addService(CART, [await mesh.startBackend('cart')]);
  await mesh.addService(ORDERS, [await mesh.startBackend('orders')]);
  const opaque = L.opaquePolicy({ backends: L.backends(REDIS) });
  await mesh.addService(REDIS, [await mesh.addSidecar(redis.address().port)], opaque);
  const [inboundPort, tapPort] = await twoFreePorts();
  const env = {
    ...mesh.envOf('web', {
      INBOUND_LISTEN_ADDR: `0.0.0.0:${inboundPort}`,
      CONTROL_LISTEN_ADDR: `0.0.0.0:${tapPort}`,
    }),
    FETCH_URL: `http://${CART}/`,
    AXIOS_URL: 'http://cart:8080/',
    GRPC_TARGET: ORDERS,
    REDIS_ADDRESS: REDIS,
  };
  const run = launch(t, [process.execPath, '-r', 'xds-mesh/auto', APP], { env });
  const ports = await run.line();
  const policy = L.server({ authorizations: [L.authz({ identities: [CALLER] })] });
  for (const port of Object.values(ports)) await mesh.set('inbound', port, policy);
  const call = (port, more) => mesh.call({ identity: WEB, as: CALLER, port, inboundPort, ...more });
  const get = (path, more) => call(ports.http, { protocol: 'orig-proto', path, ...more });
  const callerIn = ({ body }) => JSON.parse(body)['l5d-client-id'];

  t.equal(callerIn(await get('/')), CALLER, 'Express knows its caller');
  t.equal(callerIn(await call(ports.grpc, { protocol: 'grpc' })), CALLER, 'so does grpc-js');

  const answers = { '/fetch': 'cart', '/axios': 'cart', '/grpc': 'orders', '/redis': 'hello' };
  for (const [path, body] of Object.entries(answers)) t.has(await get(path), { status: 200, body });
  t.match(
    mesh.seen.call,
    [1, 1, 2].map(version => ({ clientId: WEB, version })),
    'the pods know the application',
  );
  t.match(mesh.seen.connection, [{ clientId: WEB, header: { protocol: 0 } }]);
  t.same(mesh.seen.refusal, []);

  await mesh.tap(tapPort, WEB, { limit: 1, match: { http: { path: { exact: '/' } } } });
  await get('/');
  await until(() => mesh.seen['tap-end'].length > 0);
  t.match(mesh.seen.tap[0].tapped, { sourceMeta: { labels: { client_id: CALLER } } });
  const guarded = mesh.seen.request.filter(({ topic }) => topic === 'inbound');
  t.same(
    new Set(guarded.map(({ request }) => request.port)),
    new Set(Object.values(ports)),
    "only the application's own ports have a policy",
  );
  t.equal(run.stderr, '');

  // Every caller here is on loopback, which a policy always allows, but one with no route is refused.
  const routes = [{ rules: [{ matches: [{ path: { exact: '/elsewhere' } }] }] }];
  for (const port of Object.values(ports)) await mesh.set('inbound', port, L.server({ routes }));
  await until(async () => (await get('/')).status === 404);
  await until(async () => (await call(ports.grpc, { protocol: 'grpc' })).status === 'NotFound');
});
