'use strict';

const { once } = require('node:events');
const { status } = require('@grpc/grpc-js');
const t = require('tap');
const {
  ExtensionConfigType,
  ListenerType,
  RouteConfigurationType,
  RuntimeType,
  XdsClient,
  register,
} = require('xds-mesh');
const {
  ControlPlane,
  ManualClock,
  listener,
  route,
  routes,
  service,
  withTtl,
} = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { createCaller } = require('../support/caller');
const { seededRandom, startMesh, testBothVariants } = require('../support/mesh');
const { ALWAYS, SESSION, accept, fault, listenerWith, typed } = require('./filter-configs');

const layer = (values, name = 'live') =>
  typed('envoy.service.runtime.v3.Runtime', { name, layer: values });
const rtds = (name, fields) => ({
  name,
  rtds_layer: { name, rtds_config: { ads: {}, ...fields } },
});
const fixed = (name, static_layer) => ({ name, static_layer });
const faulty = fields => listenerWith({ name: 'fault', typed_config: fault(fields) });

function bootstrapFor({ port }, api_type, layers) {
  const address = { socket_address: { address: '127.0.0.1', port_value: port } };
  const load_assignment = {
    cluster_name: 'xds',
    endpoints: [{ lb_endpoints: [{ endpoint: { address } }] }],
  };
  return {
    node: { id: 'test', cluster: 'test' },
    static_resources: { clusters: [{ name: 'xds', load_assignment }] },
    dynamic_resources: {
      ads_config: { api_type, grpc_services: [{ envoy_grpc: { cluster_name: 'xds' } }] },
      lds_config: { ads: {} },
      cds_config: { ads: {} },
    },
    layered_runtime: { layers },
  };
}

/** `orders` goes to the backend blue, and the cluster `canary` has green. */
async function start(t, { apiType = 'GRPC', layers = [rtds('live')] }, ...resources) {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  const [blue, green] = await Promise.all([startBackend(t, 'blue'), startBackend(t, 'green')]);
  await controlPlane.push(service('orders', [blue]), service('canary', [green]).slice(2));
  await controlPlane.push(resources);
  const clock = new ManualClock();
  const xds = new XdsClient({
    bootstrap: bootstrapFor(controlPlane, apiType, layers),
    logger: { warn() {} },
    random: seededRandom(),
    clock,
  });
  t.teardown(() => xds.close());
  register({ client: xds });
  return { controlPlane, clock, xds, orders: createCaller(t, 'xds:///orders') };
}

testBothVariants(t, 'a runtime key sets a route’s share of calls', async (t, apiType) => {
  const runtime_fraction = { runtime_key: 'shift.canary', default_value: ALWAYS };
  // Enough routes for them to be indexed.
  const others = ['/a', '/b', '/c'].map(path => route('orders', { match: { path } }));
  const shifting = route('canary', { match: { prefix: '', runtime_fraction } });
  const { controlPlane, orders } = await start(
    t,
    { apiType },
    routes('orders', [...others, shifting, route('orders')]),
  );
  const first = orders.whoAnswers();
  await controlPlane.waitForSubscription(RuntimeType, 'live');
  await accept(controlPlane, layer({ shift: { canary: 0 } }));
  t.equal(await first, 'blue', 'the first call waits for the layer');

  const quarter = { numerator: 2500, denominator: 'TEN_THOUSAND' };
  await accept(controlPlane, layer({ 'shift.canary': quarter }));
  const { green } = await orders.tally(200);
  t.ok(green > 30 && green < 70, `${green} of 200 is about a quarter`);

  await accept(controlPlane, layer({ 'shift.canary': 'soon' }));
  t.same(await orders.tally(10), { green: 10 }, 'a value of another kind leaves the default');
});

t.test('runtime keys set the weights of clusters, even one that has none', async t => {
  const split = route({ orders: 1, canary: 0 });
  split.route.weighted_clusters.runtime_key_prefix = 'split';
  const { controlPlane, orders } = await start(t, {}, layer({}), routes('orders', [split]));
  t.same(await orders.tally(10), { blue: 10 });
  await accept(controlPlane, layer({ split: { orders: 0, canary: '5' } }));
  t.same(await orders.tally(10), { green: 10 });
  await accept(controlPlane, layer({ split: { orders: 0 } }));
  t.same(await orders.tally(10), { blue: 10 }, 'with no weight left, the configured ones apply');
});

