'use strict';

const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { service } = require('xds-mesh/testing');
const { URL, settle, start, startChecked } = require('../health/support');
const { startBackends } = require('../support/backend');
const { until } = require('../support/caller');
const { startMesh } = require('../support/mesh');

function assertShunned(t, { broken, links, clusters }, bad, good, failure) {
  t.notOk(broken);
  t.match(
    links.find(({ name }) => name === 'endpoints'),
    { state: 'warning', notes: [failure] },
  );
  t.match(clusters[0].endpoints, [
    { address: bad.address, state: 'down', share: 0, failure },
    { address: good.address, state: 'up', share: 1 },
  ]);
}

t.test('an ejected endpoint is named, and has no share', async t => {
  const { controlPlane, xds, client, clock } = await startMesh(t, { manualClock: true });
  const [good, bad] = await startBackends(t, 'good', 'bad');
  const outlier_detection = {
    interval: '1s',
    max_ejection_percent: 50,
    enforcing_failure_percentage: 100,
    failure_percentage_minimum_hosts: 1,
    failure_percentage_request_volume: 3,
  };
  await controlPlane.push(service('orders', [good, bad], { cluster: { outlier_detection } }));
  bad.failWith(status.INTERNAL);
  await until(async () => (await client.call('orders')) && bad.calls.length >= 3 && good.calls[0]);
  clock.advance(1000);
  assertShunned(t, await xds.explain('orders'), bad, good, /eject/);
});

t.test('an endpoint that fails its health check is named, though it takes connections', async t => {
  const [good, bad] = [await startChecked(t, 'good'), await startChecked(t, 'bad', 503)];
  const mesh = await start(t, [good, bad]);
  await mesh.whoAnswers(URL);
  await until(() => mesh.isFailing(bad));
  assertShunned(t, await mesh.xds.explain(URL), bad, good, /health check.*503/);
  t.match(mesh.xds.dump().clusters[0].endpoints, [{ share: 1 }, { share: 0 }], 'the dump agrees');
});

t.test(
  'in a panic, endpoints that fail their checks keep their shares, with a warning',
  async t => {
    const bad = await startChecked(t, 'bad', 503);
    const common_lb_config = { healthy_panic_threshold: { value: 50 } };
    const mesh = await start(t, [bad], undefined, { cluster: { common_lb_config } });
    t.equal(await mesh.whoAnswers(URL), 'bad');
    const { broken, links, clusters } = await mesh.xds.explain(URL);
    t.notOk(broken);
    t.match(links.find(({ name }) => name === 'endpoints').notes, [/used all the same.*503/]);
    t.match(clusters[0].endpoints, [{ state: 'up', share: 1 }]);
  },
);

t.test(
  'an endpoint that its health check calls degraded has no share while others suffice',
  async t => {
    const good = await startChecked(t, 'good');
    const weak = await startChecked(t, 'weak', (_, res) =>
      res.setHeader('x-envoy-degraded', '1').end(),
    );
    const roomy = { policy: { overprovisioning_factor: 200 } };
    const mesh = await start(t, [good, weak], undefined, { endpoints: roomy });
    await mesh.whoAnswers(URL);
    await until(() => weak.probes.length > 0);
    await settle();
    t.equal(await mesh.answering(), 'good');
    const shares = [
      { address: good.address, share: 1 },
      { address: weak.address, share: 0 },
    ];
    t.match(mesh.xds.dump().clusters[0].endpoints, shares);
    t.match((await mesh.xds.explain(URL)).clusters[0].endpoints, shares);
  },
);

t.test('an endpoint that asks to be left out has no share, even in a panic', async t => {
  const bad = await startChecked(t, 'bad', 503);
  const leaving = await startChecked(t, 'leaving', (_, res) =>
    res.writeHead(503, { 'x-envoy-immediate-health-check-fail': 'true' }).end(),
  );
  const common_lb_config = { healthy_panic_threshold: { value: 50 } };
  const mesh = await start(t, [bad, leaving], undefined, { cluster: { common_lb_config } });
  await mesh.whoAnswers(URL);
  await until(() => mesh.isFailing(bad) && mesh.isFailing(leaving));
  t.equal(await mesh.answering(), 'bad');
  t.match(mesh.xds.dump().clusters[0].endpoints, [{ share: 1 }, { share: 0 }]);
  t.match((await mesh.xds.explain(URL)).clusters[0].endpoints, [
    { address: leaving.address, share: 0 },
    { address: bad.address, share: 1 },
  ]);
});

t.test('a cluster whose endpoints all fail their health checks breaks the chain', async t => {
  const bad = await startChecked(t, 'bad', 503);
  const mesh = await start(t, [bad]);
  await t.rejects(mesh.whoAnswers(URL));
  const { broken } = await mesh.xds.explain(URL);
  t.match(broken, {
    link: 'endpoints',
    code: 'NO_HEALTHY_ENDPOINTS',
    message: /health check.*503/,
  });
});
