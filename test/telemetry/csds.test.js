'use strict';

const { once } = require('node:events');
const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { ClusterType, EndpointsType, ListenerType, XdsClient, register } = require('xds-mesh');
const { ControlPlane, cluster, service } = require('xds-mesh/testing');
const { startBackend } = require('../support/backend');
const { createCaller, until } = require('../support/caller');
const { decode, encode, startCsds } = require('../support/csds');
const { startMesh, testBothVariants } = require('../support/mesh');
const { createServer } = require('../support/xds-server');

const CLUSTER = 'envoy.config.cluster.v3.Cluster';
const label = ({ type_url, name }) => `${type_url.split('.').at(-1)} ${name}`;
const chain = name =>
  ['Listener', 'RouteConfiguration', 'Cluster', 'ClusterLoadAssignment'].map(k => `${k} ${name}`);
const byScope = ({ config }) =>
  Object.fromEntries(config.map(c => [c.client_scope, (c.generic_xds_configs ?? []).map(label)]));
const find = ({ config }, wanted) =>
  config.flatMap(each => each.generic_xds_configs ?? []).find(each => label(each) === wanted);
const msOf = ({ seconds, nanos = 0 }) => seconds * 1000 + nanos / 1e6;

testBothVariants(t, 'each target has a config with its own resources', async (t, apiType) => {
  const { controlPlane, xds, client, received } = await startMesh(t, { apiType });
  const csds = await startCsds(t);
  t.same(byScope(await csds.fetch()), { '#client': [] }, 'an idle client is still listed');

  const blue = await startBackend(t, 'blue');
  const before = Date.now();
  await controlPlane.push(service('orders', [blue]), service('users', [blue]), cluster('spare'));
  await client.whoAnswers('orders');
  await xds.ready('users');
  xds.watch(ClusterType, 'spare');
  await received(ClusterType, 'spare');

  const response = await csds.fetch();
  t.same(byScope(response), {
    'xds:///orders': chain('orders'),
    'xds:///users': chain('users'),
    '#client': ['Cluster spare'],
  });
  t.match(response.config[0].node, { id: xds.dump().node.id, user_agent_name: 'xds-mesh' });
  const orders = find(response, 'Cluster orders');
  t.match(orders, { client_status: 'ACKED', version_info: /./, error_state: undefined });
  t.ok(msOf(orders.last_updated) >= before && msOf(orders.last_updated) <= Date.now());
  t.match(decode(CLUSTER, orders.xds_config.value), { name: 'orders', type: 'EDS' });

  const bare = find(await csds.fetch({ exclude_resource_contents: true }), 'Cluster orders');
  t.match(bare, { client_status: 'ACKED', xds_config: undefined });
});

testBothVariants(t, 'a rejection shows beside the resource in use', async (t, apiType) => {
  const { controlPlane, xds, resource } = await startMesh(t, { apiType });
  const csds = await startCsds(t);
  await controlPlane.push(service('orders', ['127.0.0.1:1']));
  await xds.ready('orders');
  const good = find(await csds.fetch(), 'Cluster orders');

  await controlPlane.push(cluster('orders', { lb_policy: 'CLUSTER_PROVIDED' }));
  const { error_state: failure, ...rest } = find(await csds.fetch(), 'Cluster orders');
  t.same(rest, { ...good, client_status: 'NACKED' });
  t.match(failure.details, 'lb_policy');
  t.not(failure.version_info, good.version_info);
  t.equal(resource(ClusterType, 'orders').rejectedVersion, failure.version_info);
  t.ok(msOf(failure.last_update_attempt) >= msOf(good.last_updated));

  await controlPlane.push(cluster('orders'));
  const mended = find(await csds.fetch(), 'Cluster orders');
  t.match(mended, { client_status: 'ACKED', error_state: undefined });
});

