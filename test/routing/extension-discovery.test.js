'use strict';

const { once } = require('node:events');
const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { ExtensionConfigType, ListenerType } = require('xds-mesh');
const { route, routes, service, withTtl } = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { until } = require('../support/caller');
const { startMesh, testBothVariants } = require('../support/mesh');
const configs = require('./filter-configs');

const { ALWAYS, FAULT, ROUTER, SESSION, abort, accept, fault, listenerWith, typed } = configs;
const MANAGER = 'envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager';
const WASM = 'envoy.extensions.filters.http.wasm.v3.Wasm';

const config = (name, typed_config) =>
  typed('envoy.config.core.v3.TypedExtensionConfig', { name, typed_config });
const discovered = (name, fields, types = [FAULT]) => ({
  name,
  config_discovery: {
    config_source: { ads: {} },
    type_urls: types.map(type => `type.googleapis.com/${type}`),
    ...fields,
  },
});

async function start(t, options, ...filters) {
  const mesh = await startMesh(t, { manualClock: true, ...options });
  const blue = await startBackend(t, 'blue');
  await mesh.controlPlane.push(service('orders', [blue]).slice(1), listenerWith(...filters));
  return { ...mesh, orders: mesh.client('orders') };
}

testBothVariants(t, 'calls wait for a filter’s config, and follow it', async (t, apiType) => {
  const { controlPlane, orders } = await start(
    t,
    { apiType },
    discovered('chaos', { default_config: fault() }),
  );
  const first = orders.call();
  await controlPlane.waitForSubscription(ExtensionConfigType, 'chaos');
  await accept(controlPlane, config('chaos', abort(status.ABORTED)));
  t.equal((await first).code, status.ABORTED, 'the default does not serve while it warms');

  const { errorDetail } = await controlPlane.push(config('chaos', typed(SESSION)));
  t.match(errorDetail?.message, /"chaos": typed_config has type .*StatefulSession.*`type_urls`/);
  t.equal((await orders.call()).code, status.ABORTED, 'the last good config serves');

  await accept(controlPlane, config('chaos', fault()));
  t.equal(await orders.whoAnswers(), 'blue');

  await accept(controlPlane, listenerWith());
  await controlPlane.waitForUnsubscription(ExtensionConfigType, 'chaos');
});

testBothVariants(t, 'a default serves without warming, and after expiry', async (t, apiType) => {
  const { controlPlane, clock, orders } = await start(
    t,
    { apiType },
    discovered('chaos', { default_config: fault(), apply_default_config_without_warming: true }),
  );
  t.equal(await orders.whoAnswers(), 'blue');
  await controlPlane.waitForSubscription(ExtensionConfigType, 'chaos');
  await accept(controlPlane, withTtl(config('chaos', abort(status.ABORTED)), 5000));
  await controlPlane.stop();
  t.equal((await orders.call()).code, status.ABORTED);
  clock.advance(5000);
  await orders.untilAnswers('blue');
});

t.test('with no config and no default, only the routes that use the filter fail', async t => {
  const { controlPlane, orders } = await start(t, { apiType: 'DELTA_GRPC' }, discovered('chaos'));
  const exempt = route('orders', {
    match: { path: '/a.B/Exempt' },
    typed_per_filter_config: { chaos: configs.wrapped({ disabled: true }) },
  });
  await controlPlane.push(config('chaos', fault()), routes('orders', [exempt, route('orders')]));
  t.equal(await orders.whoAnswers(), 'blue');

  await controlPlane.remove(config('chaos'));
  t.match(await orders.failure(), {
    code: status.UNAVAILABLE,
    details: /Filter "chaos" of Listener "orders" has no config.*was removed/,
  });
  t.notMatch((await orders.call({ path: '/a.B/Exempt' })).details, /chaos/);

  await controlPlane.push(config('chaos', fault()));
  t.equal(await orders.whoAnswers(), 'blue');
});

t.test('a config that never comes gives way to the default', async t => {
  const filter = discovered('chaos', { default_config: abort(status.ABORTED) });
  const { controlPlane, clock, orders } = await start(t, {}, filter);
  const first = orders.call();
  await controlPlane.waitForSubscription(ExtensionConfigType, 'chaos');
  clock.advance(15_000);
  t.equal((await first).code, status.ABORTED);
});

t.test('while a Listener warms, the one before it serves and follows its own configs', async t => {
  const { controlPlane, orders } = await start(t, {}, discovered('old'));
  await controlPlane.push(config('old', fault()));
  t.equal(await orders.whoAnswers(), 'blue');

  await accept(controlPlane, listenerWith(discovered('new')));
  await controlPlane.waitForSubscription(ExtensionConfigType, 'new');
  t.equal(await orders.whoAnswers(), 'blue');
  await accept(controlPlane, config('old', abort(status.ABORTED)));
  t.equal((await orders.call()).code, status.ABORTED);

  await accept(controlPlane, config('new', abort(status.DATA_LOSS)));
  t.equal((await orders.call()).code, status.DATA_LOSS);
  await controlPlane.waitForUnsubscription(ExtensionConfigType, 'old');
});

