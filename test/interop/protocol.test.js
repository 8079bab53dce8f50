'use strict';

const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { ClusterType, EndpointsType, ListenerType } = require('xds-mesh');
const { ManualClock, cluster, service, withTtl } = require('xds-mesh/testing');
const { startBackend, startBackends } = require('../support/backend');
const { until } = require('../support/caller');
const { testBothVariants } = require('../support/mesh');
const { startGoMesh } = require('./support/mesh');

testBothVariants(t, 'a NACK names the field, and the last good serves', async (t, apiType) => {
  const { controlPlane, dial } = await startGoMesh(t, { apiType });
  const [blue, green] = await startBackends(t, 'blue', 'green');
  const good = await controlPlane.setSnapshot(service('orders', [blue]));
  const orders = dial('orders');
  t.equal(await orders.whoAnswers(), 'blue');

  const bad = await controlPlane.setSnapshot(service('orders', [green, green]));

  const nack = await controlPlane.replyTo(EndpointsType, bad);
  t.match(nack.error, 'orders');
  t.match(nack.error, 'endpoints[0].lb_endpoints[1]');
  if (apiType === 'GRPC') t.equal(nack.version, good);
  t.strictSame(await orders.tally(20), { blue: 20 });

  const fixed = await controlPlane.setSnapshot(service('orders', [green]));
  await orders.untilAnswers('green');
  t.equal((await controlPlane.replyTo(EndpointsType, fixed)).error, null);
});

t.test('the resend that follows each NACK slows down, and is reported once', async t => {
  const clock = new ManualClock();
  const { controlPlane, dial, record, warnings } = await startGoMesh(t, { clock });
  const blue = await startBackend(t, 'blue');
  await controlPlane.setSnapshot(service('orders', [blue]));
  const orders = dial('orders');
  const events = record(EndpointsType, 'orders');
  await orders.whoAnswers();
  await controlPlane.setSnapshot(service('orders', [blue, blue]));
  await until(() => controlPlane.nacks.length > 0);

  // A call takes as long as a NACK and its resend, so a loop with no delay would turn 200 times.
  for (let elapsed = 0; elapsed < 10_000; elapsed += 50) {
    await orders.whoAnswers();
    clock.advance(50);
  }

  await until(() => controlPlane.nacks.length > 2, 'the NACK to be repeated');
  t.ok(controlPlane.nacks.length < 15, `${controlPlane.nacks.length} NACKs in ten seconds`);
  t.strictSame(events, ['update orders', 'error RESOURCE_INVALID']);
  t.equal(warnings.length, 1);
});

testBothVariants(t, 'a crash and restart of the server fail no call', async (t, apiType) => {
  const { controlPlane, dial, record, xds } = await startGoMesh(t, { apiType });
  const [blue, green] = await startBackends(t, 'blue', 'green');
  await controlPlane.setSnapshot([service('orders', [blue]), cluster('legacy')]);
  const legacy = record(ClusterType, 'legacy');
  const load = dial('orders').startLoad({ concurrency: 2 });
  await load.more(10, 'blue');
  await until(() => legacy.includes('update legacy'));

  await controlPlane.kill();
  await until(() => xds.dump().servers[0].state !== 'connected');
  await load.more(50, 'blue');
  await controlPlane.start();
  await controlPlane.setSnapshot(service('orders', [green]));
  await load.more(10, 'green');

  t.strictSame((await load.stop()).failures, []);
  await t.resolves(
    until(() => legacy.includes('remove legacy')),
    'what was deleted during the outage goes',
  );
  const first = controlPlane.requests.find(request => request.typeUrl === ClusterType.typeUrl);
  t.strictSame(first.names.toSorted(), ['legacy', 'orders']);
  t.equal(first.nonce, '');
  if (apiType === 'GRPC') t.equal(first.version, 'v1');
  else t.strictSame(Object.keys(first.initialVersions).sort(), ['legacy', 'orders']);
});

for (const [kind, type] of [
  ['Listener', ListenerType],
  ['Cluster', ClusterType],
]) {
  testBothVariants(t, `a deleted ${kind} fails calls until it is back`, async (t, apiType) => {
    const { controlPlane, dial } = await startGoMesh(t, { apiType });
    const resources = service('orders', [await startBackend(t, 'blue')]);
    await controlPlane.setSnapshot(resources);
    const orders = dial('orders');
    t.equal(await orders.whoAnswers(), 'blue');

    await controlPlane.setSnapshot(resources.filter(item => item['@type'] !== type.typeUrl));
    const { code, details } = await orders.untilFails();
    t.equal(code, status.UNAVAILABLE);
    t.match(details, new RegExp(`${kind}.*orders`, 'i'));

    await controlPlane.setSnapshot(resources);
    await t.resolves(orders.untilAnswers('blue'));
  });
}

testBothVariants(t, 'a wildcard watch sees each change, and nothing else', async (t, apiType) => {
  const { controlPlane, record } = await startGoMesh(t, { apiType });
  const events = record(ClusterType, '*');
  const eventsAfter = async clusters => {
    await controlPlane.replyTo(ClusterType, await controlPlane.setSnapshot(clusters));
    await until(() => events.length > 0);
    return events.splice(0).sort();
  };
  const changed = cluster('b', { connect_timeout: '3s' });

  t.strictSame(await eventsAfter([cluster('a'), cluster('b')]), ['update a', 'update b']);
  t.strictSame(await eventsAfter([cluster('a'), changed]), ['update b']);
  t.strictSame(await eventsAfter([changed, cluster('c')]), ['remove a', 'update c']);
  t.strictSame(await eventsAfter([]), ['remove b', 'remove c']);
});

