'use strict';

const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { MeshDispatcher } = require('xds-mesh/http');
const { cluster, endpoints, routes } = require('xds-mesh/testing');
const { listenerWith } = require('../routing/filter-configs');
const { byHeader, limit, rule, shared } = require('../routing/rate-limit-configs');
const { startBackend } = require('../support/backend');
const { startHttpBackend } = require('../support/http');
const { GoTool } = require('./support/go');
const { startGoMesh } = require('./support/mesh');

/** go-control-plane, and a Go Rate Limit Service that allows each user four hits. */
async function start(t, backend, hits) {
  const limiter = new GoTool('rate-limiter');
  t.teardown(() => limiter.close());
  const port = await limiter.send('start', 4);
  const mesh = await startGoMesh(t);
  const filter = shared({
    failure_mode_deny: true,
    enable_x_ratelimit_headers: 'DRAFT_VERSION_03',
  });
  const rate_limits = [{ ...rule(byHeader('user')), hits_addend: hits && { number: hits } }];
  await mesh.controlPlane.setSnapshot([
    listenerWith(limit(filter)),
    routes('orders', 'orders', { virtualHost: { rate_limits } }),
    ...[cluster('orders'), endpoints('orders', [backend])],
    ...[cluster('rls'), endpoints('rls', [{ port, address: `127.0.0.1:${port}` }])],
  ]);
  return { ...mesh, limiter };
}

t.test('HTTP requests are limited by a Go service, and refused once it is gone', async t => {
  const { xds, limiter } = await start(t, await startHttpBackend(t), 2);
  const dispatcher = new MeshDispatcher({ client: xds });
  t.teardown(() => dispatcher.destroy());
  const send = user => fetch('http://orders/', { dispatcher, headers: { 'x-user': user } });

  const first = await send('ann');
  t.equal((await first.json()).headers['x-counted'], 'shop');
  t.has(Object.fromEntries(first.headers), {
    'x-limiter': 'go',
    'x-ratelimit-limit': '4, 4;w=60;name="user"',
    'x-ratelimit-remaining': '2',
    'x-ratelimit-reset': '60',
  });
  t.same((await limiter.send('requests'))[0], {
    domain: 'shop',
    descriptors: [{ entries: [{ key: 'user', value: 'ann' }], hits_addend: '2' }],
  });
  t.equal((await send('ann')).status, 200);
  const refused = await send('ann');
  t.same([refused.status, await refused.text()], [429, 'slow down']);
  t.equal((await send('bob')).status, 200);

  await limiter.kill();
  t.equal((await send('bob')).status, 500);
});

t.test('gRPC calls are limited by a Go service, however many are made at once', async t => {
  const backend = await startBackend(t, 'blue');
  const { dial } = await start(t, backend);
  const caller = dial('orders');
  const metadata = { 'x-user': 'ann' };
  t.same(await caller.tally(50, { metadata }), { blue: 4, UNAVAILABLE: 46 });
  t.equal(backend.lastCall.metadata['x-counted'], 'shop');
  t.match(await caller.failure({ metadata }), {
    code: status.UNAVAILABLE,
    details: 'slow down',
    trailers: { 'x-limiter': 'go', 'x-envoy-ratelimited': 'true' },
  });
  t.equal(await caller.whoAnswers({ metadata: { 'x-user': 'bob' } }), 'blue');
});
