'use strict';

const t = require('tap');
const { EndpointsType, XdsClient } = require('xds-mesh');
const { cluster, endpoints, route, routes, service } = require('xds-mesh/testing');
const { NamedClusters } = require('../../dist/watchers/graph/named-clusters');
const { startBackends } = require('../support/backend');
const { startMesh, testBothVariants } = require('../support/mesh');

testBothVariants(t, 'new routes wait for a cluster that was just mended', async (t, apiType) => {
  const { controlPlane, client } = await startMesh(t, { apiType, manualClock: true });
  const [blue, green, red] = await startBackends(t, 'blue', 'green', 'red');
  await controlPlane.push(service('orders', [blue]));
  t.equal(await client.whoAnswers('orders'), 'blue');

  // An invalid cluster holds nothing back, so at first the routes wait for `green` alone.
  await controlPlane.push(
    routes('orders', [route('red', { match: { prefix: '/red' } }), route('green')]),
    cluster('green'),
    cluster('red', { outlier_detection: { max_ejection_percent: 101 } }),
  );
  await controlPlane.waitForRequest(({ errorDetail }) => errorDetail);
  await controlPlane.push(cluster('red'));
  await controlPlane.waitForSubscription(EndpointsType, 'red');
  await controlPlane.push(endpoints('green', [green]));
  t.equal(await client.whoAnswers('orders'), 'blue', 'it is valid now, but has no endpoints yet');

  await controlPlane.push(endpoints('red', [red]));
  t.equal(await client.whoAnswers('orders'), 'green');
});

t.test('a change that ran short of descriptors is announced again', async t => {
  const { controlPlane, xds, clock } = await startMesh(t, { manualClock: true });
  await controlPlane.push(service('orders', ['127.0.0.1:1']));
  await xds.ready('orders');
  // A channel throws this when it cannot load the code of a cluster's new policy.
  let shortage = Object.assign(new Error('too many open files'), { code: 'EMFILE' });
  const announced = [];
  XdsClient.meshOf(xds).openTarget({ authority: '', name: 'orders' }, 'orders', {
    targetChanged(cells) {
      if (shortage) throw shortage;
      announced.push(...cells.map(({ name }) => name));
    },
  });
  new NamedClusters(XdsClient.meshOf(xds)).get('orders').subscribe(() => {
    if (shortage) throw shortage;
    announced.push('named');
  });
  await controlPlane.push(endpoints('orders', ['127.0.0.1:2']));
  shortage = undefined;
  t.same(announced, []);
  await clock.advance(1000);
  t.same(announced.sort(), ['named', 'orders']);
});

testBothVariants(t, 'endpoints are followed when their source is respelt', async (t, apiType) => {
  const { controlPlane, client } = await startMesh(t, { apiType, profile: 'envoy' });
  const [blue, green] = await startBackends(t, 'blue', 'green');
  await controlPlane.push(service('orders', [blue]));
  t.equal(await client.whoAnswers('orders'), 'blue');
  // For a moment, the cluster has two subscriptions to one resource.
  const eds_config = { ads: {}, initial_fetch_timeout: '5s' };
  await controlPlane.push(cluster('orders', { eds_cluster_config: { eds_config } }));
  await controlPlane.push(endpoints('orders', [green]));
  await client.untilAnswers('orders', 'green');
});