testBothVariants(t, 'a wildcard watch and a channel share a stream', async (t, apiType) => {
  const { controlPlane, dial, record } = await startGoMesh(t, { apiType });
  const resources = service('orders', [await startBackend(t, 'blue')]);
  await controlPlane.setSnapshot([resources, cluster('other')]);
  const events = record(ClusterType, '*');
  await until(() => events.length === 2);

  t.equal(await dial('orders').whoAnswers(), 'blue');
  await controlPlane.setSnapshot([resources, cluster('other'), cluster('late')]);

  await until(() => events.includes('update late'));
  t.strictSame(events.toSorted(), ['update late', 'update orders', 'update other']);
});

testBothVariants(t, 'a resource that is dropped and watched again arrives', async (t, apiType) => {
  const { controlPlane, record, xds } = await startGoMesh(t, { apiType });
  await controlPlane.setSnapshot([cluster('a'), cluster('b')]);
  record(ClusterType, 'a');

  for (let round = 0; round < 3; round++) {
    for await (const value of xds.watch(ClusterType, 'b')) {
      t.equal(value.name, 'b');
      break;
    }
  }
});

// go-control-plane has TTLs only in State-of-the-World.
const TTL_MS = 60_000;

t.test('heartbeats keep resources alive, and they expire once the server is gone', async t => {
  const clock = new ManualClock();
  const { controlPlane, dial, dumped, record } = await startGoMesh(t, { clock, heartbeatMs: 20 });
  const blue = await startBackend(t, 'blue');
  await controlPlane.setSnapshot(withTtl(service('orders', [blue]), TTL_MS));
  const orders = dial('orders');
  const events = record(ListenerType, 'orders');
  t.equal(await orders.whoAnswers(), 'blue');
  t.equal(dumped(EndpointsType, 'orders').ttlMs, TTL_MS);

  const types = service('orders', []).map(resource => ({ typeUrl: resource['@type'] }));
  for (let round = 0; round < 5; round++) {
    clock.advance(TTL_MS * 0.75);
    await until(() => types.every(type => dumped(type, 'orders').expiresInMs === TTL_MS));
    t.equal(await orders.whoAnswers(), 'blue');
  }
  t.ok(controlPlane.responses.some(response => response.heartbeats > 0));
  t.strictSame(controlPlane.nacks, []);
  t.strictSame(events, ['update orders'], 'a heartbeat is not an update');

  await controlPlane.kill();
  await until(() => events.some(event => event.startsWith('error')), 'the outage to be noticed');
  clock.advance(TTL_MS - 1);
  t.equal(await orders.whoAnswers(), 'blue');
  clock.advance(1);

  const { code, details } = await orders.untilFails();
  t.equal(code, status.UNAVAILABLE);
  t.match(details, /TTL|expired/);
  t.ok(events.includes('remove orders'));
});

// A heartbeat lists only the requested resources that have a TTL, even for Listeners and Clusters,
// where an ordinary response would delete whatever it leaves out.
for (const [shape, targets] of [
  ['partial', ['orders', 'temporary']],
  ['empty', ['orders']],
]) {
  t.test(`a heartbeat that is ${shape} deletes nothing`, async t => {
    const { controlPlane, dial, record } = await startGoMesh(t, { heartbeatMs: 20 });
    const blue = await startBackend(t, 'blue');
    await controlPlane.setSnapshot([
      service('orders', [blue]),
      withTtl(service('temporary', [blue]), TTL_MS),
    ]);
    const events = [ListenerType, ClusterType].map(type => record(type, 'orders'));
    const loads = targets.map(name => dial(name).startLoad({ concurrency: 2 }));

    const isHeartbeat = ({ typeUrl, resources, heartbeats }) =>
      typeUrl === ClusterType.typeUrl && resources === 0 && heartbeats === targets.length - 1;
    await until(() => controlPlane.responses.filter(isHeartbeat).length >= 10);

    for (const load of loads) {
      await load.more(10, 'blue');
      t.strictSame((await load.stop()).failures, []);
    }
    t.strictSame(events, [['update orders'], ['update orders']]);
  });
}

t.test('among heartbeats, a real update and a real deletion still apply', async t => {
  const { controlPlane, dial } = await startGoMesh(t, { heartbeatMs: 20 });
  const [blue, green] = await startBackends(t, 'blue', 'green');
  const temporary = withTtl(service('temporary', [blue]), TTL_MS);
  await controlPlane.setSnapshot([service('orders', [blue]), temporary]);
  const orders = dial('orders');
  await orders.whoAnswers();
  await until(() => controlPlane.responses.some(response => response.resources === 0));

  await controlPlane.setSnapshot([service('orders', [green]), temporary]);
  await t.resolves(orders.untilAnswers('green'));

  // This response is as empty as the heartbeats around it. Only its version tells them apart.
  await controlPlane.setSnapshot([temporary]);
  t.equal((await orders.untilFails(/orders/)).code, status.UNAVAILABLE);
});
