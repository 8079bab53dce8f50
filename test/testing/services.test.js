const { status } = require('@grpc/grpc-js');
const t = require('tap');
const { XdsClient, register } = require('xds-mesh');
const {
  ControlPlane,
  cluster,
  endpoints,
  listener,
  routes,
  withName,
  withTtl,
} = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { createCaller } = require('../support/caller');
const { openStream } = require('./raw-client');

const CDS = cluster('any')['@type'];
const VHDS = 'type.googleapis.com/envoy.config.route.v3.VirtualHost';
const LEDS = 'type.googleapis.com/envoy.config.endpoint.v3.LbEndpoint';
const changesOf = responses => responses.map(({ names, removed }) => [names, removed]);

async function start(t, options) {
  const controlPlane = await ControlPlane.start(options);
  t.teardown(() => controlPlane.close());
  return controlPlane;
}

/** Makes a change, and returns what the stream was sent. */
function sentFor(stream, change) {
  change.catch(() => {});
  return stream.drain().then(changesOf);
}

t.test("a type's own service needs no type URL, and refuses another's", async t => {
  const controlPlane = await start(t);
  await controlPlane.push(cluster('a'));
  for (const [apiType, method] of Object.entries({
    GRPC: 'StreamClusters',
    DELTA_GRPC: 'DeltaClusters',
  })) {
    const path = `/envoy.service.cluster.v3.ClusterDiscoveryService/${method}`;
    const stream = openStream(t, controlPlane, apiType, path);
    stream.send({});
    t.hasStrict(await stream.next(), { typeUrl: CDS, names: ['a'] });
    t.hasStrict(controlPlane.requests.at(-1), { method, typeUrl: CDS });
    stream.send({ typeUrl: VHDS });
    t.match(await stream.status, { code: status.INVALID_ARGUMENT, details: /serves only/ });
  }
});

t.test('REST answers 304 until the resources or the names change', async t => {
  const controlPlane = await start(t, { rest: true });
  await controlPlane.push(cluster('a'), withTtl(cluster('b'), 1000));
  const poll = (body, path = 'clusters') =>
    fetch(`http://127.0.0.1:${controlPlane.restPort}/v3/discovery:${path}`, {
      method: 'POST',
      headers: { connection: 'close' },
      body: JSON.stringify(body),
    });
  const { version_info, resources } = await (await poll({ resource_names: ['a'] })).json();
  t.strictSame(resources, [cluster('a')]);
  const again = { version_info, resource_names: ['a'] };
  t.equal((await poll(again)).status, 304);
  const more = await (await poll({ version_info, resource_names: ['a', 'b'] })).json();
  t.match(more.resources[1], { name: 'b', ttl: '1.000s', resource: cluster('b') });

  await controlPlane.restart();
  await controlPlane.push(cluster('a', { connect_timeout: '2s' }));
  t.equal((await poll(again)).status, 200);
  t.equal((await poll({ nonsense: 1 })).status, 400);
  t.equal((await poll({}, 'nothing')).status, 404);
  await controlPlane.push({ typeUrl: CDS, name: 'a', bytes: Buffer.alloc(1) });
  t.match(await (await poll({})).text(), /pushed as bytes/);
});

t.test('a virtual host with aliases waits to be asked for', async t => {
  const controlPlane = await start(t);
  const host = name => ({ '@type': VHDS, name, domains: [name] });
  const shop = withName(host('main/shop'), 'main/shop', ['main/orders']);
  await controlPlane.push(host('main/base'), shop);
  const stream = openStream(t, controlPlane, 'DELTA_GRPC');
  t.strictSame(changesOf(await stream.ask({ typeUrl: VHDS })), [[['main/base'], []]]);

  const signal = AbortSignal.timeout(1);
  await t.rejects(controlPlane.waitForSubscription(VHDS, 'main/unknown', { signal }));
  const removal = controlPlane.remove(host('main/base'));
  t.strictSame(await sentFor(stream, removal), [[[], ['main/base']]]);

  const resourceNamesSubscribe = ['main/orders', 'main/unknown'];
  const [{ resources }] = await stream.ask({ typeUrl: VHDS, resourceNamesSubscribe });
  t.strictSame(
    resources.map(({ name, bytes }) => [name, bytes !== undefined]),
    [
      ['main/shop', true],
      ['main/unknown', false],
    ],
  );
  t.strictSame(await sentFor(stream, controlPlane.push(shop)), [[['main/shop'], []]]);
  t.strictSame(await sentFor(stream, controlPlane.remove(shop)), [[[], ['main/shop']]]);
});

t.test('a glob covers the members of its collection, and is removed if it has none', async t => {
  const controlPlane = await start(t);
  const member = name => withTtl(withName({ '@type': LEDS }, name), 1000);
  await controlPlane.push(['near/a', 'near/deeper/b', 'other/c'].map(member));
  const stream = openStream(t, controlPlane, 'DELTA_GRPC');
  const first = await stream.ask({ typeUrl: LEDS, resourceNamesSubscribe: ['near/*', 'far/*'] });
  t.strictSame(changesOf(first), [[['near/a'], ['far/*']]]);
  const pushed = controlPlane.push(member('far/d'), member('other/e'));
  t.strictSame(await sentFor(stream, pushed), [[['far/d'], []]]);
  t.strictSame(await sentFor(stream, controlPlane.heartbeat()), [[['near/a', 'far/d'], []]]);
});

for (const [options, method] of [
  [{}, 'StreamAggregatedResources'],
  [{ apiType: 'DELTA_GRPC', ads: false }, 'DeltaListeners'],
  [{ apiType: 'REST' }, '/v3/discovery:listeners'],
]) {
  t.test(`envoyBootstrap(${JSON.stringify(options)}) leads a client here`, async t => {
    const controlPlane = await start(t, { rest: true });
    await controlPlane.push(
      listener('orders', { routes: routes('orders') }),
      cluster('orders', { eds_cluster_config: { eds_config: { self: {} } } }),
      endpoints('orders', [await startBackend(t, 'blue')]),
    );
    const client = new XdsClient({ bootstrap: controlPlane.envoyBootstrap(options) });
    t.teardown(() => client.close());
    register({ client });
    t.equal(await createCaller(t, 'xds:///orders').whoAnswers(), 'blue');
    t.ok(controlPlane.requests.some(request => request.method === method));
  });
}

t.test('a bootstrap for REST is refused unless REST is served', async t => {
  const controlPlane = await start(t);
  t.throws(() => controlPlane.envoyBootstrap({ apiType: 'REST' }), /rest: true/);
});
