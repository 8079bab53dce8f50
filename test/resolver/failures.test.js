'use strict';

const t = require('tap');
const { status } = require('@grpc/grpc-js');
const { ListenerType } = require('xds-mesh');
const { cluster, endpoints, listener, route, routes, service } = require('xds-mesh/testing');
const { refusingAddress, startBackend } = require('../support/backend');
const { createCaller } = require('../support/caller');
const { startMesh, testBothVariants } = require('../support/mesh');

// The clock stands still in these tests, so a failure that waited for a timer would never come.
const start = (t, options) => startMesh(t, { manualClock: true, ...options });

function assertTells(t, { code, details }, ...parts) {
  t.equal(code, status.UNAVAILABLE);
  for (const part of parts) t.match(details, part, `names ${part}`);
}

testBothVariants(t, 'a misspelt target is named after 15 s', async (t, apiType) => {
  const { controlPlane, client, clock } = await start(t, { apiType });
  const call = client.call('ordres');
  await controlPlane.waitForSubscription(ListenerType, 'ordres');
  clock.advance(15_000);
  const hint = apiType === 'GRPC' ? [/snapshot cache/] : [];
  assertTells(t, await call, 'Listener "ordres"', controlPlane.address, 'test-node', ...hint);

  await controlPlane.push(service('ordres', [await startBackend(t, 'blue')]));
  await client.untilAnswers('ordres', 'blue');
});

t.test('a target with two slashes, or no name, is explained', async t => {
  await start(t);
  assertTells(t, await createCaller(t, 'xds://orders').failure(), /authority/, 'xds:///orders');
  assertTells(t, await createCaller(t, 'xds://east/orders').failure(), /authority/, 'east');
  assertTells(t, await createCaller(t, 'xds:///').failure(), 'xds:///');
});

t.test('with no virtual host for the target, the domains on offer are listed', async t => {
  const { controlPlane, client } = await start(t);
  const virtualHost = { domains: ['orders.shop', '*.internal'] };
  await controlPlane.push(service('orders', [], { routes: { virtualHost } }));
  const failure = await client.failure('orders');
  assertTells(t, failure, 'xds:///orders', 'orders.shop', '*.internal', 'test-node');
});

t.test('a call that no route matches is told so, with its path', async t => {
  const { controlPlane, client } = await start(t);
  const table = routes('orders', [route('orders', { match: { prefix: '/other' } })]);
  await controlPlane.push(service('orders', []), table);
  assertTells(t, await client.failure('orders', { path: '/a.B/C' }), /no route/i, '/a.B/C');
});

t.test('a resource that is rejected at first sight is named, with the field', async t => {
  const { controlPlane, client } = await start(t);
  const cases = [
    [
      'Listener',
      'http_filters',
      n => listener(n, { connectionManager: { http_filters: [{ name: 'bare' }] } }),
    ],
    ['RouteConfiguration', 'routes[0].match', n => routes(n, [route(n, { match: {} })])],
    ['Cluster', 'eds_cluster_config', n => cluster(n, { eds_cluster_config: undefined })],
    ['ClusterLoadAssignment', 'socket_address.address', n => endpoints(n, ['localhost:1'])],
  ];
  for (const [index, [kind, field, build]] of cases.entries()) {
    const name = `orders-${index}`;
    await controlPlane.push(service(name, []), build(name));
    assertTells(t, await client.failure(name), `${kind} "${name}"`, field, 'test-node');
    await controlPlane.push(service(name, [await startBackend(t, 'blue')]));
    await client.untilAnswers(name, 'blue');
  }
});

testBothVariants(
  t,
  'a Listener that is removed fails calls until it is back',
  async (t, apiType) => {
    const { controlPlane, client } = await start(t, { apiType });
    await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
    await client.whoAnswers('orders');
    await controlPlane.remove(listener('orders'));
    assertTells(t, await client.failure('orders'), 'Listener "orders"', /removed|deleted/);
    await controlPlane.push(listener('orders'));
    await client.untilAnswers('orders', 'blue');
  },
);

t.test('a cluster that cannot take calls says which way, and recovers', async t => {
  const { controlPlane, client } = await start(t);
  const blue = await startBackend(t, 'blue');
  const refusing = await refusingAddress(t);
  await controlPlane.push(listener('orders'), routes('orders', 'pool'), cluster('pool'));
  for (const [members, ...parts] of [
    [[], /no endpoints/],
    [[{ backends: [] }], /no endpoints/],
    [[{ address: blue.address, health: 'DRAINING' }], /healthy/],
    [[refusing], 'ECONNREFUSED', refusing.address],
  ]) {
    const { errorDetail } = await controlPlane.push(endpoints('pool', members));
    t.equal(errorDetail, undefined);
    assertTells(t, await client.failure('orders'), 'xds:///orders', '"pool"', ...parts);
    await controlPlane.push(endpoints('pool', [blue]));
    t.equal(await client.whoAnswers('orders'), 'blue');
  }
});

t.test('closing the client fails the calls that wait on it, and later ones', async t => {
  const { controlPlane, client, xds } = await start(t);
  const waiting = client.call('orders');
  await controlPlane.waitForSubscription(ListenerType, 'orders');
  await xds.close();
  assertTells(t, await waiting, /closed/);
  assertTells(t, await client.failure('payments'), /closed/);
});

t.test('names from the control plane cannot forge lines in a failure', async t => {
  const { controlPlane, client } = await start(t);
  const name = 'pool\n\u001b[31m';
  await controlPlane.push(
    listener('orders'),
    routes('orders', name),
    cluster(name),
    endpoints(name, []),
  );
  const { details } = await client.failure('orders');
  t.match(details, 'pool\\u000a\\u001b[31m');
});
