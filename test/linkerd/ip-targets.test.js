'use strict';

const t = require('tap');
const { MeshDispatcher } = require('xds-mesh/http');
const { createCaller, until } = require('../support/caller');
const L = require('../support/linkerd');
const { ORDERS, next, startClient } = require('./client-fixture');

const TARGET = '127.0.0.1:8080';

async function start(t) {
  const started = await startClient(t);
  const dispatcher = new MeshDispatcher({ client: started.client });
  t.teardown(() => dispatcher.destroy());
  const who = async () => (await fetch(`http://${TARGET}/`, { dispatcher })).text();
  const setProfile = fields => started.linkerd.profiles.set(TARGET, L.profile(fields));
  return { ...started, who, setProfile, grpc: createCaller(t, `linkerd:///${TARGET}`) };
}

t.test("a pod's address is called as its profile's endpoint says, and follows it", async t => {
  const { linkerd, who, grpc, setProfile } = await start(t);
  const blue = await linkerd.startBackend('blue');
  setProfile({ endpoint: blue.endpoint });
  t.same([await who(), await grpc.whoAnswers()], ['blue', 'blue']);
  const meshed = { via: 'inbound', clientId: L.identityOf('web'), header: { port: blue.port } };
  t.match(blue.calls, [meshed, meshed]);

  const green = await linkerd.startBackend('green', { identity: L.identityOf('cart') });
  setProfile({ endpoint: green.endpoint });
  await grpc.untilAnswers(['green']);
  t.equal(await who(), 'green');
  t.equal(linkerd.destination.requests.length, 0);
});

t.test('an address that passes to a meshed pod is no longer called in plaintext', async t => {
  const { linkerd, who, grpc, setProfile } = await start(t);
  const blue = await linkerd.startBackend('blue', { mode: 'transparent' });
  setProfile({ endpoint: L.endpoint({ port: blue.port }) });
  await Promise.all([who(), grpc.whoAnswers()]);
  t.match(blue.calls, [{ secure: false }, { secure: false }]);
  setProfile({ endpoint: blue.endpoint });
  await until(async () => (await grpc.whoAnswers()) && blue.lastCall.secure);
  await who();
  t.equal(blue.lastCall.secure, true);
});

t.test("a pod that does not prove the profile's identity gets no request", async t => {
  const { linkerd, who, grpc, setProfile } = await start(t);
  const blue = await linkerd.startBackend('blue', { mode: 'transparent' });
  setProfile({ endpoint: L.endpoint({ port: blue.port, identity: L.identityOf('bank') }) });
  const [error, { details }] = await Promise.all([who().catch(e => e.cause), grpc.failure()]);
  for (const text of [error.message, details]) t.match(text, /expected the identity "bank\./);
  t.same(blue.calls, []);
});

t.test('a profile with an unusable endpoint is refused, and the last one serves', async t => {
  const { linkerd, client, who, setProfile } = await start(t);
  const { endpoint } = await linkerd.startBackend('blue');
  setProfile({ endpoint });
  await who();
  const nack = next(client, 'nack');
  setProfile({ endpoint: { ...endpoint, tlsIdentity: {} } });
  t.match((await nack).message, /endpoint.* is not a usable endpoint: tls_identity/);
  t.equal(await who(), 'blue');
});

t.test("a Service's address is balanced over the Service that its profile names", async t => {
  const { linkerd, who, grpc, setProfile } = await start(t);
  linkerd.setEndpoints(ORDERS, [await linkerd.startBackend('blue')]);
  setProfile({ fullyQualifiedName: ORDERS.split(':')[0] });
  t.same([await who(), await grpc.whoAnswers()], ['blue', 'blue']);
});

t.test("an address's policy applies although its profile has an endpoint", async t => {
  const { linkerd, who, grpc, setProfile } = await start(t);
  const blue = await linkerd.startBackend('blue', { mode: 'transparent' });
  const forward = L.endpoint({ port: blue.port });
  const backends = { firstAvailable: { backends: [{ backend: { forward } }] } };
  const setFilters = filters =>
    linkerd.outbound.set(
      TARGET,
      L.outboundPolicy(TARGET, { routes: [{ rules: [{ backends, filters }] }] }),
    );
  setProfile({ endpoint: blue.endpoint });
  setFilters([{ failureInjector: { status: 403, message: 'traffic not allowed' } }]);
  t.equal(await who(), 'traffic not allowed');
  t.equal((await grpc.failure()).details, 'traffic not allowed');
  setFilters([]);
  await grpc.untilAnswers('blue');
  t.match(blue.calls, [{ secure: true }], 'and a meshed pod is still called over TLS');
  linkerd.outbound.set(TARGET, { protocol: { tls: {} } });
  await t.resolves(
    grpc.untilFails(/protocol\.tls/),
    'TLSRoutes do not leave the last policy in force',
  );
});
