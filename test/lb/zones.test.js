'use strict';

// What only an Envoy bootstrap can turn on: zone-aware routing, and the runtime keys of policies.
const t = require('tap');
const { MeshDispatcher } = require('xds-mesh/http');
const {
  ControlPlane,
  ManualClock,
  cluster,
  endpoints,
  listener,
  routes,
} = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { edsCluster } = require('../support/clusters');
const { startEnvoyClient } = require('../support/envoy');
const { ORDERS, hold, startHttpBackends, typed } = require('../support/http-upstream');
const { seededRandom } = require('../support/mesh');
const { adsBootstrap } = require('../support/proxy');
const { scratch } = require('../support/scratch');

async function start(t, fields, clock) {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  const bootstrap = { ...adsBootstrap(controlPlane, 'DELTA_GRPC'), ...fields };
  const { xds } = startEnvoyClient(t, scratch(t), bootstrap, { random: seededRandom(), clock });
  const dispatcher = new MeshDispatcher({ client: xds });
  t.teardown(() => dispatcher.destroy());
  await controlPlane.push(listener('orders'), routes('orders', 'orders'));
  const whoAnswers = async () => (await (await fetch(ORDERS, { dispatcher })).json()).backend;
  return { xds, whoAnswers, push: (...resources) => controlPlane.push(...resources) };
}

function zoneAware(zone_aware_lb_config) {
  const typed_config = typed('extensions.load_balancing_policies.round_robin.v3.RoundRobin', {
    locality_lb_config: { zone_aware_lb_config: { min_cluster_size: 1, ...zone_aware_lb_config } },
  });
  return { load_balancing_policy: { policies: [{ typed_extension_config: { typed_config } }] } };
}

/** The callers in each zone. They are only counted, so nothing listens there. */
function fleet(sizes) {
  return Object.entries(sizes).map(([zone, length], row) => ({
    zone,
    backends: Array.from({ length }, (_, i) => `127.0.9.${10 * row + i + 1}:1`),
  }));
}

t.test('zone-aware routing keeps requests near, as far as even load allows', async t => {
  const [a, b, c] = await startHttpBackends(t, 'a', 'b', 'c');
  const { xds, push, whoAnswers } = await start(t, {
    node: { id: 'envoy', cluster: 'test', locality: { zone: 'a' } },
    cluster_manager: { local_cluster_name: 'fleet' },
  });
  const zones = [a, b, c].map(backend => ({ zone: backend.name, backends: [backend] }));
  await push(edsCluster('orders', zones, zoneAware()), edsCluster('fleet', [], zoneAware()));
  await whoAnswers();

  for (const [title, callers, settings, expected] of [
    ['callers are spread as endpoints are', { a: 1, b: 1, c: 1 }, {}, [1, 0, 0]],
    ['the excess goes where there is room', { a: 4, b: 2 }, {}, [0.5, 0, 0.5]],
    ['forced', { a: 4, b: 2 }, { force_local_zone: {} }, [1, 0, 0]],
    ['too few to force', { a: 4, b: 2 }, { force_local_zone: { min_size: 2 } }, [0.5, 0, 0.5]],
    ['for some', { a: 1, b: 1, c: 1 }, { routing_enabled: { value: 25 } }, [0.5, 0.25, 0.25]],
    ['a small cluster', { a: 1, b: 1, c: 1 }, { min_cluster_size: 4 }, [1 / 3, 1 / 3, 1 / 3]],
    ['a caller that is not listed', { b: 1, c: 1 }, {}, [1 / 3, 1 / 3, 1 / 3]],
  ]) {
    await push(cluster('orders', zoneAware(settings)), endpoints('fleet', fleet(callers)));
    const { clusters } = await xds.explain('orders');
    const shareOf = ({ address }) =>
      clusters[0].endpoints.find(each => each.address === address).share;
    const rounded = share => share.toFixed(3);
    t.same([a, b, c].map(shareOf).map(rounded), expected.map(rounded), title);
    if (!expected.includes(0)) continue;
    const reached = new Set();
    for (let i = 0; i < 16; i++) reached.add(await whoAnswers());
    t.same(
      [...reached].sort(),
      ['a', 'b', 'c'].filter((_, i) => expected[i] > 0),
    );
  }

  const callers = fleet({ a: 1, b: 1, c: 1 });
  callers[0].backends = [{ address: callers[0].backends[0], weight: 4 }];
  for (const [locality_basis, kept] of Object.entries({
    HEALTHY_HOSTS_NUM: 1,
    HEALTHY_HOSTS_WEIGHT: 0.5,
  })) {
    await push(cluster('orders', zoneAware({ locality_basis })), endpoints('fleet', callers));
    const { clusters } = await xds.explain('orders');
    const { share } = clusters[0].endpoints.find(({ address }) => address === a.address);
    t.equal(share.toFixed(3), kept.toFixed(3), locality_basis);
  }

  await push(
    cluster('orders', zoneAware({ force_local_zone: {} })),
    endpoints('fleet', fleet({ a: 1 })),
  );
  t.equal(await whoAnswers(), 'a');
  const more = fleet({ b: 3, c: 2 });
  await push(edsCluster('orders', [zones[0], ...more]), endpoints('fleet', fleet({ a: 1, b: 5 })));
  for (let i = 0; i < 6; i++) t.equal(await whoAnswers(), 'a', 'six endpoints need no setting');
  await push(edsCluster('orders', zones, zoneAware({ force_local_zone: {} })));
  a.close();
  await until(() => whoAnswers().catch(() => {}), 'another zone to take over');
});

t.test("a runtime key overrides least request's bias", async t => {
  const [heavy, light] = await startHttpBackends(t, 'heavy', 'light');
  const layers = [{ name: 'static', static_layer: { orders: { bias: 0 } } }];
  const { push, whoAnswers } = await start(t, { layered_runtime: { layers } });
  const active_request_bias = { default_value: 100, runtime_key: 'orders.bias' };
  const members = [{ address: heavy.address, weight: 5 }, light];
  await push(
    edsCluster('orders', members, {
      lb_policy: 'LEAST_REQUEST',
      least_request_lb_config: { active_request_bias },
    }),
  );
  const held = [heavy, light].map(hold);
  const answers = Array.from({ length: 12 }, whoAnswers);
  await until(() => held.flat().length === 12);
  t.equal(held[0].length, 10, 'with no bias, weights alone decide');
  for (const answer of held.flat()) answer();
  await Promise.all(answers);
});

t.test("a runtime key overrides slow start's aggression", async t => {
  const [old, fresh] = await startHttpBackends(t, 'old', 'fresh');
  const clock = new ManualClock();
  const layers = [{ name: 'static', static_layer: { orders: { aggression: 0.5 } } }];
  const { push, whoAnswers } = await start(t, { layered_runtime: { layers } }, clock);
  const aggression = { default_value: 100, runtime_key: 'orders.aggression' };
  const round_robin_lb_config = { slow_start_config: { slow_start_window: '10s', aggression } };
  await push(edsCluster('orders', [old], { round_robin_lb_config }));
  await whoAnswers();
  clock.advance(10_000);
  await push(endpoints('orders', [old, fresh]));
  await until(async () => (await whoAnswers()) === 'fresh');
  clock.advance(5000);
  let count = 0;
  for (let i = 0; i < 20; i++) if ((await whoAnswers()) === 'fresh') count++;
  t.ok(Math.abs(count - 4) <= 1, `halfway it has a quarter of its weight, and ${count} of 20`);
});
