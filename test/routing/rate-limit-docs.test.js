'use strict';

const fs = require('node:fs');
const path = require('node:path');
const t = require('tap');
const { service } = require('xds-mesh/testing');
const YAML = require('yaml');
const { startBackend } = require('../support/backend');
const { startMesh } = require('../support/mesh');
const { startRateLimiter } = require('../support/rate-limiter');
const { listenerWith } = require('./filter-configs');

const page = fs.readFileSync(path.join(__dirname, '../../docs/filters.md'), 'utf8');
const [local, shared] = [...page.matchAll(/```yaml\n(.*?)```/gs)].map(([, text]) =>
  YAML.parse(text),
);

async function start(t, filter) {
  const mesh = await startMesh(t, { manualClock: true });
  const limiter = await startRateLimiter(t);
  const [, ...orders] = service('orders', [await startBackend(t, 'blue')]);
  await mesh.controlPlane.push(listenerWith(filter), ...orders, ...service('rls', [limiter]));
  return { ...mesh, limiter };
}

t.test("the manual's local limit allows a burst of 100, and then 10 a second", async t => {
  const { client, clock } = await start(t, local);
  t.same(await client.tally('orders', 101), { blue: 100, UNAVAILABLE: 1 });
  clock.advance(1000);
  t.same(await client.tally('orders', 11), { blue: 10, UNAVAILABLE: 1 });
});

t.test("the manual's global limit asks about each request that names a user", async t => {
  const { client, limiter } = await start(t, shared);
  await client.whoAnswers('orders');
  await client.whoAnswers('orders', { metadata: { 'x-user': 'ann' } });
  t.same(
    limiter.requests.map(({ descriptors }) => descriptors),
    [['user=ann']],
  );
});
