'use strict';

const { once } = require('node:events');
const t = require('tap');
const { ClusterType, EndpointsType, ListenerType, XdsClient, register } = require('xds-mesh');
const { LbEndpointType, ScopedRouteConfigurationType } = require('xds-mesh');
const { ControlPlane, ManualClock, withName, withTtl } = require('xds-mesh/testing');
const { cluster, endpoints, listener, routes, service } = require('xds-mesh/testing');
const { startBackends } = require('../support/backend');
const { createCaller, until } = require('../support/caller');
const { socketOf } = require('../support/clusters');
const { seededRandom, startMesh, testBothVariants } = require('../support/mesh');

const LISTENER = 'envoy.config.listener.v3.Listener';
const ROUTES = 'envoy.config.route.v3.RouteConfiguration';
const CLUSTER = 'envoy.config.cluster.v3.Cluster';
const ENDPOINTS = 'envoy.config.endpoint.v3.ClusterLoadAssignment';

const eds = (name, service_name) =>
  cluster(name, { eds_cluster_config: { eds_config: { self: {} }, service_name } });

/** Starts `count` control planes, and a client whose bootstrap `describe` makes from them. */
async function start(t, apiType, count, describe = (...all) => ({ xds_servers: all })) {
  const planes = [];
  while (planes.length < count) planes.push(await ControlPlane.start({ reportMissing: true }));
  t.teardown(() => Promise.all(planes.map(plane => plane.close())));
  const clock = new ManualClock();
  const warnings = [];
  const xds = new XdsClient({
    bootstrap: describe(...planes.map(plane => plane.bootstrap({ apiType }).xds_servers[0])),
    logger: { warn: message => warnings.push(message) },
    random: seededRandom(),
    clock,
  });
  t.teardown(() => xds.close());
  register({ client: xds });
  const server = index => xds.dump().servers[index];
  /** Moves the clock through backoffs, but never while a connection is being made. */
  const retryUntil = condition =>
    until(() => {
      if (condition()) return true;
      if (xds.dump().servers.every(({ state }) => state !== 'connecting')) clock.advance(100);
    }, condition.toString());
  return {
    planes,
    xds,
    clock,
    warnings,
    server,
    retryUntil,
    dial: target => createCaller(t, target),
    async stop(index) {
      await planes[index].stop();
      await retryUntil(() => server(index).error);
    },
    async restart(index) {
      await planes[index].restart();
      await retryUntil(() => server(index).state === 'connected');
    },
  };
}

testBothVariants(t, 'each name goes to the servers of its authority', async (t, apiType) => {
  const { planes, xds, dial } = await start(t, apiType, 3, (home, far, unused) => ({
    xds_servers: [home],
    authorities: {
      home: {},
      same: { xds_servers: [{ ...home }] },
      far: { xds_servers: [far] },
      unused: { xds_servers: [unused] },
    },
  }));
  const [home, far, unused] = planes;
  const [blue, green] = await startBackends(t, 'blue', 'green');
  const routesName = `xdstp://same/${ROUTES}/r`;
  const clusterName = `xdstp://far/${CLUSTER}/c`;
  const endpointsName = `xdstp://far/${ENDPOINTS}/e`;
  await home.push(
    service('plain', [green]),
    listener(`xdstp://home/${LISTENER}/orders`, { routes: `${routesName}?b=2&a=1` }),
    routes(`${routesName}?a=1&b=2`, clusterName),
  );
  await far.push(eds(clusterName, endpointsName), endpoints(endpointsName, [blue]));

  t.equal(await dial('xds://home/orders').whoAnswers(), 'blue');
  t.equal(await dial('xds:///plain').whoAnswers(), 'green');
  t.strictSame(home.subscriptions(ClusterType), ['plain']);
  t.strictSame(far.subscriptions(ListenerType), []);
  t.strictSame([home.streamCount, far.streamCount, unused.streamCount], [1, 1, 0]);
  t.strictSame(
    xds.dump().servers.map(({ state }) => state),
    ['connected', 'connected', 'idle'],
  );
  t.match((await dial('xds://other/orders').failure()).details, /"other".*no such authority/);
});