t.test('a config expires even while new routes are stuck warming', async t => {
  const filter = discovered('chaos', { default_config: fault() });
  const { controlPlane, clock, xds, orders } = await start(t, {}, filter);
  await controlPlane.push(withTtl(config('chaos', abort(status.ABORTED)), 5000));
  await xds.ready('orders');
  await accept(controlPlane, routes('orders', 'never-sent'));
  await controlPlane.stop();
  t.equal((await orders.call()).code, status.ABORTED);
  clock.advance(5000);
  await orders.untilAnswers('blue');
});

t.test('a running call keeps the config that it started with', async t => {
  const { controlPlane, clock, orders } = await start(t, {}, discovered('chaos'));
  await controlPlane.push(config('chaos', fault()));
  await orders.whoAnswers();
  const delay = { fixed_delay: '1s', percentage: ALWAYS };
  await accept(controlPlane, config('chaos', { ...abort(status.ABORTED), delay }));
  const running = orders.call();
  await accept(controlPlane, config('chaos', fault()));
  t.equal(await orders.whoAnswers(), 'blue');
  clock.advance(1000);
  t.equal((await running).code, status.ABORTED);
});

t.test(
  'a config that was accepted for a watch does not serve a filter of another type',
  async t => {
    const { controlPlane, xds, orders } = await start(t, {}, discovered('chaos'));
    await controlPlane.push(config('chaos', typed(SESSION)));
    const [value] = await once(xds.watch(ExtensionConfigType, 'chaos'), 'update');
    t.match(value, { name: 'chaos', type: SESSION });
    t.match((await orders.failure()).details, /"chaos".*has no config.*`type_urls`/);
  },
);

t.test('an unsupported config is rejected, unless its filter is optional', async t => {
  const filter = discovered('plugin', {}, [FAULT, WASM]);
  const { controlPlane, orders } = await start(t, {}, filter);
  await controlPlane.push(config('plugin', abort(status.ABORTED)));
  await orders.failure();
  const { errorDetail } = await controlPlane.push(config('plugin', typed(WASM)));
  t.match(errorDetail?.message, /Wasm.*not supported/);

  await accept(controlPlane, listenerWith({ ...filter, is_optional: true }));
  await accept(controlPlane, config('plugin', typed(WASM)));
  t.equal(await orders.whoAnswers(), 'blue');
});

t.test('a Listener whose config_discovery cannot work is rejected', async t => {
  const { controlPlane, xds } = await start(t, {});
  const watch = xds.watch(ListenerType, 'orders');
  await once(watch, 'update');
  const cases = [
    [discovered('a', {}, []), /config_discovery.type_urls needs at least one/],
    [discovered('a', {}, [WASM]), /type_urls\[0\] has type .*not supported/],
    [discovered('a', { config_source: undefined }), /config_source is required/],
    [discovered('a', { apply_default_config_without_warming: true }), /default_config is required/],
    [discovered('a', { default_config: typed(SESSION) }), /default_config has type .*`type_urls`/],
    [discovered('a', {}, [ROUTER, FAULT]), /mixes the router/],
    [discovered('a', {}, [ROUTER]), /follows the router/],
    [discovered('a', {}, [FAULT, MANAGER]), /not an HTTP filter/],
    [discovered('*'), /would subscribe to everything/],
    [{ ...discovered('a'), typed_config: fault() }, /together with typed_config/],
  ];
  for (const [filter, problem] of cases) {
    t.match((await controlPlane.push(listenerWith(filter))).errorDetail?.message, problem);
  }
  await accept(controlPlane, listenerWith({ ...discovered('a', {}, [WASM]), is_optional: true }));
});

testBothVariants(t, 'a connection manager can be discovered too', async (t, apiType) => {
  const { controlPlane, clock, orders } = await start(t, { apiType, profile: 'envoy' });
  const manager = (...filters) => listenerWith(...filters).api_listener.api_listener;
  const filter = discovered('http', {}, [MANAGER]);
  await controlPlane.push(
    typed('envoy.config.listener.v3.Listener', {
      name: 'orders',
      filter_chains: [{ filters: [filter] }],
    }),
    config('http', manager()),
    config('chaos', abort(status.ABORTED)),
  );
  t.equal(await orders.whoAnswers(), 'blue');

  await accept(controlPlane, withTtl(config('http', manager(discovered('chaos'))), 5000));
  await until(async () => (await orders.call()).code === status.ABORTED);

  await controlPlane.stop();
  clock.advance(5000);
  await orders.untilFails(/Filter "http" of Listener "orders" has no config.*expired/);
});

t.test('a config that was dropped a moment ago serves again during an outage', async t => {
  const { controlPlane, xds, resource } = await start(
    t,
    { manualClock: false },
    discovered('chaos'),
  );
  await controlPlane.push(config('chaos', fault()));
  const first = xds.watchTarget('orders');
  await once(first, 'update');
  await controlPlane.stop();
  await until(() => xds.dump().servers[0].error, 'the outage');
  first.close();
  await until(() => !resource(ExtensionConfigType, 'chaos'), 'the config to be dropped');
  t.match(await xds.ready('orders'), { listener: { http: { filters: [{ name: 'chaos' }] } } });
});
