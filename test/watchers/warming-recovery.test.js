'use strict';

const t = require('tap');
const { EndpointsType } = require('xds-mesh');
const { cluster, endpoints, route, routes, service } = require('xds-mesh/testing');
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