testBothVariants(t, 'a fault with a TTL ends after the control plane dies', async (t, apiType) => {
  const off = faulty({ abort: { grpc_status: status.ABORTED } });
  const { controlPlane, clock, orders } = await start(t, { apiType }, off, layer({}));
  t.equal(await orders.whoAnswers(), 'blue');

  await accept(controlPlane, withTtl(layer({ 'fault.http.abort.abort_percent': 100 }), 5000));
  clock.advance(4000);
  await controlPlane.heartbeat();
  await controlPlane.stop();
  clock.advance(4999);
  t.equal((await orders.call()).code, status.ABORTED);
  clock.advance(1);
  t.equal(await orders.whoAnswers(), 'blue');
});

t.test('every setting of a fault has a key, which the filter can rename', async t => {
  const { controlPlane, clock, orders } = await start(t, {}, layer({}));
  await orders.whoAnswers();
  const DEFAULTS = {
    delay_percent_runtime: 'fault.http.delay.fixed_delay_percent',
    delay_duration_runtime: 'fault.http.delay.fixed_duration_ms',
    abort_percent_runtime: 'fault.http.abort.abort_percent',
    abort_http_status_runtime: 'fault.http.abort.http_status',
    abort_grpc_status_runtime: 'fault.http.abort.grpc_status',
    max_active_faults_runtime: 'fault.http.max_active_faults',
  };
  const RENAMED = Object.fromEntries(Object.keys(DEFAULTS).map(field => [field, `my.${field}`]));
  for (const [keys, fields] of [
    [DEFAULTS, {}],
    [RENAMED, RENAMED],
  ]) {
    const set = (filter, values) => {
      const entries = Object.entries(values).map(([key, value]) => [keys[`${key}_runtime`], value]);
      return accept(
        controlPlane,
        faulty({ ...filter, ...fields }),
        layer(Object.fromEntries(entries)),
      );
    };
    const statuses = { abort_percent: 100, abort_http_status: 403, abort_grpc_status: 15 };
    await set({ abort: { http_status: 503 } }, statuses);
    t.equal((await orders.call()).code, status.PERMISSION_DENIED);
    await set({ abort: { grpc_status: 10 } }, statuses);
    t.equal((await orders.call()).code, status.DATA_LOSS);
    await set({ abort: { grpc_status: 10, percentage: ALWAYS } }, { abort_percent: 0 });
    t.equal(await orders.whoAnswers(), 'blue');

    const delays = { delay_percent: 100, delay_duration: 50, max_active_faults: 1 };
    await set({ delay: { fixed_delay: '1000s' } }, delays);
    const delayed = orders.call();
    t.equal(await orders.whoAnswers(), 'blue', 'the second call is over the limit');
    t.equal(delayed.settled, false);
    clock.advance(50);
    t.equal((await delayed).name, 'blue');
  }
});

t.test('calls go ahead once a silent layer’s fetch timeout has passed', async t => {
  const layers = [rtds('live', { initial_fetch_timeout: '2s' })];
  const { controlPlane, clock, xds, orders } = await start(t, { layers });
  const first = orders.call();
  const ready = xds.runtime.ready();
  await controlPlane.waitForSubscription(RuntimeType, 'live');
  await accept(controlPlane, listenerWith());
  t.equal(first.settled, false);
  clock.advance(2000);
  await ready;
  t.equal((await first).name, 'blue');
});

t.test('flags come from the last layer that has them, and fall back when it goes', async t => {
  const layers = [
    fixed('base', { cart: { size: 1, on: true }, pinned: 'base' }),
    rtds('live'),
    fixed('last', { pinned: 'last' }),
  ];
  const live = layer({ cart: { size: 2, on: ' FALSE' }, pinned: 'live', extra: { numerator: 50 } });
  const { controlPlane, xds } = await start(t, { apiType: 'DELTA_GRPC', layers }, live);
  const { runtime } = xds;
  const seen = [];
  for (const key of ['cart.size', 'extra']) {
    runtime
      .watch(key)
      .on('update', value => seen.push([key, value]))
      .on('remove', () => seen.push([key]));
  }
  await runtime.ready();
  t.equal(runtime.get('pinned'), 'last');
  t.equal(runtime.get('constructor'), undefined);
  t.equal(runtime.enabled('cart.on', true), false);
  t.same([runtime.enabled('none'), runtime.enabled('pinned', true)], [false, true]);
  const on = Array.from({ length: 1000 }, () => runtime.enabled('extra')).filter(Boolean).length;
  t.ok(on > 440 && on < 560, `${on} of 1000 is about half`);

  await accept(controlPlane, layer({ ...live.layer, unrelated: 1 }));
  await controlPlane.remove(live);
  t.equal(runtime.enabled('cart.on'), true);
  t.strictSame(seen, [
    ['cart.size', 2],
    ['extra', { numerator: 50, denominator: 100 }],
    ['cart.size', 1],
    ['extra'],
  ]);
});