testBothVariants(t, 'the order of parameters does not matter', async (t, apiType) => {
  const { planes, xds } = await start(t, apiType, 1, one => ({
    xds_servers: [one],
    authorities: { a: {} },
  }));
  const name = `xdstp://a/${CLUSTER}/c`;
  // Only through a wildcard does this server send a spelling other than the one asked for.
  const all = xds.watch(ClusterType, '*');
  const one = xds.watch(ClusterType, `${name}?y=2&z=3&x=1`);
  const updates = Promise.all([once(all, 'update'), once(one, 'update')]);
  const sent = eds(`${name}?z=3&y=2&x=1`, 'e');
  one.on('error', () => {});
  await planes[0].push(sent);
  for (const [value] of await updates) t.equal(value.discovery.name, 'e');
  const removal = new Promise(resolve => all.on('remove', resolve));
  await planes[0].remove(sent);
  t.equal(await removal, `${name}?x=1&y=2&z=3`);
});

t.test('a target is percent-encoded into an xdstp template, and into no other', async t => {
  const { planes, xds } = await start(t, 'GRPC', 1, one => ({
    xds_servers: [one],
    client_default_listener_resource_name_template: `xdstp://a/${LISTENER}/%s?z=1&p=2`,
    authorities: { a: { client_listener_resource_name_template: `xdstp://a/${LISTENER}/own/%s` } },
  }));
  for (const target of ['shop/or ders:80', 'xds://a/é?[$&]', 'xds://a/x%20y', 'xds://a/100%']) {
    xds.watchTarget(target);
  }
  await until(() => planes[0].subscriptions(ListenerType).length === 4);
  t.strictSame(
    planes[0].subscriptions(ListenerType).map(name => name.replace(`xdstp://a/${LISTENER}/`, '')),
    ['own/%C3%A9%3F%5B$&%5D', 'own/100%25', 'own/x%20y', 'shop/or%20ders:80?p=2&z=1'],
  );
  const plain = await startMesh(t);
  plain.xds.watchTarget('or ders');
  await plain.controlPlane.waitForSubscription(ListenerType, 'or ders');
});

for (const authorities of [{}, { listed: {} }]) {
  t.test(`an unlisted authority is named, given ${JSON.stringify(authorities)}`, async t => {
    const { planes, xds, dial } = await start(t, 'GRPC', 1, one => ({
      xds_servers: [one],
      authorities,
    }));
    const name = `xdstp://stray/${CLUSTER}/c`;
    await planes[0].push(listener('orders'), routes('orders', name));
    t.match((await dial('xds:///orders').failure()).details, /authority "stray".*bootstrap/);
    const [error] = await once(xds.watch(ClusterType, name), 'error');
    t.equal(error.code, 'AUTHORITY_UNKNOWN');
    t.strictSame(planes[0].subscriptions(ClusterType), []);
  });
}

testBothVariants(t, 'falling back and returning fail no call', async (t, apiType) => {
  const { planes, dial, restart, warnings } = await start(t, apiType, 2);
  const [primary, fallback] = planes;
  const [blue, green] = await startBackends(t, 'blue', 'green');
  await primary.push(service('orders', [blue]));
  // Under names that the primary does not have, and over Delta says so.
  await fallback.push(listener('orders', { routes: 'spare' }), service('spare', [green]));
  await primary.stop();

  const load = dial('xds:///orders').startLoad();
  await load.more(10, 'green');
  t.match(warnings.join('\n'), `Falling back to the xDS server at ${fallback.address}`);
  await restart(0);
  await load.more(10, 'blue');
  await fallback.waitForUnsubscription(ListenerType, 'orders');
  await fallback.waitForUnsubscription(EndpointsType, 'spare');
  t.strictSame((await load.stop()).failures, []);
});

testBothVariants(t, 'only a target that lacks something falls back', async (t, apiType) => {
  const { planes, dial, stop, server } = await start(t, apiType, 2);
  const [primary, fallback] = planes;
  const [blue, green] = await startBackends(t, 'blue', 'green');
  await primary.push(service('orders', [blue]));
  await fallback.push(service('orders', [green]), service('users', [green]));
  const orders = dial('xds:///orders');
  t.equal(await orders.whoAnswers(), 'blue');
  await stop(0);
  t.equal(await orders.whoAnswers(), 'blue');
  t.equal(server(1).state, 'idle');

  t.equal(await dial('xds:///users').whoAnswers(), 'green');
  t.equal(await orders.whoAnswers(), 'blue');
  t.strictSame(fallback.subscriptions(ListenerType), ['users']);
});

