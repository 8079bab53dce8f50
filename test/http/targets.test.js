'use strict';

const t = require('tap');
const { ClusterType, EndpointsType, ListenerType, RouteConfigurationType } = require('xds-mesh');
const { ScopedRouteConfigurationType, VirtualHostType, XdsError } = require('xds-mesh');
const { cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');
const { service, withName, withTtl } = require('xds-mesh/testing');
const { until } = require('../support/caller');
const { startHttpBackend, startHttpMesh } = require('../support/http');
const { testBothVariants } = require('../support/mesh');

const ADS = { ads: {} };
const host = (to, ...domains) => ({ name: domains[0], domains, routes: [route(to)] });
const hosting = (...virtual_hosts) => routes('edge', [], { virtual_hosts });
const clusterOf = backend => [cluster(backend.name), endpoints(backend.name, [backend])];
const DELTA = { apiType: 'DELTA_GRPC', controlPlane: { reportMissing: true } };

/** A dispatcher on the Listener `edge`, with the clusters `blue` and `green`. */
async function start(t, { dispatcher, ...options } = {}) {
  const mesh = await startHttpMesh(t, {
    dispatcher: { listener: 'edge', ...dispatcher },
    ...options,
  });
  const [blue, green] = [await startHttpBackend(t, 'blue'), await startHttpBackend(t, 'green')];
  const { controlPlane } = mesh;
  await controlPlane.push(listener('edge'), clusterOf(blue), clusterOf(green));
  const subscribed = (type, ...names) =>
    until(() => `${controlPlane.subscriptions(type)}` === `${names}`, `subscriptions to ${names}`);
  return { ...mesh, blue, green, subscribed };
}

t.test("the URL's host and port name the Listener, and `host` only the virtual host", async t => {
  const { controlPlane, dispatcher, whoAnswers, failure } = await start(t, {
    ...DELTA,
    dispatcher: { listener: undefined },
  });
  await controlPlane.push(
    hosting(host('blue', 'edge'), host('green', 'edge:8080', 'other')),
    listener('edge:8080', { routes: 'edge' }),
  );
  t.equal(await whoAnswers('http://edge'), 'blue');
  t.equal(await whoAnswers('http://edge:8080'), 'green');
  const options = { origin: 'http://edge', path: '/', method: 'GET', headers: { Host: 'Other' } };
  const { body } = await dispatcher.request(options);
  t.match(await body.json(), { backend: 'green', headers: { host: 'Other' } });

  const error = await failure('http://other');
  t.type(error, XdsError);
  t.match(error, { code: 'RESOURCE_NOT_FOUND', message: /xds:\/\/\/other: Listener "other"/ });
  t.equal((await failure('http://*')).code, 'TARGET_INVALID');
  t.equal((await failure(`http://${'a.'.repeat(200)}a`)).code, 'REQUEST_INVALID');
});

for (const profile of ['grpc', 'envoy']) {
  t.test(`the most specific domain wins, in any letter case (${profile})`, async t => {
    const { controlPlane, whoAnswers, failure } = await start(t, { profile });
    await controlPlane.push(
      hosting(host('green', 'api.*', '*.EU.shop', 'shop:8080'), host('blue', 'Shop', '*.shop')),
    );
    const expected = {
      shop: 'blue',
      'shop:8080': 'green',
      'a.shop': 'blue',
      'a.eu.shop': 'green',
      'api.shop': 'blue',
      'api.x': 'green',
    };
    for (const [name, backend] of Object.entries(expected)) {
      t.equal(await whoAnswers(`http://${name}`), backend, name);
    }
    t.match(await failure('http://shop:81'), { code: 'NO_VIRTUAL_HOST', message: /shop:8080/ });
  });
}

testBothVariants(
  t,
  'a host stays where it is until its new routes are warm',
  async (t, apiType) => {
    const { controlPlane, whoAnswers, untilAnswers, subscribed, green } = await start(t, {
      apiType,
    });
    await controlPlane.remove(endpoints('green', []));
    await controlPlane.push(hosting(host('blue', '*')));
    t.equal(await whoAnswers('http://a'), 'blue');

    await controlPlane.push(hosting(host('green', 'a')));
    await controlPlane.waitForSubscription(EndpointsType, 'green');
    await controlPlane.remove(cluster('blue'));
    t.equal(await whoAnswers('http://a'), 'blue', 'even once the old cluster is removed');
    await controlPlane.push(clusterOf(green));
    await untilAnswers('http://a', 'green');
    await subscribed(ClusterType, 'green');
  },
);

t.test('a cluster keeps its connections as routes change around it', async t => {
  const { controlPlane, dispatcher, blue } = await start(t);
  const get = async name => {
    const { body } = await dispatcher.request({
      origin: `http://${name}`,
      path: '/',
      method: 'GET',
    });
    await body.dump();
    await new Promise(setImmediate);
  };
  await controlPlane.push(hosting(host('blue', 'a'), host('green', 'b')));
  await get('a');
  await get('b');
  await controlPlane.push(hosting(host('green', 'a'), host('blue', 'b')));
  await get('b');
  t.same([blue.requests.length, blue.connections], [2, 1]);
});

t.test('a cluster that is removed while routes name it fails, and comes back', async t => {
  const { controlPlane, whoAnswers, untilAnswers, failure, blue } = await start(t);
  await controlPlane.push(hosting(host('blue', '*')));
  t.equal(await whoAnswers('http://a'), 'blue');
  await controlPlane.remove(cluster('blue'));
  t.equal((await failure('http://a')).code, 'RESOURCE_REMOVED');
  await controlPlane.push(clusterOf(blue));
  await untilAnswers('http://a', 'blue');
});

t.test('routes that expire stop serving, though their successors are not warm', async t => {
  const { controlPlane, clock, whoAnswers, green } = await start(t, { manualClock: true });
  await controlPlane.remove(endpoints('green', []));
  await controlPlane.push(withTtl(hosting(host('blue', '*')), 5000), routes('next', 'green'));
  t.equal(await whoAnswers('http://a'), 'blue');
  await controlPlane.push(listener('edge', { routes: 'next' }));
  await controlPlane.waitForSubscription(EndpointsType, 'green');
  t.equal(await whoAnswers('http://a'), 'blue');
  await clock.advance(5001);
  await controlPlane.waitForUnsubscription(RouteConfigurationType, 'edge');
  const waiting = whoAnswers('http://a');
  await controlPlane.push(clusterOf(green));
  t.equal(await waiting, 'green');
});

t.test("a mirror's cluster warms with the routes, before any request uses it", async t => {
  const { controlPlane, whoAnswers, subscribed } = await start(t);
  const action = { request_mirror_policies: [{ cluster: 'green' }] };
  await controlPlane.push(
    routes('edge', [route('blue', { match: { path: '/m' }, action }), route('blue')]),
  );
  t.equal(await whoAnswers('http://a'), 'blue');
  await subscribed(EndpointsType, 'blue', 'green');
});

t.test('unknown clusters in a header fail promptly, and cannot pile up', async t => {
  const { controlPlane, clock, dispatcher, whoAnswers, untilAnswers, failure, blue } = await start(
    t,
    { manualClock: true },
  );
  await controlPlane.push(
    routes('edge', [{ match: { prefix: '/' }, route: { cluster_header: 'x-to' } }]),
  );
  const to = name => ({ headers: { 'x-to': name } });
  t.equal(await whoAnswers('http://a', to('blue')), 'blue');
  t.match(await failure('http://a', to('*')), { code: 'RESOURCE_NOT_FOUND' });

  const flood = Array.from({ length: 1500 }, (_, i) =>
    dispatcher
      .request({ origin: 'http://a', path: '/', method: 'GET', ...to(`c${i}`) })
      .catch(e => e),
  );
  await controlPlane.waitForSubscription(ClusterType, 'c1499');
  await clock.advance(2000);
  t.same([...new Set((await Promise.all(flood)).map(({ code }) => code))], ['RESOURCE_NOT_FOUND']);
  const names = controlPlane.subscriptions(ClusterType);
  t.same([names.length, names.includes('blue'), names.includes('*')], [1001, true, false]);
  t.match(await failure('http://a', to('c1499')), { message: /"c1499", named by a request/ });

  await controlPlane.push(cluster('c1499'), endpoints('c1499', [blue]));
  await untilAnswers('http://a', 'blue', to('c1499'));
});

t.test('a flood of hosts keeps `maxHosts` Listeners, and spares a request in flight', async t => {
  const { controlPlane, fetch, failure, blue, subscribed } = await start(t, {
    ...DELTA,
    dispatcher: { listener: undefined, maxHosts: 2 },
  });
  await controlPlane.push(service('orders', [blue]));
  const arrived = new Promise(resolve => (blue.handler = (_, res) => resolve(res)));
  const slow = fetch('http://orders');
  const res = await arrived;
  const flood = await Promise.all(Array.from({ length: 50 }, (_, i) => failure(`http://h${i}`)));
  t.same([...new Set(flood.map(({ code }) => code))], ['RESOURCE_NOT_FOUND']);
  await failure('http://x');
  await failure('http://y');
  await subscribed(ListenerType, 'orders', 'x', 'y');
  res.end('whole');
  t.equal(await (await slow).text(), 'whole');
  await subscribed(ListenerType, 'x', 'y');
  await subscribed(ClusterType);
});

t.test('hosts of one virtual host share its connections, however many come and go', async t => {
  const { controlPlane, dispatcher, blue } = await start(t, { dispatcher: { maxHosts: 1 } });
  await controlPlane.push(hosting(host('blue', '*')));
  for (let i = 0; i < 50; i++) {
    await (
      await dispatcher.request({ origin: `http://h${i}`, path: '/', method: 'GET' })
    ).body.dump();
    await new Promise(setImmediate);
  }
  t.same([blue.requests.length, blue.connections], [50, 1]);
});

t.test('a request does not wait for ever, nor outlive its client', async t => {
  const { controlPlane, clock, failure, xds } = await start(t, {
    manualClock: true,
    profile: 'envoy',
  });
  const rds = {
    route_config_name: 'never',
    config_source: { ...ADS, initial_fetch_timeout: '0s' },
  };
  await controlPlane.push(listener('edge', { connectionManager: { rds } }));
  const first = failure('http://a');
  await controlPlane.waitForSubscription(RouteConfigurationType, 'never');
  await clock.advance(60_000);
  t.match(await first, { code: 'RESOURCE_TIMEOUT', message: /within 60 s/ });
  const second = failure('http://a');
  await new Promise(setImmediate);
  await xds.close();
  t.equal((await second).code, 'CLIENT_CLOSED');
  t.equal((await failure('http://b')).code, 'CLIENT_CLOSED');
});

t.test('VHDS: a host is fetched on first use, and forgotten with its place', async t => {
  const { controlPlane, whoAnswers, untilAnswers, failure, subscribed } = await start(t, {
    ...DELTA,
    dispatcher: { maxHosts: 2 },
  });
  const discovered = to =>
    withName({ '@type': VirtualHostType.typeUrl, ...host(to, 'shop') }, 'edge/vh', ['edge/shop']);
  await controlPlane.push(
    { ...hosting(host('blue', 'inline')), vhds: { config_source: ADS } },
    discovered('green'),
  );
  t.equal(await whoAnswers('http://inline'), 'blue');
  t.equal(await whoAnswers('http://shop'), 'green');
  await subscribed(VirtualHostType, 'edge/shop');
  await controlPlane.push(discovered('blue'));
  await untilAnswers('http://shop', 'blue');
  await controlPlane.remove(discovered('blue'));
  t.equal((await failure('http://shop')).code, 'NO_VIRTUAL_HOST');
  for (const name of 'abcd') t.equal((await failure(`http://${name}`)).code, 'NO_VIRTUAL_HOST');
  await subscribed(VirtualHostType, 'edge/c', 'edge/d');
});

function scopedBy(name) {
  const scoped_routes = {
    name: 'tenants',
    scope_key_builder: { fragments: [{ header_value_extractor: { name, index: 0 } }] },
    rds_config_source: ADS,
    scoped_rds: { scoped_rds_config_source: ADS },
  };
  return listener('edge', { connectionManager: { rds: undefined, scoped_routes } });
}

const scope = (key, to, fields) => ({
  '@type': ScopedRouteConfigurationType.typeUrl,
  name: key,
  key: { fragments: [{ string_key: key }] },
  route_configuration_name: to,
  ...fields,
});

testBothVariants(
  t,
  'SRDS: a header picks the routes, as scopes come and go',
  async (t, apiType) => {
    const { controlPlane, whoAnswers, untilAnswers, failure, subscribed } = await start(t, {
      apiType,
    });
    const as = tenant => ({ headers: { 'x-tenant': tenant } });
    await controlPlane.push(
      scopedBy('x-tenant'),
      routes('blue'),
      routes('green'),
      scope('one', 'blue'),
      scope('two', 'green', { on_demand: true }),
    );
    t.equal(await whoAnswers('http://a', as('one')), 'blue');
    await subscribed(RouteConfigurationType, 'blue');
    t.equal(await whoAnswers('http://a', as('two')), 'green');
    t.equal((await failure('http://a', as('three'))).code, 'NO_SCOPE');
    t.equal((await failure('http://a')).code, 'NO_SCOPE');

    await controlPlane.push(scope('one', 'green'));
    await untilAnswers('http://a', 'green', as('one'));
    await subscribed(ClusterType, 'green');
    await controlPlane.remove(scope('two'));
    t.equal((await failure('http://a', as('two'))).code, 'NO_SCOPE');
  },
);

t.test('SRDS: the host can be the key, and a Listener can move to scopes and back', async t => {
  const { controlPlane, whoAnswers, subscribed } = await start(t);
  const answers = name => until(async () => (await whoAnswers('http://a')) === name);
  await controlPlane.push(
    routes('edge', 'blue'),
    routes('blue'),
    routes('green'),
    scope('a', 'green'),
    scope('b', 'blue'),
  );
  await answers('blue');
  await controlPlane.push(scopedBy(':authority'));
  await answers('green');
  t.equal(await whoAnswers('http://b'), 'blue');
  await controlPlane.push(listener('edge'));
  await answers('blue');
  await subscribed(ClusterType, 'blue');
});

testBothVariants(
  t,
  'no request fails while routes and clusters are replaced under load',
  async (t, apiType) => {
    const { controlPlane, whoAnswers, blue, green } = await start(t, { apiType });
    const version = (i, backend) => [
      listener('edge', { routes: `r${i >> 1}` }),
      routes(`r${i >> 1}`, `c${i}`),
      cluster(`c${i}`),
      endpoints(`c${i}`, [backend]),
    ];
    await controlPlane.replace(version(0, blue));
    const latest = [];
    const failures = [];
    let running = true;
    const callers = ['a', 'b', 'c'].map(async (name, i) => {
      while (running)
        latest[i] = await whoAnswers(`http://${name}`).catch(({ cause }) => failures.push(cause));
    });
    t.teardown(() => (running = false));
    for (let i = 0; i < 8; i++) {
      const backend = i % 2 ? green : blue;
      await controlPlane.replace(version(i, backend));
      await until(() => callers.every((_, i) => latest[i] === backend.name));
    }
    running = false;
    await Promise.all(callers);
    t.same(failures, []);
  },
);

t.test('a new host is served by the old routes while the next are on their way', async t => {
  const { controlPlane, whoAnswers, untilAnswers, subscribed } = await start(t);
  await controlPlane.push(hosting(host('blue', '*')));
  t.equal(await whoAnswers('http://a'), 'blue');
  await controlPlane.push(listener('edge', { routes: 'next' }));
  await subscribed(RouteConfigurationType, 'edge', 'next');
  t.equal(await whoAnswers('http://b'), 'blue');
  await controlPlane.push(routes('next', 'green'));
  await untilAnswers('http://b', 'green');
  await subscribed(RouteConfigurationType, 'next');
});

t.test('routes that the Listener leaves before they are warm never serve', async t => {
  const { controlPlane, whoAnswers, subscribed, green } = await start(t);
  await controlPlane.remove(endpoints('green', []));
  await controlPlane.push(hosting(host('blue', '*')), routes('cold', 'green'));
  t.equal(await whoAnswers('http://a'), 'blue');
  await controlPlane.push(listener('edge', { routes: 'cold' }));
  await controlPlane.waitForSubscription(EndpointsType, 'green');
  await controlPlane.push(listener('edge', { routes: 'absent' }));
  await subscribed(ClusterType, 'blue');
  await controlPlane.push(clusterOf(green));
  t.equal(await whoAnswers('http://a'), 'blue');
});

t.test('a watch and a dispatcher on one Listener each outlive the other', async t => {
  const { controlPlane, xds, dispatcher, whoAnswers, untilAnswers, subscribed } = await start(t);
  await controlPlane.push(hosting(host('blue', 'a'), host('green', 'edge')));
  const watch = xds.watchTarget('edge');
  t.equal(await whoAnswers('http://a'), 'blue');
  await subscribed(ClusterType, 'blue', 'green');
  watch.close();
  await subscribed(ClusterType, 'blue');
  await controlPlane.push(hosting(host('green', 'a'), host('blue', 'edge')));
  await untilAnswers('http://a', 'green');

  const again = xds.watchTarget('edge');
  await dispatcher.close();
  await subscribed(ClusterType, 'blue');
  again.close();
  await subscribed(ListenerType);
});
