'use strict';

const t = require('tap');
const { LbEndpointCollectionType, LbEndpointType } = require('xds-mesh');
const { endpoints, service, withName, withTtl } = require('xds-mesh/testing');
const { startBackends } = require('../support/backend');
const { until } = require('../support/caller');
const { socketOf } = require('../support/clusters');
const { startMesh, testBothVariants } = require('../support/mesh');

const lbEndpoint = backend => ({
  '@type': LbEndpointType.typeUrl,
  endpoint: { address: socketOf(backend) },
});
const member = (zone, backend) => withName(lbEndpoint(backend), `${zone}/${backend.name}`);
const collection = (name, ...backends) =>
  withName(
    {
      '@type': LbEndpointCollectionType.typeUrl,
      entries: backends.map(backend => ({ inline_entry: { resource: lbEndpoint(backend) } })),
    },
    name,
  );

/** An assignment with a locality for each collection. */
const assignment = (...names) =>
  endpoints('orders', [], {
    endpoints: names.map(name => ({
      locality: { zone: name },
      load_balancing_weight: 1,
      leds_cluster_locality_config: { leds_config: { self: {} }, leds_collection_name: name },
    })),
  });

async function serve(t, options, ...resources) {
  const mesh = await startMesh(t, { apiType: 'DELTA_GRPC', ...options });
  await mesh.controlPlane.push(service('orders', []));
  await mesh.controlPlane.push(resources);
  return { ...mesh, caller: mesh.client('orders') };
}

t.test('the endpoints of a glob come and go one at a time', async t => {
  const [a, b, c] = await startBackends(t, 'a', 'b', 'c');
  const resources = [assignment('east/*'), member('east', a), member('east', b), member('west', c)];
  const { caller, controlPlane } = await serve(t, {}, resources);
  await caller.untilAnswers(['a', 'b']);
  await controlPlane.push(member('east', c));
  await controlPlane.remove(member('east', b));
  await caller.untilAnswers('c');
  t.same(await caller.tally(20), { a: 10, c: 10 });
  t.equal(a.connections, 1);

  const { errorDetail } = await controlPlane.push(member('east', { ...a, port: 0 }));
  t.match(errorDetail.message, /LbEndpoint "east\/a": endpoint.address.socket_address.port_value/);
  t.same(await caller.tally(20), { a: 10, c: 10 });

  await controlPlane.remove(member('east', a), member('east', c));
  await caller.untilFails(/Cluster "orders" has no endpoints|"east\/\*" does not exist/);
  await controlPlane.push(member('east', b));
  t.equal(await caller.whoAnswers(), 'b');
});

t.test('an endpoint lapses by its TTL, with the control plane gone', async t => {
  const [a, b] = await startBackends(t, 'a', 'b');
  const resources = [assignment('east/*'), member('east', a), withTtl(member('east', b), 5000)];
  const { caller, controlPlane, clock } = await serve(t, { manualClock: true }, resources);
  await caller.untilAnswers(['a', 'b']);
  await controlPlane.stop();
  clock.advance(5000);
  t.same(await caller.tally(10), { a: 10 });
});

t.test('a new stream learns which members went while it was away', async t => {
  const [a, b] = await startBackends(t, 'a', 'b');
  const resources = [assignment('east/*'), member('east', a), member('east', b)];
  const { caller, controlPlane, resource } = await serve(t, {}, resources);
  await caller.untilAnswers(['a', 'b']);
  await controlPlane.stop();
  await controlPlane.remove(member('east', b));
  await controlPlane.restart();
  await until(() => !resource(LbEndpointType, 'east/b'));
  t.same(await caller.tally(10), { a: 10 });
});

t.test('an empty glob is an empty locality, and a dropped one is forgotten', async t => {
  const [a, b] = await startBackends(t, 'a', 'b');
  const resources = [assignment('east/*', 'west/*'), member('east', a)];
  const { caller, controlPlane, resource } = await serve(t, {}, resources);
  t.same(await caller.tally(10), { a: 10 });
  await controlPlane.push(endpoints('orders', [b]));
  await controlPlane.waitForUnsubscription(LbEndpointType, 'east/*');
  t.same(await caller.tally(10), { b: 10 });
  t.equal(resource(LbEndpointType, 'east/a'), undefined);
});

t.test('a glob can be watched', async t => {
  const [a, b] = await startBackends(t, 'a', 'b');
  const { xds, controlPlane } = await serve(t, {}, member('east', a), member('west', b));
  const events = [];
  xds
    .watch(LbEndpointType, 'east/*')
    .on('update', ({ address }, name) => events.push([name, address]))
    .on('remove', name => events.push([name]));
  await until(() => events.length === 1);
  await controlPlane.remove(member('east', a));
  t.same(events, [['east/a', a.address], ['east/a']]);
});

testBothVariants(t, 'an assignment waits for all its collections', async (t, apiType) => {
  const [a, b, c, d] = await startBackends(t, 'a', 'b', 'c', 'd');
  const { caller, controlPlane } = await serve(t, { apiType }, endpoints('orders', [a]));
  const load = caller.startLoad();
  await load.more(5, 'a');
  await controlPlane.push(collection('east', b), assignment('east', 'west'));
  await controlPlane.waitForSubscription(LbEndpointCollectionType, 'west');
  await load.more(50);
  t.same(Object.keys(load.answers), ['a']);
  await controlPlane.push(collection('west', c, b));
  await Promise.all([load.more(5, 'b'), load.more(5, 'c')]);
  await controlPlane.push(collection('west', d));
  await load.more(5, 'd');
  t.same((await load.stop()).failures, []);
  t.equal(b.connections, 1, 'an address in two collections is one endpoint');
});

t.test('a collection that never comes fails calls by its name', async t => {
  const { caller } = await serve(t, { controlPlane: { reportMissing: true } }, assignment('east'));
  t.match((await caller.failure()).details, 'LbEndpointCollection "east" does not exist');
});
