'use strict';

// The shares in a dump are those that the engine gives.
const t = require('tap');
const { service } = require('xds-mesh/testing');
const { refusingAddress, startBackends } = require('../support/backend');
const { start, startHttpBackends } = require('../support/http-upstream');

const round = share => Math.round(share * 1000) / 1000;
const sharesIn = xds => xds.dump().clusters[0].endpoints.map(({ share }) => round(share));

t.test('a locality with no weight has no share of a ring', async t => {
  const [blue, green] = await startHttpBackends(t, 'blue', 'green');
  const { push, tally, xds } = await start(t, { profile: 'envoy' });
  const localities = [
    { zone: 'a', weight: 1, backends: [blue] },
    { zone: 'b', weight: 0, backends: [green] },
  ];
  const cluster = { lb_policy: 'RING_HASH', common_lb_config: { locality_weighted_lb_config: {} } };
  await push(service('orders', localities, { cluster }));
  t.same(await tally(20), { blue: 20 });
  t.strictSame(
    xds.dump().clusters[0].endpoints.map(({ share }) => share),
    [1, 0],
  );
});

t.test('a failed endpoint counts by its weight under weighted_priority_health', async t => {
  const [near, far] = await startBackends(t, 'near', 'far');
  const { push, xds, client } = await start(t, { profile: 'envoy' });
  const localities = [
    { backends: [near, { ...(await refusingAddress(t)), weight: 3 }] },
    { priority: 1, backends: [far] },
  ];
  const endpoints = { policy: { weighted_priority_health: true } };
  await push(service('orders', localities, { endpoints }));
  await client.untilAnswers('orders', 'far');
  t.strictSame(sharesIn(xds), [0.35, 0, 0.65], 'a quarter is up, overprovisioned by 1.4');
});
