'use strict';

const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { ClusterType, RouteConfigurationType } = require('xds-mesh');
const { until } = require('../support/caller');
const { TYPES, startIstio } = require('../support/istio');
const { testBothVariants } = require('../support/mesh');
const { any, encode } = require('../support/scripted-server');

/** Moves the clock a second at a time until `condition` holds. */
const tickUntil = (clock, condition) =>
  until(async () => {
    await clock.advance(1000);
    return condition();
  }, String(condition));

/** The details of a call that lacks a resource. The clock moves only once that has been asked for. */
async function failureFor({ istiod, clock }, caller, type, name) {
  const call = caller.call();
  await until(() => istiod.connection?.asked[type]?.has(name), `a request for ${name}`);
  await tickUntil(clock, () => call.settled);
  return (await call).details;
}

testBothVariants(t, "the agent's bootstrap reaches a service by each name", async (t, apiType) => {
  const { istiod, dial, node } = await startIstio(
    t,
    apiType,
    { orders: 'default' },
    {
      edit: ({ xds_servers: [server] }) =>
        (server.server_uri = server.server_uri.replace('/', '//')),
    },
  );
  for (const host of ['orders.shop.svc.cluster.local', 'orders', 'orders.shop']) {
    t.equal(await dial(`${host}:7070`).whoAnswers(), 'orders-v1', host);
  }
  t.match(istiod.connection.node, { id: node.id, metadata: { GENERATOR: 'grpc' } });
  t.equal(istiod.connection.isDelta, apiType === 'DELTA_GRPC');
  t.strictSame(istiod.nacks, []);
});

testBothVariants(t, "a malformed node id fails calls with istiod's reason", async (t, apiType) => {
  const { dial } = await startIstio(t, apiType, {}, { edit: ({ node }) => (node.id = 'web') });
  t.match((await dial('orders:7070').failure()).details, /INVALID_ARGUMENT: missing parts/);
});

testBothVariants(t, 'targets that come and go leave the others updating', async (t, apiType) => {
  const services = { orders: 'default', stock: 'default', billing: 'default' };
  const { istiod, dial } = await startIstio(t, apiType, services);
  const callers = [];
  for (const name of Object.keys(services)) {
    callers.push(dial(`${name}:7070`));
    t.equal(await callers.at(-1).whoAnswers(), `${name}-v1`);
  }
  t.strictSame(istiod.frozen(), []);
  services.orders = 'v2';
  istiod.push();
  await callers[0].untilAnswers('orders-v2');

  callers[2].close();
  await Promise.all([istiod.watching('LDS', 2), istiod.watching('CDS', 2)]);
  t.strictSame(istiod.frozen(), []);
  services.stock = 'v2';
  delete services.orders;
  istiod.push();
  await callers[1].untilAnswers('stock-v2');
  await callers[0].untilFails(/Listener "orders:7070" was removed/);
  t.equal(istiod.wildcards, 0);
});

t.test('without GENERATOR, Delta keeps to the protocol, which freezes a watch', async t => {
  const services = { orders: 'default', stock: 'default' };
  const { istiod, dial } = await startIstio(t, 'DELTA_GRPC', services, {
    edit: ({ node }) => delete node.metadata.GENERATOR,
  });
  await dial('orders:7070').whoAnswers();
  await dial('stock:7070').whoAnswers();
  t.strictSame(istiod.frozen(), ['orders:7070', 'outbound|7070||orders.shop.svc.cluster.local']);
});

testBothVariants(t, 'the last target can be closed and dialled much later', async (t, apiType) => {
  const services = { orders: 'default' };
  const { istiod, xds, dial, clock } = await startIstio(t, apiType, services, {
    manualClock: true,
  });
  // Holds the stream open.
  xds.watch(RouteConfigurationType, 'other');
  const first = dial('orders.shop.svc.cluster.local:7070');
  await first.whoAnswers();
  first.close();
  await Promise.all([istiod.watching('CDS', 0), istiod.watching('EDS', 0)]);
  await clock.advance(120_000);
  t.equal(await dial('orders.shop.svc.cluster.local:7070').whoAnswers(), 'orders-v1');
  t.equal(istiod.connections.length, 1);
  t.equal(istiod.wildcards, 0);
});

t.test('over Delta, a cluster that is dropped and watched at once is sent again', async t => {
  const services = { orders: 'default' };
  const { xds } = await startIstio(t, 'DELTA_GRPC', services, { manualClock: true });
  const watch = () => xds.watch(ClusterType, 'outbound|7070||orders.shop.svc.cluster.local');
  const next = watched => new Promise(resolve => watched.once('update', resolve));
  const first = watch();
  await next(first);
  first.close();
  await Promise.resolve();
  services.orders = 'two-requests';
  t.equal((await next(watch())).maxRequests, 2);
});

testBothVariants(t, 'an unknown service fails calls until it is created', async (t, apiType) => {
  const services = { orders: 'default', stock: 'default' };
  const { istiod, dial, clock } = await startIstio(t, apiType, services, { manualClock: true });
  delete services.stock;
  await dial('orders:7070').whoAnswers();
  const caller = dial('stock:7070');
  const details = await failureFor({ istiod, clock }, caller, 'LDS', 'stock:7070');
  t.match(details, /Listener "stock:7070" .*does not exist/);

  services.stock = 'default';
  istiod.push();
  await tickUntil(clock, () => istiod.frozen().length === 0);
  await caller.untilAnswers('stock-v1');
});

