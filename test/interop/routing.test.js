'use strict';

const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { ClusterType, EndpointsType, ListenerType, RouteConfigurationType } = require('xds-mesh');
const {
  ManualClock,
  cluster,
  endpoints,
  listener,
  route,
  routes,
  service,
} = require('xds-mesh/testing');
const { startBackend, startBackends } = require('../support/backend');
const { until } = require('../support/caller');
const { testBothVariants } = require('../support/mesh');
const { startGoMesh } = require('./support/mesh');

const TYPES = [ListenerType, RouteConfigurationType, ClusterType, EndpointsType];

/** `xds:///orders`, sending everything to one cluster with one backend. */
const ordersVia = (name, backend) => [
  listener('orders'),
  routes('orders', name),
  cluster(name),
  endpoints(name, [backend]),
];

for (const ads of [false, true]) {
  t.test(`a snapshot cache with ads=${ads}`, async t => {
    testBothVariants(t, 'routes a call, and gets an ACK for each type', async (t, apiType) => {
      const { controlPlane, dial, warnings } = await startGoMesh(t, { apiType, ads });
      const blue = await startBackend(t, 'blue');
      const version = await controlPlane.setSnapshot(service('orders', [blue]));

      t.equal(await dial('orders').whoAnswers(), 'blue');

      const expected = apiType === 'GRPC' ? { variant: 'sotw', version } : { variant: 'delta' };
      for (const type of TYPES) {
        t.hasStrict(await controlPlane.replyTo(type, version), { ...expected, error: null });
      }
      t.strictSame(warnings, []);
    });

    testBothVariants(t, 'replaces endpoints under load, failing no call', async (t, apiType) => {
      const { controlPlane, dial } = await startGoMesh(t, { apiType, ads });
      const backends = await startBackends(t, 'a', 'b', 'c');
      await controlPlane.setSnapshot(service('orders', [backends[0]]));
      const orders = dial('orders');
      const load = orders.startLoad();
      await load.more(10, 'a');

      for (let step = 1; step <= 10; step++) {
        const next = backends[step % backends.length];
        await controlPlane.setSnapshot(service('orders', [next]));
        await load.more(10, next.name);
      }

      t.strictSame((await load.stop()).failures, []);
      t.strictSame(await orders.tally(20), { b: 20 });
    });

    // Without ads the four responses come in any order, so the deletion often precedes the route.
    testBothVariants(
      t,
      'moves a route to a new cluster and deletes the old one at once, failing no call',
      async (t, apiType) => {
        const { controlPlane, dial } = await startGoMesh(t, { apiType, ads });
        const backends = await startBackends(t, 'a', 'b', 'c');
        await controlPlane.setSnapshot(ordersVia('a', backends[0]));
        const orders = dial('orders');
        const load = orders.startLoad();
        await load.more(10, 'a');

        for (let step = 1; step <= 10; step++) {
          const next = backends[step % backends.length];
          await controlPlane.setSnapshot(ordersVia(next.name, next));
          await load.more(10, next.name);
        }

        t.strictSame((await load.stop()).failures, []);
        t.strictSame(await orders.tally(20), { b: 20 });
        t.strictSame(controlPlane.nacks, []);
      },
    );
  });
}

testBothVariants(t, 'matchers and weights that Go encoded are obeyed', async (t, apiType) => {
  const { controlPlane, dial } = await startGoMesh(t, { apiType });
  const backends = await startBackends(t, 'path', 'regex', 'header', 'left', 'right');
  const headers = [{ name: 'x-tier', range_match: { start: '-5', end: '5' } }];
  const table = routes('orders', [
    route('path', { match: { path: '/shop.Orders/Get' } }),
    route('regex', { match: { safe_regex: { regex: '.*/List[0-9]+' } } }),
    route('header', { match: { prefix: '', headers } }),
    route({ left: 1, right: 1 }),
  ]);
  await controlPlane.setSnapshot([
    listener('orders', { routes: table }),
    backends.map(backend => [cluster(backend.name), endpoints(backend.name, [backend])]),
  ]);
  const orders = dial('orders');

  t.equal(await orders.whoAnswers({ path: '/shop.Orders/Get' }), 'path');
  t.equal(await orders.whoAnswers({ path: '/shop.Orders/List2' }), 'regex');
  t.equal(await orders.whoAnswers({ metadata: { 'x-tier': '-5' } }), 'header');
  const rest = await orders.tally(60, { metadata: { 'x-tier': '5' } });
  t.strictSame(Object.keys(rest).sort(), ['left', 'right']);
});

testBothVariants(t, 'a call made before the first snapshot waits for it', async (t, apiType) => {
  const { controlPlane, dial } = await startGoMesh(t, { apiType });
  const blue = await startBackend(t, 'blue');
  const answer = dial('orders').whoAnswers();
  await until(() => controlPlane.requests.length > 0);

  await controlPlane.setSnapshot(service('orders', [blue]));

  t.equal(await answer, 'blue');
});

testBothVariants(t, 'a second target joins the stream at the same version', async (t, apiType) => {
  const { controlPlane, dial } = await startGoMesh(t, { apiType });
  const [blue, green] = await startBackends(t, 'blue', 'green');
  await controlPlane.setSnapshot([service('orders', [blue]), service('users', [green])]);
  const orders = dial('orders');

  t.equal(await orders.whoAnswers(), 'blue');
  t.equal(await dial('users').whoAnswers(), 'green');
  t.equal(await orders.whoAnswers(), 'blue');
  t.equal(new Set(controlPlane.requests.map(request => request.stream)).size, 1);
});

t.test('when ads=true withholds a Listener, the failed call says that it may be so', async t => {
  const clock = new ManualClock();
  const { controlPlane, dial } = await startGoMesh(t, { ads: true, clock });
  const blue = await startBackend(t, 'blue');
  await controlPlane.setSnapshot([service('orders', [blue]), service('users', [blue])]);
  const call = dial('orders').call();
  await until(() => controlPlane.requests.length > 0);

  await until(() => {
    clock.advance(1_000);
    return call.settled;
  });

  const { code, details } = await call;
  t.equal(code, status.UNAVAILABLE);
  t.match(details, /Listener.*orders/);
  t.match(details, `127.0.0.1:${controlPlane.port}`);
  t.match(details, /ADS mode/);
  t.strictSame(controlPlane.responses, []);
});
