'use strict';

const t = require('tap');
const { status } = require('@grpc/grpc-js');
const { ClusterType, EndpointsType, ListenerType, RouteConfigurationType } = require('xds-mesh');
const { cluster, endpoints, listener, route, routes, service } = require('xds-mesh/testing');
const { startBackend, startBackends } = require('../support/backend');
const { until } = require('../support/caller');
const { startMesh, testBothVariants } = require('../support/mesh');
const { probesAnswered } = require('../support/probes');

const clusterOf = backend => [cluster(backend.name), endpoints(backend.name, [backend])];
const under = (prefix, to) => route(to, { match: { prefix } });

function permutations(items) {
  if (items.length < 2) return [items];
  return items.flatMap((item, i) => permutations(items.toSpliced(i, 1)).map(p => [item, ...p]));
}

testBothVariants(t, 'a waiting call is routed in every order of arrival', async (t, apiType) => {
  const { controlPlane, client } = await startMesh(t, { apiType });
  const blue = await startBackend(t, 'blue');
  for (const order of permutations([0, 1, 2, 3])) {
    const name = `order-${order.join('')}`;
    const resources = service(name, [blue]);
    const call = client.call(name);
    await controlPlane.waitForSubscription(ListenerType, name);
    for (const index of order) await controlPlane.push(resources[index]);
    t.match(await call, { name: 'blue' }, name);
  }
});

testBothVariants(t, 'a change of cluster fails no call in any order', async (t, apiType) => {
  const { controlPlane, client } = await startMesh(t, { apiType, manualClock: true });
  let old = await startBackend(t, 'first');
  await controlPlane.push(listener('orders'), routes('orders', old.name), clusterOf(old));
  const load = client.startLoad('orders');
  await load.more(1, old.name);

  for (const order of permutations([0, 1, 2])) {
    const next = await startBackend(t, `order-${order.join('')}`);
    const steps = [...clusterOf(next), routes('orders', next.name)];
    for (const index of order) {
      await controlPlane.push(steps[index]);
      await load.more(8);
    }
    await load.more(8, next.name);
    await controlPlane.remove(clusterOf(old));
    await controlPlane.waitForUnsubscription(ClusterType, old.name);
    await controlPlane.waitForUnsubscription(EndpointsType, old.name);
    old = next;
  }
  t.same((await load.stop()).failures, []);
});

testBothVariants(t, 'swapping whole snapshots under load fails no call', async (t, apiType) => {
  const { controlPlane, client } = await startMesh(t, { apiType, manualClock: true });
  const backends = await startBackends(t, 'blue', 'green');
  const snapshot = to => [listener('orders'), routes('orders', to.name), clusterOf(to)];
  await controlPlane.replace(snapshot(backends[0]));
  const load = client.startLoad('orders');
  for (let flip = 0; flip < 8; flip++) {
    const backend = backends[flip % 2];
    await controlPlane.replace(snapshot(backend));
    await load.more(8, backend.name);
  }
  t.same((await load.stop()).failures, []);
});

testBothVariants(t, 'a cluster deleted just before its route fails no call', async (t, apiType) => {
  const { controlPlane, client } = await startMesh(t, { apiType, manualClock: true });
  const [blue, green] = await startBackends(t, 'blue', 'green');
  await controlPlane.push(listener('orders'), routes('orders', 'blue'), clusterOf(blue));
  const load = client.startLoad('orders');
  await load.more(4, 'blue');

  await controlPlane.remove(clusterOf(blue));
  await controlPlane.push(routes('orders', 'green'));
  await controlPlane.push(clusterOf(green));
  await load.more(8, 'green');
  t.same((await load.stop()).failures, []);
});

testBothVariants(t, 'a deleted cluster fails calls until it comes back', async (t, apiType) => {
  const { controlPlane, client, clock } = await startMesh(t, { apiType, manualClock: true });
  await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
  t.equal(await client.whoAnswers('orders'), 'blue');

  await controlPlane.remove(cluster('orders'));
  clock.advance(250);
  t.match(await client.failure('orders'), {
    code: status.UNAVAILABLE,
    details: /Cluster "orders"/,
  });
  await controlPlane.push(cluster('orders'));
  await client.untilAnswers('orders', 'blue');
});

