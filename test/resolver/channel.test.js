'use strict';

const t = require('tap');
const { promisify } = require('node:util');
const { status } = require('@grpc/grpc-js');
const { ClusterType, EndpointsType, ListenerType } = require('xds-mesh');
const { cluster, endpoints, listener, route, routes, service } = require('xds-mesh/testing');
const { refusingAddress, startBackend, startBackends } = require('../support/backend');
const { PATIENCE_MS, createCaller, until } = require('../support/caller');
const { startMesh, testBothVariants } = require('../support/mesh');

const waitForReady = ({ client }) =>
  promisify(client.waitForReady).call(client, Date.now() + PATIENCE_MS);

t.test('a call reaches the backend as it was made, and its status comes back', async t => {
  const { controlPlane, client } = await startMesh(t);
  const blue = await startBackend(t, 'blue');
  await controlPlane.push(service('orders.shop:8080', [blue]));
  blue.failWith(status.NOT_FOUND, { details: 'no such order' });
  blue.setTrailers({ 'x-reason': 'gone' });
  t.match(await client.failure('orders.shop:8080', { path: '/a.B/C', metadata: { 'x-id': '7' } }), {
    code: status.NOT_FOUND,
    details: /^no such order$/,
    trailers: { 'x-reason': 'gone' },
  });
  t.match(blue.calls, [
    { path: '/a.B/C', authority: /^orders.shop:8080$/, metadata: { 'x-id': '7' } },
  ]);
});

t.test('a target may be written without slashes, and its name may be anything', async t => {
  const { controlPlane } = await startMesh(t);
  const blue = await startBackend(t, 'blue');
  await controlPlane.push(
    ['orders', 'shop/orders', '__proto__'].map(name => service(name, [blue])),
  );
  for (const target of ['xds:orders', 'xds:///shop/orders', 'xds:///__proto__']) {
    t.equal(await createCaller(t, target).whoAnswers(), 'blue', target);
  }
});

t.test('a channel that has gone idle lets go of its resources, and works again', async t => {
  const { controlPlane, dial } = await startMesh(t);
  const [blue, green] = await startBackends(t, 'blue', 'green');
  await controlPlane.push(service('orders', [blue]));
  const caller = dial('orders', { channelOptions: { 'grpc.client_idle_timeout_ms': 1000 } });
  t.equal(await caller.whoAnswers(), 'blue');
  await until(() => caller.state === 'IDLE');
  await controlPlane.waitForUnsubscription(ListenerType, 'orders');

  await controlPlane.push(routes('orders', 'green'), cluster('green'), endpoints('green', [green]));
  t.equal((await caller.call()).code, status.OK);
  await caller.untilAnswers('green');
  t.equal(caller.state, 'READY');
});

testBothVariants(t, 'the last channel to close ends the subscriptions', async (t, apiType) => {
  const { controlPlane, dial } = await startMesh(t, { apiType });
  const [blue, green] = await startBackends(t, 'blue', 'green');
  await controlPlane.push(service('orders', [blue]));
  const [first, second] = [dial('orders'), dial('orders')];
  t.same(await Promise.all([first.whoAnswers(), second.whoAnswers()]), ['blue', 'blue']);
  first.close();
  await controlPlane.push(endpoints('orders', [green]));
  t.equal(await second.whoAnswers(), 'green');

  second.close();
  for (const type of [ListenerType, ClusterType, EndpointsType]) {
    await controlPlane.waitForUnsubscription(type, 'orders');
  }
  await until(() => blue.openConnections + green.openConnections === 0);
  t.equal(await dial('orders').whoAnswers(), 'green');
});

t.test('calls that are cancelled or time out do not keep a cluster alive', async t => {
  const { controlPlane, client } = await startMesh(t);
  const [blue, green] = await startBackends(t, 'blue', 'green');
  await controlPlane.push(service('orders', [blue]), cluster('green'), endpoints('green', [green]));
  await client.whoAnswers('orders');
  blue.hold();
  const [early, late] = [client.call('orders'), client.call('orders')];
  early.cancel();
  await until(() => blue.heldCalls > 0);
  late.cancel();
  await controlPlane.push(endpoints('orders', []));
  const queued = client.call('orders', { waitForReady: true, timeoutMs: 20 });
  const codes = (await Promise.all([early, late, queued, client.call('orders')])).map(
    c => status[c.code],
  );
  t.same(codes, ['CANCELLED', 'CANCELLED', 'DEADLINE_EXCEEDED', 'UNAVAILABLE']);

  await controlPlane.push(routes('orders', 'green'));
  await controlPlane.waitForUnsubscription(ClusterType, 'orders');
});

