'use strict';

const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { service } = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { until } = require('../support/caller');
const { startMesh } = require('../support/mesh');

t.test('each call, failed or not, is in exactly one load report', async t => {
  const { controlPlane, client, clock } = await startMesh(t, { manualClock: true });
  const blue = await startBackend(t, 'blue');
  await controlPlane.push(service('orders', [blue], { cluster: { lrs_server: { self: {} } } }));
  const sink = controlPlane.load;
  const nextReport = async () => {
    const seen = sink.reports.length;
    await until(() => sink.streamCount === 1);
    clock.advance(1000);
    return (await until(() => sink.reports[seen])).localities;
  };

  await client.call('orders');
  blue.failWith(status.INTERNAL);
  await client.failure('orders');
  await client.failure('orders');
  // An idle locality is forgotten at each report, so only a busy one could repeat its counts.
  blue.hold();
  const held = client.failure('orders');
  await until(() => blue.heldCalls === 1);
  t.has(await nextReport(), [{ issued: 4, succeeded: 1, failed: 2, inProgress: 1 }]);

  blue.release();
  await held;
  t.has(await nextReport(), [{ issued: 0, succeeded: 0, failed: 1, inProgress: 0 }]);
});