t.test('the old routes serve, with fresh endpoints, until the new ones are warm', async t => {
  const { controlPlane, client } = await startMesh(t, { manualClock: true });
  const [blue, moved, green] = await startBackends(t, 'blue', 'moved', 'green');
  await controlPlane.push(listener('orders'), routes('orders', 'blue'), clusterOf(blue));
  t.equal(await client.whoAnswers('orders'), 'blue');

  await controlPlane.push(routes('orders', 'green'), cluster('green'));
  await controlPlane.waitForSubscription(EndpointsType, 'green');
  t.equal(await client.whoAnswers('orders'), 'blue');
  await controlPlane.push(endpoints('blue', [moved]));
  await client.untilAnswers('orders', 'moved');

  await controlPlane.push(endpoints('green', [green]));
  t.equal(await client.whoAnswers('orders'), 'green');
});

t.test('routes that are replaced before they are warm never serve, and are dropped', async t => {
  const { controlPlane, client } = await startMesh(t, { manualClock: true });
  const [blue, green] = await startBackends(t, 'blue', 'green');
  await controlPlane.push(
    listener('orders'),
    routes('orders', 'blue'),
    [blue, green].map(clusterOf),
  );
  t.equal(await client.whoAnswers('orders'), 'blue');

  await controlPlane.push(routes('orders', 'ghost'));
  await controlPlane.waitForSubscription(ClusterType, 'ghost');
  await controlPlane.push(routes('orders', 'green'));
  await client.untilAnswers('orders', 'green');
  await until(() => controlPlane.subscriptions(ClusterType).join() === 'green');
  t.same(controlPlane.subscriptions(ClusterType), ['green']);
});

t.test('routes that the Listener leaves before they are warm never serve', async t => {
  const { controlPlane, client } = await startMesh(t, { manualClock: true });
  const [blue, green, red] = await startBackends(t, 'blue', 'green', 'red');
  await controlPlane.push(listener('orders'), routes('orders', 'blue'), clusterOf(blue));
  t.equal(await client.whoAnswers('orders'), 'blue');

  await controlPlane.push(listener('orders', { routes: 'second' }), routes('second', 'green'));
  await controlPlane.waitForSubscription(ClusterType, 'green');
  await controlPlane.push(listener('orders', { routes: 'third' }));
  await controlPlane.waitForUnsubscription(ClusterType, 'green');
  await controlPlane.push(clusterOf(green));
  t.equal(await client.whoAnswers('orders'), 'blue');
  await controlPlane.push(routes('third', 'red'), clusterOf(red));
  await client.untilAnswers('orders', 'red');
});

t.test('losing the control plane while new routes warm leaves the old ones serving', async t => {
  const { controlPlane, client, clock, xds } = await startMesh(t, { manualClock: true });
  await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
  t.equal(await client.whoAnswers('orders'), 'blue');
  await controlPlane.push(routes('orders', 'green'));
  await controlPlane.waitForSubscription(ClusterType, 'green');

  await controlPlane.stop();
  await until(() => (clock.advance(100), xds.dump().servers[0].error));
  clock.advance(60_000);
  t.same(await client.tally('orders', 10), { blue: 10 });
});

testBothVariants(t, 'a cluster that never arrives harms only its route', async (t, apiType) => {
  const { controlPlane, client, clock } = await startMesh(t, { apiType, manualClock: true });
  const [blue, moved] = await startBackends(t, 'blue', 'moved');
  const table = routes('orders', [under('/ghost', 'ghost'), route('blue')]);
  await controlPlane.push(listener('orders'), table, clusterOf(blue));

  const haunted = client.call('orders', { path: '/ghost/Call' });
  t.equal(await client.whoAnswers('orders'), 'blue');
  await controlPlane.push(endpoints('blue', [moved]));
  await client.untilAnswers('orders', 'moved');
  t.notOk(haunted.settled, 'a call on that route waits');

  clock.advance(15_000);
  t.match(await haunted, { code: status.UNAVAILABLE, details: /Cluster "ghost"/ });
  t.equal(await client.whoAnswers('orders'), 'moved');
});

t.test('new routes take over once their missing cluster has timed out', async t => {
  const { controlPlane, client, clock } = await startMesh(t, { manualClock: true });
  const [blue, green] = await startBackends(t, 'blue', 'green');
  await controlPlane.push(
    listener('orders'),
    routes('orders', 'blue'),
    [blue, green].map(clusterOf),
  );
  t.equal(await client.whoAnswers('orders'), 'blue');
  await controlPlane.push(routes('orders', [under('/ghost', 'ghost'), route('green')]));
  await controlPlane.waitForRequest(() => controlPlane.subscriptions(EndpointsType).length === 2);
  await controlPlane.push(endpoints('green', [green]));
  t.equal(await client.whoAnswers('orders'), 'blue');

  clock.advance(15_000);
  await probesAnswered();
  t.equal(await client.whoAnswers('orders'), 'green');
});