t.test('an outage halfway through a change moves the whole target', async t => {
  const { planes, dial, stop } = await start(t, 'GRPC', 2);
  const [primary, fallback] = planes;
  const [blue, green] = await startBackends(t, 'blue', 'green');
  await primary.push(service('orders', [blue]));
  await fallback.push(service('orders', [green]));
  const load = dial('xds:///orders').startLoad();
  await load.more(1, 'blue');
  await primary.push(routes('orders', 'never-sent'));
  await primary.waitForSubscription(ClusterType, 'never-sent');
  await stop(0);
  await load.more(10, 'green');
  t.strictSame((await load.stop()).failures, []);
});

testBothVariants(t, 'an authority can fall back on reachability alone', async (t, apiType) => {
  const { planes, dial, stop, restart, clock } = await start(t, apiType, 2, (...all) => ({
    xds_servers: all,
    authorities: { live: { fallback_on_reachability_only: true } },
  }));
  const [primary, fallback] = planes;
  const [blue, green] = await startBackends(t, 'blue', 'green');
  const name = `xdstp://live/${ENDPOINTS}/e`;
  await primary.push(listener('orders'), routes('orders'), eds('orders', name));
  await primary.push(endpoints(name, [blue]));
  await fallback.push(endpoints(name, [green]));
  const load = dial('xds:///orders').startLoad();
  await load.more(1, 'blue');
  await stop(0);
  await load.more(10, 'green');
  t.strictSame(fallback.subscriptions(ListenerType), []);

  // Nothing has changed, so the primary need not say anything.
  await restart(0);
  clock.advance(5000);
  await load.more(10, 'blue');
  await fallback.waitForUnsubscription(EndpointsType, name);
  t.strictSame((await load.stop()).failures, []);
});

testBothVariants(t, 'failure is reported once all servers have failed', async (t, apiType) => {
  const { planes, dial, restart } = await start(t, apiType, 3);
  const [green] = await startBackends(t, 'green');
  await planes[1].push(service('orders', [green]));
  for (const plane of planes) await plane.stop();
  const orders = dial('xds:///orders');
  const { details } = await orders.failure();
  t.match(details, 'All 3 xDS servers have failed');
  for (const { address } of planes) t.match(details, `${address} is unreachable`);

  await restart(1);
  t.equal(await orders.whoAnswers({ waitForReady: true }), 'green');
});

testBothVariants(t, 'a wildcard watch follows the server in use', async (t, apiType) => {
  const { planes, xds, restart, retryUntil } = await start(t, apiType, 2);
  await planes[0].push(cluster('both'), cluster('first'));
  await planes[1].push(cluster('both'), cluster('second'));
  await planes[0].stop();
  const names = new Set();
  const errors = [];
  xds
    .watch(ClusterType, '*')
    .on('update', ({ name }) => names.add(name))
    .on('remove', name => names.delete(name))
    .on('error', error => errors.push(error));
  await until(() => names.size === 2);
  t.strictSame([...names].sort(), ['both', 'second']);
  await restart(0);
  await until(() => names.has('first'));
  await retryUntil(() => planes[1].streamCount === 0);
  t.strictSame([...names].sort(), ['both', 'first']);
  t.strictSame(errors, []);
});

t.test('what only the fallback has goes once the primary has answered for all', async t => {
  const { planes, xds, restart } = await start(t, 'DELTA_GRPC', 2);
  await planes[0].push(cluster('both'));
  await planes[1].push(cluster('both'), cluster('second'));
  await planes[0].stop();
  xds.watch(ClusterType, 'both');
  const second = xds.watch(ClusterType, 'second');
  await once(second, 'update');
  const removal = once(second, 'remove');
  await restart(0);
  t.strictSame(await removal, ['second']);
});

