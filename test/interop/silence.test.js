'use strict';

const t = require('tap');
const { ClusterType } = require('xds-mesh');
const { ManualClock, cluster, withTtl } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { testBothVariants } = require('../support/mesh');
const { pass, probesAnswered } = require('../support/probes');
const { startGoMesh } = require('./support/mesh');

testBothVariants(
  t,
  'a Go server is probed without harm, and noticed once frozen',
  async (t, apiType) => {
    const clock = new ManualClock();
    const { controlPlane, xds, record } = await startGoMesh(t, { apiType, clock });
    const state = () => xds.dump().servers[0].state;
    await controlPlane.setSnapshot([cluster('a')]);
    const ghost = record(ClusterType, 'ghost');
    await until(() => controlPlane.requests.length > 0);
    // A third ping in this little real time would end the connection with too_many_pings.
    for (let i = 0; i < 20; i++) {
      clock.advance(9000);
      await probesAnswered();
    }
    t.strictSame(ghost, ['error RESOURCE_NOT_FOUND']);
    t.equal(controlPlane.methods.length, 1, 'it is still on its first stream');

    controlPlane.signal('SIGSTOP');
    const a = record(ClusterType, 'a');
    try {
      t.ok((await pass(clock, 33, () => state() !== 'connected')) <= 30);
      await pass(clock, 60, () => state() === 'connected');
      t.not(state(), 'connected', 'though its kernel accepts connections');
      t.notOk(a.includes('error RESOURCE_NOT_FOUND'));
    } finally {
      controlPlane.signal('SIGCONT');
    }
    await pass(clock, 300, () => a.includes('update a'));
    t.equal(a.at(-1), 'update a');
  },
);

// go-control-plane has TTLs only in State-of-the-World.
for (const name of ['a', '*']) {
  t.test(`what expired under the watch "${name}" is back once heartbeats are`, async t => {
    const clock = new ManualClock();
    const { controlPlane, record } = await startGoMesh(t, { clock, heartbeatMs: 20 });
    await controlPlane.setSnapshot([withTtl(cluster('a'), 2000)]);
    const events = record(ClusterType, name);
    await until(() => events.length > 0);
    clock.advance(2000);
    t.ok(events.includes('remove a'));
    await pass(clock, 60, () => events.at(-1) === 'update a');
    t.equal(events.at(-1), 'update a');
  });
}