t.test('a wait-for-ready call outlasts every kind of failure', async t => {
  const { controlPlane, client, clock } = await startMesh(t, { manualClock: true });
  const patient = client.call('orders', { waitForReady: true });
  await controlPlane.waitForSubscription(ListenerType, 'orders');
  clock.advance(15_000);
  await client.untilFails('orders', /Listener/);
  await controlPlane.push(
    service('orders', [], { routes: { virtualHost: { domains: ['other'] } } }),
  );
  await client.untilFails('orders', /virtual host/);
  await controlPlane.push(routes('orders'));
  await client.untilFails('orders', /no endpoints/);
  await controlPlane.push(endpoints('orders', [await refusingAddress(t)]));
  await client.untilFails('orders', /ECONNREFUSED/);
  t.notOk(patient.settled);

  await controlPlane.push(endpoints('orders', [await startBackend(t, 'blue')]));
  t.match(await patient, { name: 'blue' });
});

t.test('a call that waits on a broken cluster follows the routes when they leave it', async t => {
  const { controlPlane, client } = await startMesh(t);
  const green = await startBackend(t, 'green');
  await controlPlane.push(service('orders', []), cluster('green'), endpoints('green', [green]));
  const patient = client.call('orders', { waitForReady: true });
  await client.failure('orders');
  await controlPlane.push(routes('orders', 'green'));
  t.match(await patient, { name: 'green' });
});

t.test('a call made before there are routes still gets its route’s timeout', async t => {
  const { controlPlane, client } = await startMesh(t);
  const blue = await startBackend(t, 'blue');
  const call = client.call('orders', { timeoutMs: Infinity });
  await controlPlane.waitForSubscription(ListenerType, 'orders');
  const action = { max_stream_duration: { max_stream_duration: '120s' } };
  await controlPlane.push(listener('orders'), routes('orders', [route('orders', { action })]));
  await controlPlane.push(cluster('orders'), endpoints('orders', [blue]));
  await call;
  t.equal(Math.round((blue.lastCall.deadline - Date.now()) / 60_000), 2);
});

t.test('the channel’s state follows its backends, with no call made', async t => {
  const { controlPlane, dial } = await startMesh(t);
  const blue = await startBackend(t, 'blue');
  const caller = dial('orders');
  t.equal(caller.state, 'IDLE');
  const ready = waitForReady(caller);
  await controlPlane.waitForSubscription(ListenerType, 'orders');
  t.not(caller.state, 'READY');
  await controlPlane.push(service('orders', [blue]));
  await ready;
  t.same([caller.state, blue.connections], ['READY', 1]);

  await blue.stop();
  await until(() => caller.state === 'TRANSIENT_FAILURE');
  await blue.start();
  await until(() => caller.state === 'READY');
  await controlPlane.remove(listener('orders'));
  await until(() => caller.state === 'TRANSIENT_FAILURE');
  await controlPlane.push(listener('orders'));
  await waitForReady(caller);
  t.equal(blue.calls.length, 0);
});

t.test('a channel is ready if any cluster is, even when the first is broken', async t => {
  const { controlPlane, dial } = await startMesh(t);
  const blue = await startBackend(t, 'blue');
  const table = routes('orders', [
    route('empty', { match: { prefix: '/empty' } }),
    route('orders'),
  ]);
  await controlPlane.push(
    service('orders', [blue]),
    table,
    cluster('empty'),
    endpoints('empty', []),
  );
  await t.resolves(waitForReady(dial('orders')));
});

t.test('a cluster connects when it is first needed', async t => {
  const { controlPlane, client } = await startMesh(t);
  const [blue, rare] = await startBackends(t, 'blue', 'rare');
  const table = routes('orders', [route('rare', { match: { prefix: '/rare' } }), route('orders')]);
  await controlPlane.push(
    service('orders', [blue]),
    table,
    cluster('rare'),
    endpoints('rare', [rare]),
  );
  t.same(await client.tally('orders', 20), { blue: 20 });
  t.equal(rare.connections, 0);
  t.equal(await client.whoAnswers('orders', { path: '/rare/Call' }), 'rare');
});

t.test('the user’s channel options reach the connections to backends', async t => {
  const { controlPlane, dial } = await startMesh(t);
  const blue = await startBackend(t, 'blue');
  await controlPlane.push(service('orders', [blue]));
  const channelOptions = {
    'grpc.primary_user_agent': 'shop/1',
    'grpc.default_authority': 'orders',
    'grpc.max_receive_message_length': 2,
  };
  t.match(await dial('orders', { channelOptions }).failure(), { code: status.RESOURCE_EXHAUSTED });
  t.match(blue.lastCall.metadata['user-agent'], /^shop\/1 /);
});

t.test('channels to one target share connections, as grpc-js channels do', async t => {
  const { controlPlane, dial } = await startMesh(t);
  const blue = await startBackend(t, 'blue');
  await controlPlane.push(service('orders', [blue]));
  const channelOptions = { 'grpc.use_local_subchannel_pool': 0 };
  for (let i = 0; i < 3; i++) await dial('orders', { channelOptions }).whoAnswers();
  t.equal(blue.connections, 1);
});

t.test('two clients in one process route the same name their own ways', async t => {
  const callers = [];
  for (const backend of await startBackends(t, 'blue', 'green')) {
    const { controlPlane, dial } = await startMesh(t);
    await controlPlane.push(service('orders', [backend]));
    callers.push(dial('orders'));
  }
  t.same(await Promise.all(callers.map(caller => caller.whoAnswers())), ['blue', 'green']);
});
