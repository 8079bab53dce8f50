'use strict';

const t = require('tap');
const { XdsClient } = require('xds-mesh');
const { createAdminHandler } = require('xds-mesh/admin');
const { ControlPlane, cluster, listener, routes } = require('xds-mesh/testing');
const { serve } = require('../support/admin');
const { until } = require('../support/caller');

t.test('the page shows that what a fallback server sent was rejected', async t => {
  // The first server ends every State-of-the-World stream, so the client falls back.
  const primary = await ControlPlane.start({ apiTypes: ['DELTA_GRPC'] });
  const fallback = await ControlPlane.start();
  t.teardown(() => Promise.all([primary.close(), fallback.close()]));
  await fallback.push(
    listener('orders'),
    routes('orders'),
    cluster('orders', { eds_cluster_config: undefined }),
  );
  const xds_servers = [primary, fallback].flatMap(each => each.bootstrap().xds_servers);
  const client = new XdsClient({
    bootstrap: { ...primary.bootstrap(), xds_servers },
    logger: { warn() {} },
  });
  t.teardown(() => client.close());
  const { url } = await serve(t, createAdminHandler({ client, targets: ['orders'] }));
  await until(() => JSON.stringify(client.dump().servers).includes('NACKED'), 'the rejection');

  const { problems } = await (await fetch(`${url}/?view`)).json();

  t.match(
    problems.find(({ subject }) => subject === 'Cluster orders'),
    { badge: { text: 'update rejected' }, message: /eds_c/ },
  );
});
