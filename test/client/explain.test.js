'use strict';

const { once } = require('node:events');
const net = require('node:net');
const t = require('tap');
const { VirtualHostType } = require('xds-mesh');
const { listener, route, routes, service, withName } = require('xds-mesh/testing');
const { refusingAddress, startBackend } = require('../support/backend');
const { until } = require('../support/caller');
const { edsCluster } = require('../support/clusters');
const { inline, socketListener, startEnvoyClient, staticCluster } = require('../support/envoy');
const { startHttpBackend, startHttpMesh } = require('../support/http');
const { startMesh, testBothVariants } = require('../support/mesh');
const { scratch } = require('../support/scratch');

const header = (name, exact) => ({ prefix: '', headers: [{ name, string_match: { exact } }] });
const sharesOf = list => Object.fromEntries(list.map(each => [each.name, each.share]));

/** Listeners that count their connections, and the bytes that come on them. */
async function startCounters(t, size) {
  const seen = { opened: 0, closed: 0, bytes: 0 };
  const addresses = [];
  for (let i = 0; i < size; i++) {
    const server = net.createServer(socket => {
      seen.opened++;
      socket.on('data', data => (seen.bytes += data.length)).on('close', () => seen.closed++);
    });
    t.teardown(() => server.close());
    await once(server.listen(0, '127.0.0.1'), 'listening');
    addresses.push(`127.0.0.1:${server.address().port}`);
  }
  return { seen, addresses };
}

testBothVariants(t, 'it names the route that calls really take, and why', async (t, apiType) => {
  const { controlPlane, xds, client } = await startMesh(t, { apiType });
  const blue = await startBackend(t, 'blue');
  await controlPlane.push(
    listener('orders'),
    routes('orders', [
      route('green', { name: 'admin', match: { prefix: '/admin' } }),
      route('green', { name: 'canary', match: header('x-canary', 'yes') }),
      route('blue', { name: 'rest' }),
      route('green', { name: 'never' }),
    ]),
    edsCluster('blue', [blue]),
    edsCluster('green', [await startBackend(t, 'green')]),
  );
  const explanation = await xds.explain('xds:///orders', { path: '/shop.Orders/Get' });
  t.strictSame(JSON.parse(JSON.stringify(explanation)), explanation, 'it is plain JSON');
  t.notOk(explanation.broken);
  t.strictSame([...new Set(explanation.links.map(({ state }) => state))], ['ok']);
  t.strictSame(explanation.routes, [
    { index: 2, name: 'rest', match: 'any path', action: 'to "blue"', share: 1 },
  ]);
  t.match(explanation.passedOver, [
    { name: 'admin', match: 'prefix "/admin"', why: /path/ },
    { name: 'canary', why: /header x-canary is \[redacted\].*lacks it/ },
  ]);
  t.match(explanation.clusters, [
    { name: 'blue', endpoints: [{ address: blue.address, share: 1, state: 'up' }] },
  ]);
  t.equal(await client.whoAnswers('orders'), 'blue');
  const canary = await xds.explain('orders', { headers: { 'X-Canary': 'yes' } });
  t.strictSame(sharesOf(canary.clusters), { green: 1 });
});

t.test('fractions and weights are multiplied out, and never drawn', async t => {
  const { controlPlane, xds } = await startMesh(t);
  const [a, b] = (await startCounters(t, 2)).addresses;
  const match = { prefix: '', runtime_fraction: { default_value: { numerator: 50 } } };
  await controlPlane.push(
    listener('orders'),
    routes('orders', [route('green', { match }), route({ blue: 1, green: 1 })]),
    edsCluster('blue', [a, await refusingAddress(t)]),
    edsCluster('green', [a, b]),
  );
  const { routes: taken, clusters, broken } = await xds.explain('orders');
  t.notOk(broken);
  t.match(taken, [{ share: 0.5, match: 'any path, 50% of requests' }, { share: 0.5 }]);
  t.match(clusters, [
    { name: 'green', share: 0.75, endpoints: [{ share: 0.375 }, { share: 0.375 }] },
    { name: 'blue', share: 0.25, endpoints: [{ state: 'down', share: 0 }, { share: 0.25 }] },
  ]);
});

