'use strict';

const { once } = require('node:events');
const fs = require('node:fs');
const net = require('node:net');
const path = require('node:path');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const {
  ClusterType,
  EndpointsType,
  RouteConfigurationType,
  XdsClient,
  register,
} = require('xds-mesh');
const {
  ControlPlane,
  ManualClock,
  cluster,
  endpoints,
  listener,
  routes,
  service,
} = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { createCaller, until } = require('../support/caller');
const { startMesh, testBothVariants } = require('../support/mesh');

const TRUSTED = ['trusted_xds_server'];
const INSECURE = { channel_creds: [{ type: 'insecure' }] };

const targets = addresses => addresses.map(target_uri => ({ google_grpc: { target_uri } }));
const grpcSource = (api_type, ...addresses) => ({
  api_config_source: { api_type, grpc_services: targets(addresses) },
});
const edsFrom = (name, eds_config, more) =>
  cluster(name, { eds_cluster_config: { eds_config }, ...more });
const rdsFrom = (name, config_source) =>
  listener(name, { connectionManager: { rds: { route_config_name: name, config_source } } });
const addressesIn = value => JSON.stringify(value).match(/127\.0\.0\.1:\d+/g);

async function startControlPlane(t, options) {
  const controlPlane = await ControlPlane.start(options);
  t.teardown(() => controlPlane.close());
  return controlPlane;
}

function startClient(t, bootstrap, options) {
  const warnings = [];
  const xds = new XdsClient({
    bootstrap,
    logger: { warn: text => warnings.push(text) },
    ...options,
  });
  t.teardown(() => xds.close());
  register({ client: xds });
  return { xds, warnings };
}