testBothVariants(t, 'a subset that is defined after its route is found', async (t, apiType) => {
  const services = { orders: 'undefined-subset' };
  const { istiod, dial, clock } = await startIstio(t, apiType, services, { manualClock: true });
  const caller = dial('orders:7070');
  const subset = 'outbound|7070|v2|orders.shop.svc.cluster.local';
  const details = await failureFor({ istiod, clock }, caller, 'CDS', subset);
  t.match(details, /Cluster "outbound\|7070\|v2\|orders.*does not exist/);

  services.orders = 'v2';
  istiod.push();
  await tickUntil(clock, () => istiod.frozen().length === 0);
  await caller.untilAnswers('orders-v2');
});

t.test('over Delta, a missing name is asked for less and less often', async t => {
  const { istiod, xds, clock } = await startIstio(t, 'DELTA_GRPC', {}, { manualClock: true });
  xds.watch(ClusterType, 'outbound|80||absent');
  const sent = field => istiod.requests.filter(request => request[field].length > 0);
  for (const [round, seconds] of [1, 2, 4, 8, 16, 30, 30].entries()) {
    await until(() => sent('nonce').length === round + 1);
    await clock.advance(seconds * 1000 - 1);
    // A response is answered after any request that was already due.
    istiod.connection.respond('CDS', ['outbound|80||absent']);
    await until(() => sent('nonce').length === round + 2);
    istiod.requests.pop();
    t.equal(sent('subscribe').length, round + 1, `not before ${seconds} s`);
    await clock.advance(1);
  }
  t.notOk(sent('subscribe').some(request => request.nonce || request.errorDetail));
});

testBothVariants(t, 'a target with no port fails, and the log says why', async (t, apiType) => {
  const services = { orders: 'default' };
  const istio = await startIstio(t, apiType, services, { manualClock: true });
  const { dial, warnings } = istio;
  const details = await failureFor(istio, dial('orders'), 'LDS', 'orders');
  t.match(details, /Listener "orders" .*does not exist/);
  t.match(warnings[0], `add the service's port to "orders"`);
  t.equal(await dial('orders:7070').whoAnswers(), 'orders-v1');
  t.equal(warnings.filter(warning => warning.includes('host:port')).length, 1);
});

t.test('a bad response that arrives after the list is emptied is not NACKed', async t => {
  const { istiod, dial } = await startIstio(t, 'GRPC', { orders: 'default' });
  const caller = dial('orders:7070');
  await caller.whoAnswers();
  caller.close();
  await istiod.watching('RDS', 0);
  const resources = [any(TYPES.RDS, Buffer.from([0xff]))];
  const late = { typeUrl: TYPES.RDS, versionInfo: 'late', nonce: 'late', resources };
  istiod.connection.call.write(encode('envoy.service.discovery.v3.DiscoveryResponse', late));
  await until(() => istiod.requests.some(request => request.nonce === 'late'));
  t.strictSame(istiod.panics, []);
  t.equal(await dial('orders:7070').whoAnswers(), 'orders-v1');
});

t.test('the stand-in records the NACK that would crash istiod', async t => {
  const { istiod, uri, node } = await startIstio(t, 'GRPC', {});
  const client = new grpc.Client(uri, grpc.credentials.createInsecure());
  t.teardown(() => client.close());
  const call = client.makeBidiStreamRequest(
    '/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources',
    request => encode('envoy.service.discovery.v3.DiscoveryRequest', request),
    bytes => bytes,
  );
  call.on('error', () => {});
  call.end({ node: { id: node.id }, typeUrl: TYPES.RDS, errorDetail: { message: 'no' } });
  await until(() => istiod.panics.length > 0);
  t.strictSame(istiod.panics.splice(0), ['a NACK of RDS, which is not watched']);
});

testBothVariants(t, 'a NACK keeps the last good routes and loses no name', async (t, apiType) => {
  const services = { orders: 'default', stock: 'default' };
  const { istiod, dial } = await startIstio(t, apiType, services);
  const orders = dial('orders:7070');
  await orders.whoAnswers();
  services.orders = 'bad-regex';
  istiod.push();
  t.equal(await dial('stock:7070').whoAnswers(), 'stock-v1');
  t.match(await until(() => istiod.nacks[0]), 'safe_regex.regex');
  t.equal(await orders.whoAnswers(), 'orders-v1');

  services.orders = 'v2';
  istiod.push();
  await orders.untilAnswers('orders-v2');
});

testBothVariants(t, 'a connection that reaches its age fails no call', async (t, apiType) => {
  const services = { orders: 'default' };
  const { istiod, dial, warnings } = await startIstio(t, apiType, services, {
    serverOptions: { 'grpc.max_connection_age_ms': 700, 'grpc.max_connection_age_grace_ms': 300 },
  });
  const caller = dial('orders:7070');
  await caller.whoAnswers();
  const load = caller.startLoad({ concurrency: 1 });
  services.orders = 'v2';
  await load.more(1, 'orders-v2');
  t.strictSame((await load.stop()).failures, []);
  t.ok(istiod.connections.length > 1, 'the change came on a new stream');
  t.notMatch(warnings.join(), /ended with|unreachable/);
});