testBothVariants(t, 'a Listener can move between route tables under load', async (t, apiType) => {
  const { controlPlane, client } = await startMesh(t, { apiType, manualClock: true });
  const [blue, green, red] = await startBackends(t, 'blue', 'green', 'red');
  await controlPlane.push(listener('orders'), routes('orders', 'blue'));
  await controlPlane.push([blue, green, red].map(clusterOf));
  const load = client.startLoad('orders');
  await load.more(4, 'blue');

  await controlPlane.push(listener('orders', { routes: 'next' }));
  await controlPlane.waitForSubscription(RouteConfigurationType, 'next');
  await load.more(8, 'blue');
  await controlPlane.push(routes('next', 'green'));
  await load.more(8, 'green');
  await controlPlane.push(listener('orders', { routes: routes('inline', 'red') }));
  await load.more(8, 'red');
  await controlPlane.waitForUnsubscription(RouteConfigurationType, 'next');
  await controlPlane.waitForUnsubscription(RouteConfigurationType, 'orders');
  t.same((await load.stop()).failures, []);
});

testBothVariants(t, 'a changed cluster serves until its endpoints come', async (t, apiType) => {
  const { controlPlane, client } = await startMesh(t, { apiType, manualClock: true });
  const [blue, green] = await startBackends(t, 'blue', 'green');
  await controlPlane.push(service('orders', [blue]));
  t.equal(await client.whoAnswers('orders'), 'blue');

  await controlPlane.push(cluster('orders', { connect_timeout: '3s' }));
  t.equal(await client.whoAnswers('orders'), 'blue', 'the same endpoints need not be sent again');
  const eds_cluster_config = { eds_config: { self: {} }, service_name: 'renamed' };
  await controlPlane.push(cluster('orders', { eds_cluster_config }));
  await controlPlane.waitForSubscription(EndpointsType, 'renamed');
  t.equal(await client.whoAnswers('orders'), 'blue');

  await controlPlane.push(endpoints('renamed', [green]));
  await client.untilAnswers('orders', 'green');
  await controlPlane.waitForUnsubscription(EndpointsType, 'orders');
  t.equal(blue.connections, 1);
});

t.test('a call in flight finishes after the routes have left its cluster', async t => {
  const { controlPlane, client } = await startMesh(t);
  const [blue, green] = await startBackends(t, 'blue', 'green');
  await controlPlane.push(
    listener('orders'),
    routes('orders', 'blue'),
    [blue, green].map(clusterOf),
  );
  blue.hold();
  const slow = client.call('orders');
  await until(() => blue.heldCalls === 1);

  await controlPlane.push(routes('orders', 'green'));
  await controlPlane.waitForSubscription(EndpointsType, 'green');
  await controlPlane.push(endpoints('green', [green]));
  t.equal(await client.whoAnswers('orders'), 'green');
  blue.release();
  t.match(await slow, { name: 'blue' });
  await controlPlane.waitForUnsubscription(ClusterType, 'blue');
});

t.test('routes that return to a deleted cluster stop using it', async t => {
  const { controlPlane, client, clock } = await startMesh(t, { manualClock: true });
  await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
  await client.whoAnswers('orders');
  await controlPlane.push(routes('orders', 'ghost'));
  await controlPlane.remove(cluster('orders'));
  clock.advance(1_000);
  t.equal(await client.whoAnswers('orders'), 'blue', 'it serves while its successor warms');

  await controlPlane.push(routes('orders'));
  t.match(await client.failure('orders'), { details: /Cluster "orders" was removed/ });
});

t.test('a target is announced only when it is warm', async t => {
  const { controlPlane, xds } = await startMesh(t);
  const seen = [];
  const watch = xds.watchTarget('orders').on('update', ({ clusters }) => {
    seen.push([...clusters].map(([name, entry]) => `${name}:${Boolean(entry.endpoints)}`).join());
  });
  t.teardown(() => watch.close());
  await controlPlane.push(listener('orders'), routes('orders', { a: 1, b: 1 }));
  await controlPlane.push(cluster('a'), cluster('b'));
  await controlPlane.waitForSubscription(EndpointsType, 'b');
  await controlPlane.push(endpoints('a', ['127.0.0.1:1']));
  t.same(seen, []);
  await controlPlane.push(endpoints('b', ['127.0.0.1:2']));
  await until(() => seen.length > 0);
  t.same(seen, ['a:true,b:true']);
});