/** Passes connections on to `port`, and counts them. */
async function startRelay(t, port) {
  const relay = { total: 0, sockets: new Set() };
  const server = net.createServer(socket => {
    const onward = net.connect(port, '127.0.0.1');
    relay.total++;
    relay.sockets.add(socket);
    socket.pipe(onward).pipe(socket);
    for (const end of [socket, onward]) {
      end.on('error', () => {});
      end.on('close', () => {
        relay.sockets.delete(socket);
        socket.destroy();
        onward.destroy();
      });
    }
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => {
    for (const socket of relay.sockets) socket.destroy();
    server.close();
  });
  return Object.assign(relay, { address: `127.0.0.1:${server.address().port}` });
}

function writeResources(t, ...resources) {
  const directory = t.testdir({ 'resources.json': JSON.stringify({ resources }) });
  return path.join(fs.realpathSync(directory), 'resources.json');
}

t.test('routes from a file cannot ask for VHDS over a State-of-the-World ADS', async t => {
  const controlPlane = await startControlPlane(t);
  const file = writeResources(t, { ...routes('orders'), vhds: { config_source: { ads: {} } } });
  await controlPlane.push(rdsFrom('orders', { path_config_source: { path: file } }));
  const { xds } = startClient(t, controlPlane.envoyBootstrap({ apiType: 'GRPC' }));
  await t.rejects(xds.ready('orders'), /VHDS works only over DELTA_GRPC/);
});

t.test('an allowed server is as confined as the one that named it', async t => {
  const file = { path_config_source: { path: writeResources(t) } };
  const stranger = await startControlPlane(t);
  const nested = [
    [file, /names a local file/],
    [grpcSource('DELTA_GRPC', stranger.address), /not in the bootstrap's allowed_grpc_services/],
  ];
  for (const [leds_config, problem] of nested) {
    const [ads, allowed] = await Promise.all([startControlPlane(t), startControlPlane(t)]);
    const leds_cluster_locality_config = { leds_config, leds_collection_name: 'orders/*' };
    await allowed.push({
      ...endpoints('orders', []),
      endpoints: [{ locality: {}, load_balancing_weight: 1, leds_cluster_locality_config }],
    });
    await ads.push(edsFrom('orders', grpcSource('GRPC', allowed.address)));
    const { xds, warnings } = startClient(t, {
      xds_servers: [{ server_uri: ads.address, ...INSECURE }],
      allowed_grpc_services: { [allowed.address]: INSECURE },
    });
    await ads.push(listener('orders', { routes: 'orders' }), routes('orders'));
    await t.rejects(xds.ready('orders'));
    t.match(warnings.join(), problem);
    t.same(
      xds.dump().sources.filter(({ kind }) => kind !== 'GRPC'),
      [],
    );
  }
});

t.test('one target mixes ADS, both per-type variants and a file', async t => {
  const { controlPlane, client, xds } = await startMesh(t, { serverFeatures: TRUSTED });
  const other = await startControlPlane(t);
  const relay = await startRelay(t, other.port);
  const [a, b, c] = await Promise.all(['a', 'b', 'c'].map(name => startBackend(t, name)));
  await other.push(
    routes('orders', { a: 1, b: 1, c: 1 }),
    endpoints('a', [a]),
    endpoints('b', [b]),
  );
  await controlPlane.push(
    rdsFrom('orders', grpcSource('GRPC', relay.address)),
    edsFrom('a', grpcSource('DELTA_GRPC', relay.address)),
    edsFrom('b', grpcSource('DELTA_GRPC', relay.address)),
    edsFrom('c', { path_config_source: { path: writeResources(t, endpoints('c', [c])) } }),
  );
  await client.untilAnswers('orders', ['a', 'b', 'c']);

  t.same(
    xds.dump().sources.map(({ kind }) => kind),
    ['GRPC', 'DELTA_GRPC', 'file'],
  );
  t.same(
    [...new Set(other.requests.map(({ method }) => method))],
    ['StreamRoutes', 'DeltaEndpoints'],
  );
  t.equal(other.streamCount, 2, 'equal sources share a stream');
  t.equal(relay.total, 1, 'streams to one server share its connection');
  t.same(controlPlane.subscriptions(EndpointsType), []);
});

testBothVariants(t, '`self` is the source of the resource that says it', async (t, apiType) => {
  const controlPlane = await startControlPlane(t);
  await controlPlane.push(
    rdsFrom('orders', { self: {} }),
    routes('orders'),
    edsFrom('orders', { self: {}, initial_fetch_timeout: '20s' }, { lrs_server: { self: {} } }),
    endpoints('orders', [await startBackend(t, 'blue')]),
  );
  controlPlane.load.ask({ intervalMs: 100 });
  const { xds } = startClient(t, controlPlane.envoyBootstrap({ apiType, ads: false }));
  t.equal(await createCaller(t, 'xds:///orders').whoAnswers(), 'blue');
  t.same(
    xds.dump().sources.map(({ kind }) => kind),
    ['static', apiType],
  );
  await until(() => controlPlane.load.totals('orders').succeeded === 1, 'a load report');
});

t.test('load reports are skipped for a cluster that no gRPC server sent', async t => {
  const controlPlane = await startControlPlane(t, { rest: true });
  await controlPlane.push(edsFrom('orders', { self: {} }, { lrs_server: { self: {} } }));
  const { xds, warnings } = startClient(t, controlPlane.envoyBootstrap({ apiType: 'REST' }));
  const [value] = await once(xds.watch(ClusterType, 'orders'), 'update');
  t.equal(value.loadReporting, undefined);
  t.match(warnings.join('\n'), /"orders" has settings that are skipped: lrs_server/);
});

t.test('a source that nothing names any more is closed and forgotten', async t => {
  const { controlPlane, client, xds } = await startMesh(t, { serverFeatures: TRUSTED });
  const other = await startControlPlane(t);
  const relay = await startRelay(t, other.port);
  const blue = await startBackend(t, 'blue');
  await other.push(endpoints('orders', [blue]));
  await controlPlane.push(service('orders', [blue]));
  await client.whoAnswers('orders');

  for (let round = 1; round <= 20; round++) {
    const source = grpcSource('GRPC', relay.address);
    source.api_config_source.grpc_services[0].initial_metadata = [
      { key: 'token', value: `hush-${round}` },
    ];
    await controlPlane.push(edsFrom('orders', source));
    await other.waitForRequest(({ stream, nonce }) => stream === round && nonce);
    t.equal(await client.whoAnswers('orders'), 'blue');
  }
  await until(() => xds.dump().sources.length === 1 && relay.sockets.size === 1);
  t.notMatch(JSON.stringify(xds.dump()), 'hush');

  await controlPlane.push(cluster('orders'));
  await until(() => xds.dump().sources.length + relay.sockets.size === 0);
  t.equal(
    XdsClient.meshOf(xds).provider.factory.channels.size,
    1,
    'only the ADS channel is remembered',
  );
});

testBothVariants(t, 'grpc_services take turns, and fail only together', async (t, apiType) => {
  const { controlPlane, client, xds } = await startMesh(t, { serverFeatures: TRUSTED });
  const [first, second] = [await startControlPlane(t), await startControlPlane(t)];
  await first.push(endpoints('orders', [await startBackend(t, 'first')]));
  await second.push(endpoints('orders', [await startBackend(t, 'second')]));
  await first.stop();
  await controlPlane.push(
    listener('orders'),
    routes('orders'),
    edsFrom('orders', grpcSource(apiType, first.address, second.address)),
  );
  t.equal(await client.whoAnswers('orders'), 'second', 'the first call does not fail');

  await first.restart();
  await second.stop();
  await client.untilAnswers('orders', 'first');

  await first.stop();
  t.match(await until(() => xds.dump().sources[0].error), /xDS server at 127\.0\.0\.1/);
  t.equal(await client.whoAnswers('orders'), 'first', 'the last good endpoints serve');
});

t.test('a malformed config source is rejected, naming the field', async t => {
  const { controlPlane, xds } = await startMesh(t, { serverFeatures: TRUSTED });
  const api = fields => ({
    api_config_source: {
      api_type: 'GRPC',
      grpc_services: targets([controlPlane.address]),
      ...fields,
    },
  });
  const rest = fields =>
    api({ api_type: 'REST', grpc_services: [], cluster_names: ['a'], ...fields });
  const google = fields =>
    api({ grpc_services: [{ google_grpc: { target_uri: controlPlane.address, ...fields } }] });
  xds.watch(ClusterType, 'orders');
  await controlPlane.waitForSubscription(ClusterType, 'orders');
  for (const [source, problem] of [
    [api({ api_type: undefined }), 'api_type is not set'],
    [api({ api_type: 'AGGREGATED_GRPC' }), 'api_type is AGGREGATED_GRPC'],
    [api({ transport_api_version: 'V2' }), 'transport_api_version is V2'],
    [{ ...api(), resource_api_version: 'V2' }, 'resource_api_version is V2'],
    [{ ...api(), initial_fetch_timeout: '-1s' }, 'initial_fetch_timeout is negative'],
    [api({ grpc_services: [] }), 'grpc_services is required'],
    [api({ grpc_services: [{}] }), 'grpc_services[0] needs `envoy_grpc` or `google_grpc`'],
    [api({ grpc_services: targets(Array(101).fill(controlPlane.address)) }), 'limit of 100'],
    [api({ cluster_names: ['a'] }), 'cluster_names does not go with GRPC'],
    [rest(), 'refresh_delay is required'],
    [rest({ refresh_delay: '1s', request_timeout: '0s' }), 'request_timeout must be above zero'],
    [rest({ refresh_delay: '1s' }), '"a" is not a static cluster'],
    [google({ call_credentials: [{}] }), 'call_credentials is not supported'],
    [google({ channel_credentials: {} }), 'needs `ssl_credentials`'],
    [{ path_config_source: {} }, 'path_config_source.path is required'],
  ]) {
    const { errorDetail } = await controlPlane.push(edsFrom('orders', source));
    t.match(errorDetail?.message, problem);
  }
});

for (const profile of ['grpc', 'envoy']) {
  t.test(`a gRPC bootstrap's server can name no file or other server (${profile})`, async t => {
    const { controlPlane, client, xds } = await startMesh(t, { profile });
    const other = await startControlPlane(t);
    const relay = await startRelay(t, other.port);
    const file = writeResources(t, endpoints('orders', [await startBackend(t, 'file')]));
    await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
    await client.whoAnswers('orders');
    const byCluster = { grpc_services: [{ envoy_grpc: { cluster_name: 'orders' } }] };
    for (const [source, problem] of [
      [{ path: file }, 'trusted_xds_server'],
      [{ path_config_source: { path: file } }, 'trusted_xds_server'],
      [grpcSource('GRPC', relay.address), 'allowed_grpc_services'],
      [grpcSource('DELTA_GRPC', relay.address), 'allowed_grpc_services'],
      [{ api_config_source: { api_type: 'GRPC', ...byCluster } }, 'not a static cluster'],
      [
        { api_config_source: { api_type: 'REST', cluster_names: ['orders'], refresh_delay: '1s' } },
        'not a static cluster',
      ],
    ]) {
      for (const resource of [edsFrom('orders', source), rdsFrom('orders', source)]) {
        t.match((await controlPlane.push(resource)).errorDetail?.message, problem);
      }
    }
    t.equal(await client.whoAnswers('orders'), 'blue');
    t.same(xds.dump().sources, []);
    t.equal(relay.total, 0);
  });
}

t.test('an allowed server can be named, and gains no right to name others', async t => {
  const [controlPlane, allowed] = [await startControlPlane(t), await startControlPlane(t)];
  const relay = await startRelay(t, allowed.port);
  const { xds } = startClient(t, {
    ...controlPlane.bootstrap(),
    allowed_grpc_services: { [allowed.address]: INSECURE },
  });
  await allowed.push(endpoints('orders', [await startBackend(t, 'blue')]));
  await controlPlane.push(
    listener('orders'),
    routes('orders'),
    edsFrom('orders', grpcSource('GRPC', allowed.address)),
  );
  t.equal(await createCaller(t, 'xds:///orders').whoAnswers(), 'blue');

  const smuggled = edsFrom('orders', grpcSource('GRPC', allowed.address, relay.address));
  t.match((await controlPlane.push(smuggled)).errorDetail?.message, 'allowed_grpc_services');
  const leds_cluster_locality_config = {
    leds_config: grpcSource('DELTA_GRPC', relay.address),
    leds_collection_name: 'xdstp://a/envoy.config.endpoint.v3.LbEndpoint/orders/*',
  };
  const onward = {
    ...endpoints('orders', []),
    endpoints: [{ locality: {}, load_balancing_weight: 1, leds_cluster_locality_config }],
  };
  t.match((await allowed.push(onward)).errorDetail?.message, 'allowed_grpc_services');
  t.equal(relay.total, 0);
  t.equal(xds.dump().sources.length, 1);
});

t.test("a server's metadata does not go to a source that it names", async t => {
  const controlPlane = await startControlPlane(t);
  const heard = [];
  const server = new grpc.Server();
  server.register(
    '/envoy.service.endpoint.v3.EndpointDiscoveryService/StreamEndpoints',
    call => heard.push(call.metadata.getMap()),
    Buffer.from,
    Buffer.from,
    'bidi',
  );
  const port = await new Promise(done =>
    server.bindAsync('127.0.0.1:0', grpc.ServerCredentials.createInsecure(), (_, port) =>
      done(port),
    ),
  );
  t.teardown(() => server.forceShutdown());
  const source = grpcSource('GRPC', `127.0.0.1:${port}`);
  source.api_config_source.grpc_services[0].initial_metadata = [{ key: 'X-Own', value: 'yes' }];
  await controlPlane.push(edsFrom('orders', source));
  const bootstrap = controlPlane.envoyBootstrap();
  bootstrap.dynamic_resources.ads_config.grpc_services[0].initial_metadata = [
    { key: 'authorization', value: 'Bearer hush' },
  ];
  startClient(t, bootstrap).xds.watch(EndpointsType, 'orders');
  const metadata = await until(() => heard[0]);
  t.equal(metadata['x-own'], 'yes');
  t.equal(metadata.authorization, undefined);
});

t.test('a watch follows its resource from source to source', async t => {
  const { controlPlane, xds } = await startMesh(t, { serverFeatures: TRUSTED });
  const other = await startControlPlane(t);
  await other.push(endpoints('orders', ['127.0.0.1:2']));
  await controlPlane.push(service('orders', ['127.0.0.1:1']));
  let seen;
  xds.watch(EndpointsType, 'orders').on('update', value => ([seen] = addressesIn(value)));
  xds.watchTarget('orders');
  await until(() => seen === '127.0.0.1:1');

  await controlPlane.push(edsFrom('orders', grpcSource('GRPC', other.address)));
  await until(() => seen === '127.0.0.1:2');
  const late = xds.watch(EndpointsType, 'orders');
  t.same(addressesIn(await once(late, 'update')), ['127.0.0.1:2']);

  await controlPlane.push(cluster('orders'));
  await until(() => seen === '127.0.0.1:1' && other.streamCount === 0);
  t.same(xds.dump().sources, []);
});

t.test('a watch with nowhere to ask says so', async t => {
  const controlPlane = await startControlPlane(t);
  const { xds } = startClient(t, controlPlane.envoyBootstrap({ ads: false }));
  const [error] = await once(xds.watch(RouteConfigurationType, 'stray'), 'error');
  t.match(error, { code: 'NO_SOURCE', message: /"stray" has nowhere to come from.*ads_config/ });
});

for (const [isUp, code] of [
  [true, 'RESOURCE_NOT_FOUND'],
  [false, 'RESOURCE_TIMEOUT'],
]) {
  t.test(`initial_fetch_timeout ends the wait with the server ${isUp ? 'up' : 'down'}`, async t => {
    const options = { serverFeatures: TRUSTED, profile: 'envoy', manualClock: true };
    const { controlPlane, client, xds, clock } = await startMesh(t, options);
    const other = await startControlPlane(t);
    if (!isUp) await other.stop();
    await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
    await client.whoAnswers('orders');
    const source = { ...grpcSource('GRPC', other.address), initial_fetch_timeout: '40s' };
    await controlPlane.push(edsFrom('next', source), routes('orders', 'next'));
    if (isUp) await other.waitForSubscription(EndpointsType, 'next');
    else await until(() => xds.dump().sources[0]?.error);
    const errors = [];
    xds.watch(EndpointsType, 'next').on('error', error => errors.push(error.code));

    clock.advance(39_999);
    t.equal(await client.whoAnswers('orders'), 'blue', 'the old routes serve until then');
    clock.advance(1);
    await until(() => errors.at(-1) === code);
    if (isUp) await client.untilFails('orders', /within 40 s/);
    else t.equal(await client.whoAnswers('orders'), 'blue', 'an outage fails no serving route');

    await other.push(endpoints('next', [await startBackend(t, 'green')]));
    if (!isUp) await other.restart();
    await until(async () => {
      if (other.streamCount === 0) clock.advance(1000);
      return (await client.call('orders')).name === 'green';
    }, 'the late answer to apply');
  });
}

t.test('an initial_fetch_timeout of zero waits for ever', async t => {
  const controlPlane = await startControlPlane(t);
  const clock = new ManualClock();
  await controlPlane.push(
    listener('orders'),
    routes('orders'),
    edsFrom('orders', { ads: {}, initial_fetch_timeout: '0s' }),
  );
  const { xds } = startClient(t, controlPlane.bootstrap(), { profile: 'envoy', clock });
  xds.watchTarget('orders');
  await controlPlane.waitForSubscription(EndpointsType, 'orders');
  clock.advance(3_600_000);
  const { resources } = xds
    .dump()
    .servers[0].types.find(type => type.typeUrl === EndpointsType.typeUrl);
  t.match(resources, [{ state: 'REQUESTED' }]);
});

t.test('under envoy, routes and endpoints that are still named outlive their removal', async t => {
  const { controlPlane, client, warnings } = await startMesh(t, {
    apiType: 'DELTA_GRPC',
    profile: 'envoy',
  });
  await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
  await client.whoAnswers('orders');
  await controlPlane.remove(routes('orders'), endpoints('orders', []));
  t.equal(await client.whoAnswers('orders'), 'blue');
  t.equal(warnings.filter(text => /was removed.*still in use/.test(text)).length, 2);

  await controlPlane.remove(cluster('orders'));
  await client.untilFails('orders', /Cluster "orders" was removed/);
});
