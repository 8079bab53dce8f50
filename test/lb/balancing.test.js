'use strict';

const t = require('tap');
const { status } = require('@grpc/grpc-js');
const { endpoints, service } = require('xds-mesh/testing');
const {
  refusingAddress,
  startBackend,
  startBackends,
  startSilentListener,
} = require('../support/backend');
const { until } = require('../support/caller');
const { startMesh } = require('../support/mesh');

async function startCluster(t, members, { overrides, ...options } = {}) {
  const mesh = await startMesh(t, options);
  await mesh.controlPlane.push(service('orders', members, overrides));
  const setEndpoints = (...args) => mesh.controlPlane.push(endpoints('orders', ...args));
  return { ...mesh, caller: mesh.client('orders'), setEndpoints };
}

const tiers = (...members) =>
  members.map((tier, priority) => ({ priority, backends: [tier].flat() }));

t.test('round robin gives each endpoint its turn, whatever its weight', async t => {
  const [a, b, c] = await startBackends(t, 'a', 'b', 'c');
  const { caller } = await startCluster(t, [{ address: a.address, weight: 10 }, b, c]);
  await caller.untilAnswers(['a', 'b', 'c']);
  t.same(await caller.tally(30), { a: 10, b: 10, c: 10 });
});

t.test('only endpoints that are healthy, or of unknown health, are used', async t => {
  const states = ['UNKNOWN', 'HEALTHY', 'UNHEALTHY', 'DRAINING', 'TIMEOUT', 'DEGRADED'];
  const backends = await startBackends(t, ...states);
  const members = backends.map(({ address, name }) => ({ address, health: name }));
  const { caller } = await startCluster(t, members);
  await caller.untilAnswers(['UNKNOWN', 'HEALTHY']);
  t.same(await caller.tally(20), { UNKNOWN: 10, HEALTHY: 10 });
  t.same(
    backends.map(backend => backend.connections),
    [1, 1, 0, 0, 0, 0],
  );
});

t.test('localities share calls by weight, among those that can take them', async t => {
  const [big, x, y, unweighted] = await startBackends(t, 'big', 'x', 'y', 'unweighted');
  const { caller } = await startCluster(t, [
    { weight: 3, backends: [big] },
    { weight: 1, backends: [x, y] },
    { weight: 50, backends: [await refusingAddress(t)] },
    { weight: 50, backends: [] },
    { weight: null, backends: [unweighted] },
  ]);
  await caller.untilAnswers(['big', 'x', 'y']);
  const counts = await caller.tally(400);
  t.ok(
    Math.abs(counts.big - 300) < 40 && Math.abs(counts.x - counts.y) <= 1,
    JSON.stringify(counts),
  );
  t.same(Object.keys(counts).sort(), ['big', 'x', 'y']);
  t.equal(unweighted.connections, 0);
});

t.test('if no locality has a weight, their endpoints form one pool', async t => {
  const [a, b, c] = await startBackends(t, 'a', 'b', 'c');
  const { caller } = await startCluster(t, [
    { weight: null, backends: [a] },
    { weight: null, backends: [b, c] },
  ]);
  await caller.untilAnswers(['a', 'b', 'c']);
  t.same(await caller.tally(30), { a: 10, b: 10, c: 10 });
});

t.test('an endpoint that stops leaves the rotation, and rejoins when it is back', async t => {
  const [a, b] = await startBackends(t, 'a', 'b');
  const { caller } = await startCluster(t, [a, b]);
  await caller.untilAnswers(['a', 'b']);
  await b.stop();
  await until(async () => (await caller.tally(4)).a === 4);
  t.same(await caller.tally(20), { a: 20 });
  await b.start();
  await caller.untilAnswers('b');
  t.same(await caller.tally(20), { a: 10, b: 10 });
});

t.test('an endpoint keeps its connection while others, and its own place, change', async t => {
  const [stays, leaves, joins] = await startBackends(t, 'stays', 'leaves', 'joins');
  const { caller, setEndpoints } = await startCluster(t, [stays, leaves]);
  await caller.untilAnswers(['stays', 'leaves']);
  const load = caller.startLoad();
  for (const members of [
    [stays, leaves, joins],
    [joins, stays],
    [{ zone: 'elsewhere', weight: 5, backends: [stays] }, { backends: [joins] }],
    tiers(joins, stays),
    tiers(stays, joins),
    [stays, joins],
  ]) {
    await setEndpoints(members);
    await load.more(12);
  }
  t.same((await load.stop()).failures, []);
  t.same(await caller.tally(10), { stays: 5, joins: 5 });
  t.same([stays.connections, joins.connections], [1, 1]);
});

t.test('replacing every endpoint fails neither new calls nor those in flight', async t => {
  const [old, next] = await startBackends(t, 'old', 'next');
  const { caller, setEndpoints } = await startCluster(t, [old]);
  old.hold();
  const slow = caller.call();
  await until(() => old.heldCalls === 1);
  await setEndpoints([next]);
  t.same(await caller.tally(10), { next: 10 });
  old.release();
  t.match(await slow, { name: 'old' });
});