t.test('of 10,000 earlier routes it lists a few, with the near miss among them', async t => {
  const { controlPlane, xds } = await startMesh(t);
  const list = Array.from({ length: 10_000 }, (_, i) => route('a', { match: { path: `/${i}` } }));
  list[9000] = route('a', { match: header('x-tenant', 'acme') });
  await controlPlane.push(listener('big'), routes('big', [...list, route('a')]));
  await controlPlane.push(edsCluster('a', [await startBackend(t, 'a')]));
  const { routes: taken, passedOver, omitted } = await xds.explain('big', { path: '/other' });
  t.match(taken, [{ index: 10_000 }]);
  t.equal(passedOver.length, 20);
  t.match(passedOver.at(-1), { index: 9000, why: /x-tenant/ });
  t.equal(omitted.passedOver, 9980);
});

t.test('probes are few, carry no bytes and are closed', async t => {
  const { controlPlane, xds } = await startMesh(t);
  const { seen, addresses } = await startCounters(t, 40);
  await controlPlane.push(service('orders', addresses));
  await xds.explain('orders', { probe: false });
  const { clusters } = await xds.explain('orders');
  t.equal(clusters[0].endpoints.filter(({ state }) => state === 'up').length, 16);
  await until(() => seen.closed >= 16);
  t.strictSame(seen, { opened: 16, closed: 16, bytes: 0 });
});

t.test('an HTTP request is routed by its method, query and headers', async t => {
  const { controlPlane, xds, whoAnswers } = await startHttpMesh(t);
  const blue = await startHttpBackend(t, 'blue');
  const query_parameters = [{ name: 'v', string_match: { exact: '2' } }];
  const list = [
    { match: { prefix: '/old' }, redirect: { path_redirect: '/new' } },
    { match: header(':method', 'DELETE'), direct_response: { status: 405 } },
    route('green', { match: { prefix: '/', query_parameters } }),
    { match: { prefix: '/any' }, route: { cluster_header: 'x-to' } },
    route('blue'),
  ];
  await controlPlane.push(
    listener('shop'),
    routes('shop', list, { virtualHost: { domains: ['SHOP'] } }),
    edsCluster('blue', [blue]),
    ['green', 'unlisted'].map(name => edsCluster(name, [blue])),
  );
  const actionOf = async (...args) => (await xds.explain(...args)).routes[0].action;
  t.equal(await actionOf('http://shop/old'), 'redirects to path "/new", with status 301');
  t.equal(await actionOf('shop', { method: 'delete' }), 'answers by itself, with status 405');
  t.equal(await actionOf('http://shop/items?v=2'), 'to "green"');
  const named = await xds.explain('http://shop/any', { headers: { 'x-to': 'unlisted' } });
  t.match(named.clusters, [{ name: 'unlisted', endpoints: [{ state: 'up' }] }]);
  t.match((await xds.explain('http://shop/any')).broken, { code: 'NO_ROUTE', message: '"x-to"' });
  t.strictSame(blue.requests, [], 'no request reached the backend');

  t.equal(await whoAnswers('http://shop/items'), 'blue');
  const live = await xds.explain('http://shop/items', { probe: false });
  t.match(live.clusters, [{ name: 'blue', endpoints: [{ state: 'up' }] }]);
});

t.test('a gRPC call cannot follow a redirect', async t => {
  const { controlPlane, xds } = await startMesh(t);
  const list = [{ match: { prefix: '' }, redirect: { path_redirect: '/new' } }];
  await controlPlane.push(listener('shop'), routes('shop', list));
  const { broken } = await xds.explain('shop');
  t.match(broken, { link: 'route', code: 'UNSUPPORTED_ACTION', message: 'redirect' });
});

