'use strict';

const t = require('tap');
const { status } = require('@grpc/grpc-js');
const { cluster, endpoints, service } = require('xds-mesh/testing');
const { startBackend, startBackends } = require('../support/backend');
const { until } = require('../support/caller');
const { startMesh, testBothVariants } = require('../support/mesh');

async function serve(t, backends, settings, options) {
  const mesh = await startMesh(t, { manualClock: true, ...options });
  await mesh.controlPlane.push(service('orders', backends, { cluster: settings }));
  return { ...mesh, caller: mesh.client('orders') };
}

const limit = max_requests => ({
  circuit_breakers: { thresholds: [{ priority: 'HIGH', max_requests: 1 }, { max_requests }] },
});
const burst = (caller, count, options) => Array.from({ length: count }, () => caller.call(options));
const refused = calls => calls.filter(call => call.settled).length;

testBothVariants(t, 'a circuit breaker admits exactly its limit of a burst', async (t, apiType) => {
  const blue = await startBackend(t, 'blue');
  const { caller, dial } = await serve(t, [blue], limit(10), { apiType });
  const other = dial('orders');
  for (let round = 0; round < 2; round++) {
    blue.hold();
    const calls = [...burst(caller, 25), ...burst(other, 25, { waitForReady: true })];
    await until(() => refused(calls) + blue.heldCalls === 50);
    t.equal(blue.heldCalls, 10, 'over both channels');
    blue.release();
    const failures = (await Promise.all(calls)).filter(({ code }) => code !== status.OK);
    t.equal(failures.length, 40);
    t.match(failures[0], { code: status.UNAVAILABLE, details: /"orders".*max_requests is 10/ });
  }
});

t.test('cancelled calls give their places back, and a changed limit keeps the count', async t => {
  const blue = await startBackend(t, 'blue');
  const { caller, controlPlane } = await serve(t, [blue], limit(3));
  await caller.whoAnswers();
  for (let ticks = 0; ticks < 12; ticks++) {
    const call = caller.call();
    for (let i = 0; i < ticks; i++) await null;
    call.cancel();
    await call;
  }
  await caller.whoAnswers();
  blue.hold();
  const first = burst(caller, 3);
  await until(() => blue.heldCalls === 3);
  await controlPlane.push(cluster('orders', limit(5)));
  const second = burst(caller, 4);
  await until(() => refused(second) === 2 && blue.heldCalls === 5);
  blue.release();
  t.equal((await Promise.all([...first, ...second])).filter(({ name }) => name).length, 5);
});

const failurePercentage = more => ({
  outlier_detection: {
    interval: '1s',
    base_ejection_time: '10s',
    max_ejection_percent: 100,
    enforcing_success_rate: 0,
    enforcing_failure_percentage: 100,
    failure_percentage_minimum_hosts: 2,
    failure_percentage_request_volume: 5,
    ...more,
  },
});

testBothVariants(t, 'a failing host is ejected for longer each time', async (t, apiType) => {
  const [good, bad] = await startBackends(t, 'good', 'bad');
  const { caller, clock } = await serve(t, [good, bad], failurePercentage(), { apiType });
  await caller.untilAnswers(['good', 'bad']);
  clock.advance(1000);
  bad.failWith(status.INTERNAL);
  for (const ejectionMs of [10_000, 20_000]) {
    t.same(await caller.tally(20), { good: 10, INTERNAL: 10 });
    clock.advance(1000);
    t.same(await caller.tally(20), { good: 20 });
    clock.advance(ejectionMs - 1000);
    t.same(await caller.tally(20), { good: 20 });
    clock.advance(1000);
  }
  bad.succeed();
  t.same(await caller.tally(20), { good: 10, bad: 10 });
  t.equal(bad.connections, 1, 'it kept its connection throughout');
});

t.test('a host far below its peers is ejected, and equal hosts are not', async t => {
  const backends = await startBackends(t, 'a', 'b', 'c', 'd', 'e');
  const outlier_detection = { interval: '1s', success_rate_request_volume: 10 };
  const { caller, clock } = await serve(t, backends, { outlier_detection });
  await caller.untilAnswers(backends.map(({ name }) => name));
  clock.advance(1000);
  const even = { a: 10, b: 10, c: 10, d: 10, e: 10 };
  for (const backend of backends) backend.failWith(status.INTERNAL, { times: 3 });
  await caller.tally(50);
  clock.advance(1000);
  t.same(await caller.tally(50), even);
  clock.advance(1000);
  backends[4].failWith(status.INTERNAL, { times: 5 });
  await caller.tally(50);
  clock.advance(1000);
  t.same(await caller.tally(40), { a: 10, b: 10, c: 10, d: 10 });
});

t.test('ejection stops at max_ejection_percent, and ends with the setting', async t => {
  const backends = await startBackends(t, 'a', 'b', 'c', 'd');
  const settings = failurePercentage({ max_ejection_percent: 50 });
  const { caller, clock, controlPlane } = await serve(t, backends, settings);
  await caller.untilAnswers(['a', 'b', 'c', 'd']);
  clock.advance(1000);
  for (const backend of backends) backend.failWith(status.INTERNAL, { times: 10 });
  await caller.tally(40);
  clock.advance(1000);
  t.equal(Object.keys(await caller.tally(20)).length, 2);
  await controlPlane.push(cluster('orders'));
  t.same(await caller.tally(20), { a: 5, b: 5, c: 5, d: 5 });
});

t.test('a priority whose hosts are all ejected fails over, or says why it cannot', async t => {
  const [near, far] = await startBackends(t, 'near', 'far');
  const settings = failurePercentage({ failure_percentage_minimum_hosts: 1 });
  const { caller, clock, controlPlane } = await serve(t, [near], settings);
  near.failWith(status.INTERNAL, { times: 10 });
  await caller.tally(10);
  clock.advance(1000);
  t.match((await caller.failure()).details, `${near.address}: ejected by outlier detection`);
  await controlPlane.push(
    endpoints('orders', [{ backends: [near] }, { priority: 1, backends: [far] }]),
  );
  t.equal(await caller.whoAnswers(), 'far');
  clock.advance(10_000);
  t.equal(await caller.whoAnswers(), 'near');
});