t.test('calls fail over through the priorities, and return', async t => {
  const [first, second, third] = await startBackends(t, 'first', 'second', 'third');
  const { caller } = await startCluster(t, tiers(first, second, third), { manualClock: true });
  t.same(await caller.tally(10), { first: 10 });
  t.same([second.connections, third.connections], [0, 0], 'spare priorities are left alone');

  await first.stop();
  await caller.untilAnswers('second');
  t.same(await caller.tally(10), { second: 10 });
  await second.stop();
  await caller.untilAnswers('third');
  await first.start();
  await caller.untilAnswers('first');
  t.same(await caller.tally(10), { first: 10 });
});

t.test('a priority that is empty, unhealthy or refusing is passed without a wait', async t => {
  const [sick, last] = await startBackends(t, 'sick', 'last');
  const unhealthy = { address: sick.address, health: 'UNHEALTHY' };
  const members = tiers([], unhealthy, await refusingAddress(t), last);
  const { caller } = await startCluster(t, members, { manualClock: true });
  t.equal(await caller.whoAnswers(), 'last');
});

t.test('a priority that never answers is left after 10 s, which updates do not extend', async t => {
  const silent = await startSilentListener(t);
  const spare = await startBackend(t, 'spare');
  const { caller, clock, setEndpoints } = await startCluster(t, tiers(silent, spare), {
    manualClock: true,
  });
  const call = caller.call();
  await until(() => silent.connections === 1);
  clock.advance(9_999);
  await setEndpoints(tiers([silent, await refusingAddress(t)], spare));
  t.same([call.settled, spare.connections], [false, 0]);

  clock.advance(1);
  t.match(await call, { name: 'spare' });
  await setEndpoints(tiers(silent, spare));
  t.equal(await caller.whoAnswers(), 'spare', 'a later update does not bring the wait back');
});

t.test('a new first priority takes over once it has connected, and fails no call', async t => {
  const [near, far] = await startBackends(t, 'near', 'far');
  const { caller, setEndpoints } = await startCluster(t, [far], { manualClock: true });
  const load = caller.startLoad();
  await load.more(4, 'far');
  await setEndpoints(tiers(near, far));
  await load.more(8, 'near');
  t.same((await load.stop()).failures, []);
  t.same(await caller.tally(10), { near: 10 });
});

t.test('a failed priority that starts to hang does not take calls from a working one', async t => {
  const flaky = await startSilentListener(t);
  const spare = await startBackend(t, 'spare');
  const { caller } = await startCluster(t, tiers(flaky, spare), { manualClock: true });
  const call = caller.call();
  await until(() => flaky.connections === 1);
  flaky.dropConnections();
  t.match(await call, { name: 'spare' });
  await until(() => flaky.connections === 2);
  t.same(await caller.tally(10), { spare: 10 });
});

t.test('a lone endpoint that never answers fails calls at the connect timeout', async t => {
  const silent = await startSilentListener(t);
  const overrides = { cluster: { connect_timeout: '2s' } };
  const { caller, clock } = await startCluster(t, [silent], { manualClock: true, overrides });
  const call = caller.call();
  await until(() => silent.connections === 1);
  clock.advance(2_000);
  t.match(await call, { code: status.UNAVAILABLE, details: silent.address });
});

t.test('an endpoint of a large cluster connects, however long it waited its turn', async t => {
  const silent = await Promise.all(Array.from({ length: 200 }, () => startSilentListener(t)));
  const last = await startBackend(t, 'last');
  const overrides = { cluster: { connect_timeout: '0.001s' } };
  const { caller } = await startCluster(t, [...silent, last], { overrides, profile: 'envoy' });
  t.equal(await caller.whoAnswers({ waitForReady: true }), 'last');
});

t.test('drops take their share, one category after another', async t => {
  const blue = await startBackend(t, 'blue');
  const { caller, setEndpoints } = await startCluster(t, [blue]);
  await caller.whoAnswers();
  const drop = (...percents) => ({
    policy: {
      drop_overloads: percents.map((numerator, i) => ({
        category: `throttle-${i}`,
        drop_percentage: { numerator },
      })),
    },
  });

  await setEndpoints([blue], drop(50, 50));
  const counts = await caller.tally(400);
  t.ok(
    Math.abs(counts.blue - 100) < 35 && counts.blue + counts.UNAVAILABLE === 400,
    JSON.stringify(counts),
  );
  await setEndpoints([blue], drop(0, 100));
  const dropped = { code: status.UNAVAILABLE, details: 'throttle-1' };
  t.match(await caller.failure({ waitForReady: true }), dropped, 'wait-for-ready is no shelter');
  await setEndpoints([], drop(0, 100));
  t.match(await caller.failure(), dropped, 'a drop needs no endpoint');
  await setEndpoints([blue], drop(0));
  t.same(await caller.tally(20), { blue: 20 });
});

t.test('a call that waits for a connection runs the risk of a drop only once', async t => {
  const blue = await startBackend(t, 'blue');
  const policy = { drop_overloads: [{ category: 'half', drop_percentage: { numerator: 50 } }] };
  const { caller, setEndpoints } = await startCluster(t, [], {
    overrides: { endpoints: { policy } },
  });
  await caller.failure();
  const calls = Array.from({ length: 200 }, () => caller.call({ waitForReady: true }));
  for (let i = 0; i < 3; i++) await setEndpoints([await refusingAddress(t)], { policy });
  await setEndpoints([blue], { policy });
  const answered = (await Promise.all(calls)).filter(call => call.name).length;
  t.ok(Math.abs(answered - 100) < 30, `${answered} of 200 were answered`);
});