t.test('a returning server does not bring back what it sent before the outage', async t => {
  const { planes, xds, stop, restart, clock } = await start(t, 'DELTA_GRPC', 2, (...all) => ({
    xds_servers: all,
    authorities: { live: { fallback_on_reachability_only: true } },
  }));
  const [name, other] = [`xdstp://live/${CLUSTER}/c`, `xdstp://live/${LISTENER}/l`];
  await planes[0].push(eds(name, 'old'));
  await planes[1].push(eds(name, 'spare'));
  const seen = [];
  xds.watch(ClusterType, name).on('update', ({ discovery }) => seen.push(discovery.name));
  await until(() => seen.length === 1);
  await stop(0);
  await until(() => seen.length === 2);
  await restart(0);
  // The primary answers for another type first.
  await planes[0].push(listener(other));
  await new Promise(resolve => xds.watch(ListenerType, other).on('update', resolve));
  await planes[0].push(eds(name, 'new'));
  clock.advance(5000);
  await until(() => seen.includes('new'));
  t.strictSame(seen, ['old', 'spare', 'new']);
});

t.test('a resource that expires during an outage is fetched from the fallback', async t => {
  const { planes, xds, stop, clock } = await start(t, 'GRPC', 2);
  await planes[0].push(withTtl(eds('orders', 'first'), 60_000));
  await planes[1].push(eds('orders', 'second'));
  const seen = [];
  xds.watch(ClusterType, 'orders').on('update', ({ discovery }) => seen.push(discovery.name));
  await until(() => seen.length === 1);
  await stop(0);
  clock.advance(60_000);
  await until(() => seen.length === 2);
  t.strictSame(seen, ['first', 'second']);
});

testBothVariants(t, 'a past outage is not held against an idle server', async (t, apiType) => {
  const { planes, xds, clock, warnings, server, retryUntil, dial } = await start(t, apiType, 2);
  const [blue] = await startBackends(t, 'blue');
  await planes[1].push(service('orders', [blue]));
  await Promise.all(planes.map(plane => plane.stop()));
  const watch = xds.watch(ClusterType, 'early');
  await once(watch, 'error');
  watch.close();
  await retryUntil(() => (clock.advance(1000), [0, 1].every(i => server(i).state === 'idle')));

  await planes[1].restart();
  t.equal(await dial('xds:///orders').whoAnswers(), 'blue');
  t.equal(warnings.filter(text => text.includes('Falling back')).length, 2, 'both are logged');
});

t.test('the endpoints of a LEDS glob come from the server in use', async t => {
  const { planes, dial, restart } = await start(t, 'DELTA_GRPC', 2);
  const backends = await startBackends(t, 'blue', 'green');
  const leds_cluster_locality_config = { leds_config: { self: {} }, leds_collection_name: 'all/*' };
  const locality = { locality: {}, load_balancing_weight: 1, leds_cluster_locality_config };
  for (const [index, backend] of backends.entries()) {
    const member = { '@type': LbEndpointType.typeUrl, endpoint: { address: socketOf(backend) } };
    await planes[index].push(
      service('orders', []).slice(0, 3),
      endpoints('orders', [], { endpoints: [locality] }),
      withName(member, `all/${backend.name}`),
    );
  }
  await planes[0].stop();
  const orders = dial('xds:///orders');
  t.equal(await orders.whoAnswers(), 'green');
  await restart(0);
  await orders.untilAnswers('blue');
});

t.test(
  'an empty list of scopes is an answer, though there is a server to fall back to',
  async t => {
    const { planes, xds, clock, server } = await start(t, 'GRPC', 2);
    const scope = { '@type': ScopedRouteConfigurationType.typeUrl, name: 'gone' };
    const scoped = listener('orders');
    delete scoped.api_listener.api_listener.rds;
    scoped.api_listener.api_listener.scoped_routes = {
      name: 'tenants',
      scope_key_builder: { fragments: [{ header_value_extractor: { name: 'x-tenant' } }] },
      rds_config_source: { ads: {} },
      scoped_rds: { scoped_rds_config_source: { ads: {} } },
    };
    await planes[0].push(scoped);
    await planes[0].push(scope);
    await planes[0].remove(scope);
    const failure = t.rejects(xds.ready('orders'), { code: 'NO_SCOPE' });
    await until(() => server(0).types.some(({ wildcard, version }) => wildcard && version));
    await clock.advance(100);
    await failure;
  },
);
