'use strict';

const { once } = require('node:events');
const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { ClusterType, RouteConfigurationType, XdsClient, register } = require('xds-mesh');
const { ScopedRouteConfigurationType, VirtualHostType } = require('xds-mesh');
const { ManualClock, cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');
const { startBackends } = require('../support/backend');
const { createCaller, until } = require('../support/caller');
const { startMesh, testBothVariants } = require('../support/mesh');
const { ScriptedServer } = require('../support/scripted-server');
const { encodeAny } = require('../../dist/wire/json');
const { ALWAYS, abort, accept, fault, listenerWith } = require('./filter-configs');

const ADS = { ads: {} };
const TENANT = { name: 'X-Tenant', index: 0 };
const as = (tenant, options) => ({ metadata: { 'x-tenant': tenant }, ...options });
const clustersOf = backends => backends.map(b => [cluster(b.name), endpoints(b.name, [b.address])]);
const limited = (to, seconds) =>
  route(to, { action: { max_stream_duration: { max_stream_duration: `${seconds}s` } } });

const scopeFields = (name, key, to, fields) => ({
  name,
  key: { fragments: [key].flat().map(string_key => ({ string_key })) },
  [typeof to === 'string' ? 'route_configuration_name' : 'route_configuration']: to,
  ...fields,
});
const scope = (...args) => ({
  '@type': ScopedRouteConfigurationType.typeUrl,
  ...scopeFields(...args),
});
const inline = to => ({ virtual_hosts: [{ name: 'all', domains: ['*'], routes: [route(to)] }] });

/** The Listener `orders`, with the scopes in `list`, or else with SRDS. */
function scopedListener({ extractors = [TENANT], list, filters = [] } = {}) {
  const result = listenerWith(...filters);
  const manager = result.api_listener.api_listener;
  delete manager.rds;
  manager.scoped_routes = {
    name: 'tenants',
    scope_key_builder: { fragments: extractors.map(e => ({ header_value_extractor: e })) },
    rds_config_source: ADS,
    ...(list
      ? { scoped_route_configurations_list: { scoped_route_configurations: list } }
      : { scoped_rds: { scoped_rds_config_source: ADS } }),
  };
  return result;
}

/** A mesh with the clusters and routes `blue` and `green`. */
async function start(t, options) {
  const mesh = await startMesh(t, options);
  const backends = await startBackends(t, 'blue', 'green');
  await mesh.controlPlane.push(clustersOf(backends), routes('blue'), routes('green'));
  return { ...mesh, blue: backends[0], orders: mesh.dial('orders') };
}

testBothVariants(t, 'a call is routed by its scope, as scopes come and go', async (t, apiType) => {
  const { controlPlane, orders, xds } = await start(t, { apiType });
  const b = scope('b', 'two', inline('green'));
  await controlPlane.push(scopedListener(), scope('a', 'one', 'blue'), b);
  t.equal(await orders.whoAnswers(as('one')), 'blue');
  t.equal(await orders.whoAnswers(as(['two', 'one'])), 'green', 'the first value counts');
  const [watched] = await once(xds.watch(ScopedRouteConfigurationType, '*'), 'update');
  t.match(watched, { name: 'a', key: ['one'], routes: 'blue', onDemand: false });

  const unknown = await orders.failure(as('s3cret'));
  t.match(unknown, { code: status.UNAVAILABLE, details: /No scope .*"tenants".*"x-tenant"/ });
  t.notMatch(unknown.details, 's3cret');
  t.match((await orders.failure()).details, 'header "x-tenant" is missing');

  const waiting = orders.whoAnswers(as('three', { waitForReady: true }));
  await accept(controlPlane, scope('c', 'three', 'green'));
  t.equal(await waiting, 'green');
  await controlPlane.remove(b);
  await orders.untilFails(/No scope/, as('two'));
  t.equal(await orders.whoAnswers(as('one')), 'blue');
});

t.test('a key is built from elements of several headers', async t => {
  const { controlPlane, orders } = await start(t);
  const extractors = [
    { name: 'x-a', element_separator: ';', element: { key: 'vip', separator: '=' } },
    { name: 'x-b', element_separator: ',', index: 1 },
    { name: ':authority' },
  ];
  const list = [
    scopeFields('a', ['1=2', 'y', 'orders'], 'blue'),
    scopeFields('b', ['', '', 'orders'], inline('green')),
  ];
  await controlPlane.push(scopedListener({ extractors, list }));
  const sent = (a, b) => ({ metadata: { 'x-a': a, 'x-b': b } });
  t.equal(await orders.whoAnswers(sent('vips=0;;vip=1=2;vip=3', 'x,y')), 'blue');
  t.equal(await orders.whoAnswers(sent('vip', 'x,')), 'green');
  t.match((await orders.failure(sent('vip', 'x'))).details, 'header "x-b"');

  const a = scopeFields('a', 'one', 'blue');
  for (const [options, problem] of [
    [{ list: [a, { ...a, name: 'b' }] }, 'configurations[1].key conflicts with that of "a"'],
    [{ list: [a, scopeFields('a', 'two', 'blue')] }, 'name repeats "a"'],
    [{ list: [scopeFields('a', [], 'blue')] }, 'key.fragments is required'],
    [{ list: [scopeFields('a', 'one', '')] }, 'route_configuration_name is required'],
    [{ extractors: [] }, 'scope_key_builder.fragments is required'],
    [{ extractors: [{ name: 'x', element_separator: ';' }] }, 'needs `index` or `element`'],
    [{ extractors: [{ name: 'x', index: 1 }] }, 'index must be 0'],
  ]) {
    t.match((await controlPlane.push(scopedListener(options))).errorDetail?.message, problem);
  }
  t.equal(await orders.whoAnswers(sent('vip', 'x,')), 'green');
});

testBothVariants(t, 'a key in use is refused, but keys may change hands', async (t, apiType) => {
  const { controlPlane, orders } = await start(t, { apiType });
  const c = scope('c', 'three', 'blue');
  await controlPlane.push(
    scopedListener(),
    scope('a', 'one', 'blue'),
    scope('b', 'two', 'green'),
    c,
  );
  t.equal(await orders.whoAnswers(as('one')), 'blue');

  // `a` cannot move, so it keeps the key that `b` wanted.
  const nack = await controlPlane.push(scope('b', 'one', 'green'), scope('a', 'three', 'blue'));
  t.match(nack.errorDetail?.message, '"a": key conflicts with that of "c"');
  t.match(nack.errorDetail?.message, '"b": key conflicts with that of "a"');
  t.equal(await orders.whoAnswers(as('one')), 'blue');
  t.equal(await orders.whoAnswers(as('two')), 'green');

  await accept(controlPlane, scope('a', 'two', 'blue'), scope('b', 'one', 'green'));
  await orders.untilAnswers('green', as('one'));
  await orders.untilAnswers('blue', as('two'));
  await controlPlane.remove(c);
  await accept(controlPlane, scope('d', 'three', 'green'));
  t.equal(await orders.whoAnswers(as('three')), 'green');
});

t.test('an on-demand scope is fetched by its first call, and holds up no other', async t => {
  const { controlPlane, orders, xds, blue } = await start(t, { apiType: 'DELTA_GRPC' });
  const lazy = name => scope(name, name, name, { on_demand: true });
  const filters = [{ name: 'fault', typed_config: fault() }];
  const scopes = [scope('a', 'one', 'green'), lazy('retried'), lazy('faulty')];
  await controlPlane.push(scopedListener({ filters }), scopes);
  const snapshot = await xds.ready('orders');
  t.same([...snapshot.clusters.keys()], ['green']);
  t.equal(snapshot.scopes.get('a').virtualHost.routes.length, 1);
  t.equal(snapshot.scopes.get('retried').virtualHost, undefined);
  for (let i = 0; i < 20; i++) await orders.failure(as(`stranger-${i}`));
  t.same(controlPlane.subscriptions(RouteConfigurationType), ['green']);

  const [retried, faulty] = [orders.call(as('retried')), orders.call(as('faulty'))];
  const late = await orders.failure(as('retried', { timeoutMs: 50 }));
  t.equal(late.code, status.DEADLINE_EXCEEDED);
  t.equal(await orders.whoAnswers(as('one')), 'green');
  await controlPlane.waitForSubscription(RouteConfigurationType, 'faulty');

  blue.failWith(status.UNAVAILABLE, { times: 1 });
  await controlPlane.push(
    routes('retried', [route('blue', { action: { retry_policy: { retry_on: 'unavailable' } } })]),
    routes('faulty', [
      route('blue', { typed_per_filter_config: { fault: abort(status.ABORTED) } }),
    ]),
  );
  t.equal((await retried).name, 'blue');
  t.equal(blue.calls.length, 2);
  t.equal((await faulty).code, status.ABORTED);
});

t.test("a call that waited for its routes has its route's timeout, wherever it is", async t => {
  const { controlPlane, orders, blue } = await start(t);
  const delay = fault({ delay: { fixed_delay: '60s', percentage: ALWAYS } });
  const tables = {
    stream: limited('blue', 0.5),
    pick: limited('absent', 0.05),
    filter: { ...limited('blue', 0.05), typed_per_filter_config: { fault: delay } },
  };
  await controlPlane.push(
    scopedListener({ filters: [{ name: 'fault', typed_config: fault() }] }),
    Object.entries(tables).map(([name, only]) => [
      scope(name, name, name, { on_demand: true }),
      routes(name, [only]),
    ]),
  );
  blue.hold();
  for (const name of Object.keys(tables)) {
    const { code } = await orders.failure(as(name, { timeoutMs: Infinity }));
    t.equal(code, status.DEADLINE_EXCEEDED, name);
  }
  t.ok(
    blue.calls.every(call => call.deadline < Infinity),
    'the server is told',
  );
});

t.test(
  'a wait-for-ready call that no route matched has the timeout of the one that comes',
  async t => {
    const { controlPlane, orders, blue } = await start(t);
    blue.hold();
    const elsewhere = route('blue', { match: { path: '/other' } });
    await controlPlane.push(listener('orders'), routes('orders', [elsewhere]));
    await orders.untilFails(/No route/);
    const call = orders.failure({ waitForReady: true, timeoutMs: Infinity });
    await orders.failure();
    await controlPlane.push(routes('orders', [limited('blue', 0.05)]));
    t.equal((await call).code, status.DEADLINE_EXCEEDED);
  },
);

testBothVariants(
  t,
  'no call fails as routes become scoped, move, and go back',
  async (t, apiType) => {
    const { controlPlane, orders } = await start(t, { apiType });
    await controlPlane.push(listener('orders', { routes: 'blue' }));
    const load = orders.startLoad(as('one'));
    await load.more(5, 'blue');
    await accept(controlPlane, scope('a', 'one', 'soon'), scopedListener());
    await controlPlane.waitForSubscription(RouteConfigurationType, 'soon');
    await load.more(10, 'blue');
    await accept(controlPlane, routes('soon', 'green'));
    await load.more(10, 'green');
    await controlPlane.waitForUnsubscription(ClusterType, 'blue');

    await accept(controlPlane, scope('a', 'one', 'later'));
    await load.more(10, 'green');
    await accept(controlPlane, routes('later', 'blue'));
    await load.more(10, 'blue');
    await accept(controlPlane, scopedListener({ list: [scopeFields('z', 'one', 'green')] }));
    await load.more(10, 'green');

    await accept(controlPlane, listener('orders'));
    await load.more(10, 'green');
    await accept(controlPlane, routes('orders', 'blue'));
    await load.more(10, 'blue');
    await controlPlane.waitForUnsubscription(ClusterType, 'green');
    t.same((await load.stop()).failures, []);
  },
);

t.test('a target with no scopes says so', async t => {
  const { controlPlane, orders, xds, clock } = await start(t, { manualClock: true });
  await controlPlane.push(scopedListener());
  const call = orders.call(as('one'));
  await until(() => (clock.advance(1000), call.settled));
  t.match((await call).details, 'No scope');
  await t.rejects(xds.ready('orders'), { code: 'NO_SCOPE' });
});

const onDemand = (hosts = []) => ({
  ...routes('shop'),
  virtual_hosts: hosts,
  vhds: { config_source: ADS },
});
const host = (name, domain, to) => ({ name, domains: [domain], routes: [route(to)] });

t.test('VHDS is refused where ADS is State of the World', async t => {
  const { controlPlane, client } = await startMesh(t);
  await controlPlane.push(listener('orders', { routes: 'shop' }), onDemand());
  t.match((await client.failure('orders')).details, 'VHDS works only over DELTA_GRPC');
});

/** A Delta stream that has served the Listener `orders`, the routes `shop` and both clusters. */
async function startScripted(t, inlineHosts) {
  const server = await new ScriptedServer().start();
  t.teardown(() => server.stop());
  const clock = new ManualClock();
  const xds = new XdsClient({
    bootstrap: {
      xds_servers: [
        { server_uri: server.uri, channel_creds: [{ type: 'insecure' }], api_type: 'DELTA_GRPC' },
      ],
    },
    logger: { warn: () => {} },
    clock,
  });
  t.teardown(() => xds.close());
  register({ client: xds });
  const orders = createCaller(t, 'xds:///orders');
  const first = orders.call();
  const stream = await server.nextStream();
  const push = (json, wrapper) => {
    const { typeUrl, bytes } = encodeAny(json);
    return stream.push({ typeUrl }, 'v1', [{ name: json.name, typeUrl, bytes, ...wrapper }]);
  };
  const served = clustersOf(await startBackends(t, 'blue', 'green')).flat();
  served.push(listener('orders', { routes: 'shop' }), onDemand(inlineHosts));
  const answer = ({ typeUrl, resourceNamesSubscribe: names }) => {
    for (const json of served) {
      const name = json.name ?? json.cluster_name;
      if (json['@type'] === typeUrl && names.includes(name)) push(json, { name });
    }
  };
  stream.requests.forEach(answer);
  stream.call.on('data', () => answer(stream.requests.at(-1)));
  const pushHost = (to, wrapper) =>
    push({ '@type': VirtualHostType.typeUrl, ...host('shop/main', 'ord*', to) }, wrapper);
  return { stream, clock, xds, orders, first, push, pushHost };
}

const aliases = ['shop/orders'];

t.test('a host is fetched by alias, and then changed and removed by its real name', async t => {
  const { stream, clock, xds, orders, first, push, pushHost } = await startScripted(t);
  t.same((await stream.next(VirtualHostType)).resourceNamesSubscribe, aliases);
  await pushHost('blue', { aliases });
  t.equal((await first).name, 'blue');
  t.match(await once(xds.watch(VirtualHostType, 'shop/orders'), 'update'), [{ name: 'shop/main' }]);

  await pushHost('green');
  await orders.untilAnswers('green');
  await push(onDemand([host('inline', 'orders', 'blue')]));
  t.equal((await xds.ready('orders')).virtualHost.name, 'shop/main', 'it overrides an inline host');
  await stream.remove(VirtualHostType, 'v2', ['shop/main']);
  await orders.untilAnswers('blue');

  await pushHost('green', { aliases, ttl: { seconds: 5 } });
  await push(onDemand());
  await orders.untilAnswers('green');
  clock.advance(5000);
  await orders.untilFails(/VirtualHost "shop\/orders" expired/);
});

t.test('an answer with no body means an unknown host, and is never a heartbeat', async t => {
  const { stream, clock, orders, first, pushHost } = await startScripted(t);
  await stream.next(VirtualHostType);
  await stream.push(VirtualHostType, 'v1', [{ name: 'shop/orders', aliases }]);
  t.match(await first, { code: status.UNAVAILABLE, details: /"shop\/orders" does not exist/ });

  const waiting = orders.whoAnswers({ waitForReady: true });
  await pushHost('blue', { aliases });
  t.equal(await waiting, 'blue');
  await stream.push(VirtualHostType, 'v1', [{ name: 'shop/main' }]);
  clock.advance(250);
  await orders.untilFails(/"shop\/orders" was removed/);
});

t.test('a host that an inline one covers is not asked for', async t => {
  const { stream, first } = await startScripted(t, [host('inline', '*ders', 'green')]);
  t.equal((await first).name, 'green');
  t.same(stream.names(VirtualHostType), []);
});
