'use strict';

const t = require('tap');
const { status } = require('@grpc/grpc-js');
const { ClusterType } = require('xds-mesh');
const { cluster, withTtl } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { startMesh, testBothVariants } = require('../support/mesh');

const invalid = name => cluster(name, { eds_cluster_config: undefined });

function record(xds, name) {
  const events = [];
  xds.on(name, event => events.push(event));
  return events;
}

/** Moves the clock on in small steps until `condition` holds, so that backoffs pass. */
const advanceUntil = (clock, condition) =>
  until(() => condition() || void clock.advance(100), condition.toString());

testBothVariants(t, 'an outage is one event, and so is its end', async (t, apiType) => {
  const { controlPlane, xds, clock, received } = await startMesh(t, { apiType, manualClock: true });
  const events = record(xds, 'connection');
  await controlPlane.push(cluster('orders'));
  xds.watch(ClusterType, 'orders');
  await received(ClusterType, 'orders');
  t.strictSame(events, [{ server: controlPlane.address, connected: true }]);

  await controlPlane.stop();
  await advanceUntil(clock, () => events.length > 1);
  t.match(events[1], { connected: false, error: { stage: 'connection' } });
  const failedAt = clock.now();
  await advanceUntil(clock, () => clock.now() > failedAt + 8000);
  t.equal(events.length, 2, 'further attempts are not news');

  await controlPlane.restart();
  await advanceUntil(clock, () => events.length > 2);
  t.strictSame(events.slice(2), [events[0]]);
});

t.test('a server that takes streams and fails them is down until it answers', async t => {
  const { controlPlane, xds, clock } = await startMesh(t, {
    apiType: 'DELTA_GRPC',
    manualClock: true,
  });
  const events = record(xds, 'connection');
  xds.watch(ClusterType, 'orders');
  await until(() => events.length === 1);
  for (let i = 0; i < 3; i++) {
    await advanceUntil(clock, () => controlPlane.subscriptions(ClusterType).length > 0);
    controlPlane.endStreams(status.PERMISSION_DENIED);
    await until(() => xds.dump().servers[0].state === 'waiting');
  }
  await advanceUntil(clock, () => controlPlane.subscriptions(ClusterType).length > 0);
  const states = () => events.map(({ connected }) => connected);
  t.same(states(), [true, false]);
  await controlPlane.push(cluster('orders'));
  t.same(states(), [true, false, true]);
});

t.test('a Delta server with no news is up again once its stream has lasted', async t => {
  const { controlPlane, xds, clock } = await startMesh(t, {
    apiType: 'DELTA_GRPC',
    manualClock: true,
  });
  const events = record(xds, 'connection');
  xds.watch(ClusterType, 'orders');
  await controlPlane.waitForSubscription(ClusterType, 'orders');
  await until(() => events.length === 1);
  controlPlane.endStreams(status.INTERNAL);
  await until(() => events.length === 2);
  await advanceUntil(clock, () => xds.dump().servers[0].state === 'connected');
  t.equal(events.length, 2);
  clock.advance(30_000);
  t.equal((await until(() => events[2])).connected, true);
});

testBothVariants(t, 'a NACK is emitted with what the server is told', async (t, apiType) => {
  const { controlPlane, xds, received } = await startMesh(t, { apiType });
  await controlPlane.push(cluster('orders'));
  xds.watch(ClusterType, 'orders');
  await received(ClusterType, 'orders');
  const events = record(xds, 'nack');
  const { errorDetail } = await controlPlane.push(invalid('orders'));
  const { typeUrl } = ClusterType;
  t.match(events, [{ server: controlPlane.address, typeUrl, message: errorDetail.message }]);
  t.equal(events.length, 1);
});

t.test('an expiry names the resource, and its listener may close the client', async t => {
  const { controlPlane, xds, clock, received } = await startMesh(t, { manualClock: true });
  await controlPlane.push(withTtl(cluster('orders'), 1000));
  xds.watch(ClusterType, 'orders');
  await received(ClusterType, 'orders');
  const expiry = new Promise(resolve => {
    xds.once('expiry', event => xds.close().then(() => resolve(event)));
  });
  clock.advance(1000);
  const { typeUrl } = ClusterType;
  t.match(await expiry, { typeUrl, name: 'orders', error: { code: 'RESOURCE_EXPIRED' } });
});

t.test('listeners that throw, have fired once or were removed affect no other', async t => {
  const { controlPlane, xds, clock, warnings, received } = await startMesh(t, {
    manualClock: true,
  });
  const calls = [];
  const removed = () => calls.push('removed');
  xds
    .on('expiry', () => JSON.parse('{'))
    .on('expiry', () => Promise.reject(new Error('later')))
    .once('expiry', ({ name }) => calls.push(`once ${name}`))
    .once('expiry', removed)
    .on('expiry', ({ name }) => calls.push(name))
    .off('expiry', removed);
  await controlPlane.push(withTtl(cluster('a'), 1000), withTtl(cluster('b'), 2000));
  xds.watch(ClusterType, '*');
  await received(ClusterType, 'b');
  clock.advance(2000);
  await until(() => warnings.length === 2);
  t.same(calls, ['once a', 'a', 'b']);
  t.match(warnings, [/A listener for "expiry" threw/, /threw: later/]);
});

t.test('an unknown event, or a listener that is no function, is refused', async t => {
  const { xds } = await startMesh(t);
  t.throws(() => xds.on('expired', () => {}), /must be "connection", "nack" or "expiry"/);
  t.throws(() => xds.on('nack'), /must be a function/);
});