t.test('scopes and on-demand virtual hosts are followed', async t => {
  const { controlPlane, xds } = await startMesh(t, {
    apiType: 'DELTA_GRPC',
    profile: 'envoy',
    controlPlane: { reportMissing: true },
  });
  const ads = { ads: {}, resource_api_version: 'V3' };
  const scope = name => ({
    name,
    route_configuration_name: name,
    key: { fragments: [{ string_key: name }] },
  });
  const scoped_routes = {
    name: 'tenants',
    scope_key_builder: { fragments: [{ header_value_extractor: { name: 'x-tenant' } }] },
    rds_config_source: ads,
    scoped_route_configurations_list: { scoped_route_configurations: [scope('a'), scope('b')] },
  };
  const [host] = inline(routes('found', 'green')).virtual_hosts;
  const backend = await startBackend(t, 'any');
  await controlPlane.push(
    listener('edge', { connectionManager: { rds: undefined, scoped_routes } }),
    routes('a', 'blue'),
    routes('b', [], { virtual_hosts: [], vhds: { config_source: ads } }),
    withName({ '@type': VirtualHostType.typeUrl, ...host }, 'b/found', ['b/edge']),
    ['blue', 'green'].map(name => edsCluster(name, [backend])),
  );
  for (const method of [undefined, 'GET']) {
    const ask = tenant => xds.explain('edge', { method, headers: { 'x-tenant': tenant } });
    t.strictSame(sharesOf((await ask('a')).clusters), { blue: 1 });
    t.strictSame(sharesOf((await ask('b')).clusters), { green: 1 });
    t.match((await ask('c')).broken, { link: 'route', code: 'NO_SCOPE' });
  }
  const headers = { 'x-tenant': 'b', host: 'absent' };
  const { broken } = await xds.explain('edge', { method: 'GET', headers });
  t.match(broken, { code: 'NO_VIRTUAL_HOST', message: '"absent"' });
});

t.test("an Envoy bootstrap's static resources and runtime overrides are explained", async t => {
  const backend = await startBackend(t, 'any');
  const runtime_fraction = { default_value: { numerator: 1 }, runtime_key: 'canary' };
  const list = [route('green', { match: { prefix: '', runtime_fraction } }), route('blue')];
  const { xds } = startEnvoyClient(t, scratch(t), {
    layered_runtime: { layers: [{ name: 'base', static_layer: { canary: 25 } }] },
    static_resources: {
      listeners: [inline(socketListener('edge', { routes: routes('edge', list) }))],
      clusters: ['blue', 'green'].map(name => inline(staticCluster(name, [backend]))),
    },
  });
  const { links, clusters } = await xds.explain('edge', { method: 'GET' });
  t.strictSame([...new Set(links.map(({ state }) => state))], ['ok']);
  t.strictSame(sharesOf(clusters), { blue: 0.75, green: 0.25 });
});

t.test('no token that a route or the request holds is repeated', async t => {
  const { controlPlane, xds } = await startMesh(t);
  await controlPlane.push(service('shop', [await startBackend(t, 'blue')]));
  const request_headers_to_add = [{ header: { key: 'x-up', value: 'hush-1' } }];
  await controlPlane.push(
    routes('shop', [
      route('shop', { match: header('authorization', 'hush-2') }),
      route('shop', { request_headers_to_add }),
    ]),
  );
  const explanation = await xds.explain('http://me:hush-3@shop/?key=hush-4', {
    headers: { authorization: 'hush-5' },
  });
  t.match(explanation.passedOver, [{ why: /authorization.*another value/ }]);
  t.notMatch(JSON.stringify(explanation), 'hush');
});

t.test('arguments that make no sense are refused by name', async t => {
  const { xds } = await startMesh(t);
  await t.rejects(xds.explain('a', { path: 'items' }), /`path`/);
  await t.rejects(xds.explain('a', { headers: new Map() }), /`headers`/);
  await t.rejects(xds.explain('a', { headers: { a: 1 } }), /`headers`/);
  await t.rejects(xds.explain('a', { timeoutMs: NaN }), /`timeoutMs`/);
  await t.rejects(xds.explain('http://'), /URL/);
});