t.test('a filter config of the wrong type is rejected before any call needs it', async t => {
  const config_discovery = { config_source: { ads: {} }, type_urls: [fault()['@type']] };
  const { controlPlane, xds } = await start(
    t,
    {},
    listenerWith({ name: 'chaos', config_discovery }),
  );
  xds.watch(ListenerType, 'orders');
  await controlPlane.waitForSubscription(ExtensionConfigType, 'chaos');
  const { errorDetail } = await controlPlane.push(
    typed('envoy.config.core.v3.TypedExtensionConfig', {
      name: 'chaos',
      typed_config: typed(SESSION),
    }),
  );
  t.match(errorDetail?.message, /StatefulSession.*`type_urls`/);
});

t.test('the routes of a discovered connection manager are asked for, dialled or not', async t => {
  const manager = listener('spare').api_listener.api_listener;
  const config_discovery = { config_source: { ads: {} }, type_urls: [manager['@type']] };
  const spare = typed('envoy.config.listener.v3.Listener', {
    name: 'spare',
    filter_chains: [{ filters: [{ name: 'http', config_discovery }] }],
  });
  const config = typed('envoy.config.core.v3.TypedExtensionConfig', {
    name: 'http',
    typed_config: manager,
  });
  const { controlPlane, orders } = await start(
    t,
    { apiType: 'DELTA_GRPC' },
    layer({}),
    spare,
    config,
  );
  await orders.whoAnswers();
  await controlPlane.waitForSubscription(RouteConfigurationType, 'spare');
  await accept(controlPlane, { ...spare, stat_prefix: 'changed' });
  await accept(controlPlane, layer({ a: 1 }));
  t.same(controlPlane.subscriptions(RouteConfigurationType), ['orders', 'spare']);
  await controlPlane.remove(spare);
  await controlPlane.waitForUnsubscription(RouteConfigurationType, 'spare');
});

t.test('closing the client ends a wait for the layers', async t => {
  const { xds } = await start(t, {});
  const ready = t.rejects(xds.runtime.ready(), { code: 'CLIENT_CLOSED' });
  await xds.close();
  await ready;
  t.throws(() => xds.runtime.watch('a'), { code: 'CLIENT_CLOSED' });
});

t.test('a bad layer is rejected by its key, under any bootstrap', async t => {
  const { controlPlane, xds } = await startMesh(t);
  await controlPlane.push(layer({ a: { b: 1 } }));
  const [{ values }] = await once(xds.watch(RuntimeType, 'live'), 'update');
  t.same({ ...values }, { 'a.b': 1 });
  await xds.runtime.ready();
  t.equal(xds.runtime.get('a.b'), undefined, 'it is not a layer of this bootstrap');

  const many = Object.fromEntries(Array.from({ length: 200 }, (_, i) => [i, 1]));
  for (const [bad, problem] of [
    [{ a: { b: [1] } }, /layer\["a.b"\] must be a string/],
    [{ a: null }, /layer\["a"\] must be a string/],
    [{ a: { numerator: -1 } }, /numerator/],
    [{ a: { numerator: 1, denominator: 100 } }, /denominator that is not one of HUNDRED/],
    [{ ['k'.repeat(100_000)]: many }, /limit of 16 MiB/],
  ]) {
    t.match((await controlPlane.push(layer(bad))).errorDetail?.message, problem);
  }
  const bootstrap = bootstrapFor(controlPlane, 'GRPC', [fixed('base', { a: [] })]);
  t.throws(() => new XdsClient({ bootstrap }), { code: 'BOOTSTRAP_INVALID', message: /\["a"\]/ });
});
