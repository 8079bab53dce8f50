'use strict';

const t = require('tap');
const { status } = require('@grpc/grpc-js');
const { ClusterType } = require('xds-mesh');
const { cluster, endpoints, service } = require('xds-mesh/testing');
const { startBackend, startBackends, startSilentListener } = require('../support/backend');
const { until } = require('../support/caller');
const { startMesh } = require('../support/mesh');

const CALLS = 600;

async function serve(t, members, overrides, options) {
  const mesh = await startMesh(t, { profile: 'envoy', ...options });
  await mesh.controlPlane.push(service('orders', members, overrides));
  return { ...mesh, caller: mesh.client('orders') };
}

/** Endpoints that are listed, and must never be called: nothing listens there. */
const marked = (health, count, from = 0) =>
  Array.from({ length: count }, (_, i) => ({ address: `127.0.9.${from + i + 1}:1`, health }));

/** The random source is seeded, and 0.07 is over three standard deviations. */
async function expectShares(t, caller, expected) {
  await caller.untilAnswers(Object.keys(expected));
  const counts = await caller.tally(CALLS);
  t.same(Object.keys(counts).sort(), Object.keys(expected).sort());
  for (const [name, share] of Object.entries(expected)) {
    t.ok(Math.abs(counts[name] / CALLS - share) < 0.07, `${name}: ${counts[name]} of ${CALLS}`);
  }
}

t.test('a priority spills what its health, overprovisioned by 40%, cannot carry', async t => {
  const [near, far] = await startBackends(t, 'near', 'far');
  const layout = unhealthy => [
    { backends: [near, ...marked('UNHEALTHY', unhealthy), ...marked('DRAINING', 5, 10)] },
    { priority: 1, backends: [far] },
  ];
  const { caller, controlPlane } = await serve(t, layout(0));
  t.same(await caller.tally(20), { near: 20 }, 'draining endpoints do not count');
  t.equal(far.connections, 0);
  await controlPlane.push(endpoints('orders', layout(1)));
  await expectShares(t, caller, { near: 0.7, far: 0.3 });
  await controlPlane.push(endpoints('orders', layout(3)));
  await expectShares(t, caller, { near: 0.35, far: 0.65 });
  const policy = { overprovisioning_factor: 400 };
  await controlPlane.push(endpoints('orders', layout(3), { policy }));
  t.same(await caller.tally(20), { near: 20 });
});

t.test('an endpoint that cannot be reached counts against its priority too', async t => {
  const [a, b, far] = await startBackends(t, 'a', 'b', 'far');
  const { caller } = await serve(t, [{ backends: [a, b] }, { priority: 1, backends: [far] }]);
  await caller.untilAnswers(['a', 'b']);
  await b.stop();
  await expectShares(t, caller, { a: 0.7, far: 0.3 });
  await b.start();
  await caller.untilAnswers('b');
  t.same(await caller.tally(20), { a: 10, b: 10 });
});

t.test('calls that spill do not wait for a lower priority to connect', async t => {
  const near = await startBackend(t, 'near');
  const { caller } = await serve(
    t,
    [
      { backends: [near, ...marked('UNHEALTHY', 1)] },
      { priority: 1, backends: [await startSilentListener(t)] },
    ],
    {},
    { manualClock: true },
  );
  t.same(await caller.tally(50), { near: 50 });
});

t.test('below the panic threshold, endpoints marked unhealthy are used too', async t => {
  const [a, b, c] = await startBackends(t, 'a', 'b', 'c');
  const members = [a, ...[b, c].map(({ address }) => ({ address, health: 'UNHEALTHY' }))];
  const { caller, controlPlane } = await serve(t, members);
  await caller.untilAnswers(['a', 'b', 'c']);
  t.same(await caller.tally(30), { a: 10, b: 10, c: 10 });
  const threshold = value =>
    cluster('orders', { common_lb_config: { healthy_panic_threshold: { value } } });
  await controlPlane.push(threshold(30));
  t.same(await caller.tally(30), { a: 30 });
  await controlPlane.push(threshold(0), endpoints('orders', members.slice(1)));
  t.match((await caller.failure()).details, 'has no healthy endpoints');
  const { errorDetail } = await controlPlane.push(threshold(101));
  t.match(errorDetail.message, 'healthy_panic_threshold is 101');
});

t.test('when every priority panics, they share calls by their size', async t => {
  const [a, b, c] = await startBackends(t, 'a', 'b', 'c');
  const down = ({ address }) => ({ address, health: 'UNHEALTHY' });
  const { caller } = await serve(t, [
    { backends: [down(a)] },
    { priority: 1, backends: [b, c].map(down) },
  ]);
  await expectShares(t, caller, { a: 1 / 3, b: 1 / 3, c: 1 / 3 });
});

t.test('degraded endpoints take only what the healthy ones cannot', async t => {
  const [well, poorly, far] = await startBackends(t, 'well', 'poorly', 'far');
  const near = { backends: [well, { address: poorly.address, health: 'DEGRADED' }] };
  const { caller, controlPlane } = await serve(t, [near]);
  await expectShares(t, caller, { well: 0.7, poorly: 0.3 });
  await controlPlane.push(endpoints('orders', [near, { priority: 1, backends: [far] }]));
  await expectShares(t, caller, { well: 0.7, far: 0.3 });
});

t.test('localities are weighed only when asked, and then by their health', async t => {
  const [x, y] = await startBackends(t, 'x', 'y');
  const { caller, controlPlane } = await serve(t, [
    { zone: 'x', weight: 1, backends: [x] },
    { zone: 'y', weight: 4, backends: [y, ...marked('UNHEALTHY', 1)] },
  ]);
  await caller.untilAnswers(['x', 'y']);
  t.same(await caller.tally(20), { x: 10, y: 10 });
  await controlPlane.push(
    cluster('orders', { common_lb_config: { locality_weighted_lb_config: {} } }),
  );
  await expectShares(t, caller, { x: 1 / 3.8, y: 2.8 / 3.8 });
});

t.test('only so many calls may wait for a connection', async t => {
  const silent = await startSilentListener(t);
  const circuit_breakers = { thresholds: [{ max_pending_requests: 3 }] };
  const { caller } = await serve(
    t,
    [silent],
    { cluster: { circuit_breakers } },
    { manualClock: true },
  );
  for (let round = 0; round < 2; round++) {
    const calls = Array.from({ length: 8 }, () => caller.call());
    await until(() => calls.filter(call => call.settled).length === 5);
    for (const call of calls) call.cancel();
    const refused = (await Promise.all(calls)).filter(({ code }) => code === status.UNAVAILABLE);
    t.equal(refused.length, 5);
    t.match(refused[0].details, 'max_pending_requests is 3');
  }
});

t.test('the grpc profile skips these settings, and says so', async t => {
  const [near, far] = await startBackends(t, 'near', 'far');
  const { caller, resource } = await serve(
    t,
    [{ backends: [near, ...marked('UNHEALTHY', 3)] }, { priority: 1, backends: [far] }],
    { cluster: { common_lb_config: { healthy_panic_threshold: { value: 90 } } } },
    { profile: 'grpc' },
  );
  t.same(await caller.tally(50), { near: 50 });
  t.same(resource(ClusterType, 'orders').skipped, ['common_lb_config.healthy_panic_threshold']);
});