t.test('a resource that has not come is REQUESTED, and then DOES_NOT_EXIST', async t => {
  const { controlPlane, xds, clock, resource } = await startMesh(t, { manualClock: true });
  const csds = await startCsds(t);
  await controlPlane.push(service('orders', []).slice(0, 3));
  xds.watchTarget('orders');
  await until(() => controlPlane.subscriptions(EndpointsType).length, 'the request');
  t.same(byScope(await csds.fetch()), { 'xds:///orders': chain('orders') });
  const state = async () => find(await csds.fetch(), 'ClusterLoadAssignment orders');
  t.match(await state(), { client_status: 'REQUESTED', xds_config: undefined });
  await clock.advance(15_000);
  await until(() => resource(EndpointsType, 'orders').error, 'the wait to end');
  t.match(await state(), { client_status: 'DOES_NOT_EXIST', error_state: { details: /orders/ } });
});

t.test('a resource with nothing to hide goes out byte for byte', async t => {
  const { controlPlane, xds, received } = await startMesh(t);
  const bytes = encode(CLUSTER, {
    name: 'orders',
    type: 'EDS',
    eds_cluster_config: { eds_config: { ads: {} }, service_name: 'größe' },
    alt_stat_name: 'orders-stats',
    cleanup_interval: { seconds: 90 },
    respect_dns_ttl: true,
    upstream_connection_options: { tcp_keepalive: { keepalive_time: { value: 300 } } },
  });
  await controlPlane.push({ typeUrl: ClusterType.typeUrl, name: 'orders', bytes });
  xds.watch(ClusterType, 'orders');
  await received(ClusterType, 'orders');
  const { xds_config } = find(await (await startCsds(t)).fetch(), 'Cluster orders');
  t.same(xds_config, { type_url: ClusterType.typeUrl, value: bytes });
});

t.test('a stream answers every request, and both methods refuse node matchers', async t => {
  await startMesh(t);
  const csds = await startCsds(t);
  const stream = csds.stream();
  for (let i = 0; i < 3; i++) stream.write({});
  stream.end();
  t.same((await stream.toArray()).map(byScope), Array(3).fill({ '#client': [] }));

  const request = { node_matchers: [{}] };
  await t.rejects(csds.fetch(request), { code: grpc.status.INVALID_ARGUMENT });
  const refused = csds.stream();
  refused.write(request);
  const [error] = await once(refused.resume(), 'error');
  t.match(error, { code: grpc.status.INVALID_ARGUMENT, details: /node_matchers/ });
});

t.test('every open client that is registered or in use is listed', async t => {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
  const bootstrap = id => ({ ...controlPlane.bootstrap(), node: { id } });
  const [earlier, later, unused] = ['earlier', 'later', 'unused'].map(
    id => new XdsClient({ bootstrap: bootstrap(id) }),
  );
  t.teardown(() => Promise.all([earlier, later, unused].map(xds => xds.close())));
  register({ client: earlier });
  await createCaller(t, 'xds:///orders').whoAnswers();
  register({ client: later });
  const csds = await startCsds(t);
  const ids = async () => (await csds.fetch()).config.map(({ node }) => node.id).sort();
  t.same(await ids(), ['earlier', 'later']);
  await earlier.close();
  t.same(await ids(), ['later']);
});

t.test("a server's Listener is under #server", async t => {
  const { controlPlane, xds } = await startMesh(t);
  register();
  await createServer(t, { controlPlane }, { client: xds }).bind();
  const [name] = controlPlane.subscriptions(ListenerType);
  t.same(byScope(await (await startCsds(t)).fetch()), { '#server': [`Listener ${name}`] });
});

t.test("the environment's client is listed once a channel has made it", async t => {
  const controlPlane = await ControlPlane.start();
  t.teardown(() => controlPlane.close());
  await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
  process.env.GRPC_XDS_BOOTSTRAP_CONFIG = JSON.stringify(controlPlane.bootstrap());
  t.teardown(() => delete process.env.GRPC_XDS_BOOTSTRAP_CONFIG);
  register();
  const csds = await startCsds(t);
  t.same(byScope(await csds.fetch()), {});
  await createCaller(t, 'xds:///orders').whoAnswers();
  t.same(byScope(await csds.fetch()), { 'xds:///orders': chain('orders') });
});
