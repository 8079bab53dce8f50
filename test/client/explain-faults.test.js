'use strict';

const grpc = require('@grpc/grpc-js');
const t = require('tap');
const { EndpointsType, ListenerType, XdsChannelCredentials, XdsClient } = require('xds-mesh');
const { cluster, endpoints, listener, route, routes } = require('xds-mesh/testing');
const { service, withTtl } = require('xds-mesh/testing');
const { refusingAddress, startBackend, startSilentListener } = require('../support/backend');
const { until } = require('../support/caller');
const { createAuthority } = require('../support/certificates');
const { aggregate, edsCluster } = require('../support/clusters');
const { startMesh, testBothVariants } = require('../support/mesh');
const { scratch } = require('../support/scratch');

const typed = (type, fields) => ({ '@type': `type.googleapis.com/envoy.${type}`, ...fields });
const linkOf = ({ links }, name) => links.find(link => link.name === name);
const invalid = name => listener(name, { connectionManager: { http_filters: [{ name: 'bare' }] } });

function assertBroken(t, { broken, links }, link, code, message) {
  t.match(broken, { link, code, message, check: /\w/ });
  t.equal(links.find(({ state }) => state === 'broken')?.name, link);
}

function clientOf(t, address, fields) {
  const xds_servers = [{ server_uri: address, channel_creds: [{ type: 'insecure' }] }];
  const xds = new XdsClient({ bootstrap: { xds_servers, ...fields }, logger: { warn() {} } });
  t.teardown(() => xds.close());
  return xds;
}

function tlsSocket(common_tls_context) {
  const type = 'extensions.transport_sockets.tls.v3.UpstreamTlsContext';
  return { transport_socket: { name: 'tls', typed_config: typed(type, { common_tls_context }) } };
}

function withFilter(name, type, fields) {
  const http_filters = [
    { name, typed_config: typed(`extensions.filters.http.${type}`, fields) },
    { name: 'router', typed_config: typed('extensions.filters.http.router.v3.Router') },
  ];
  return { listener: { connectionManager: { http_filters } } };
}

t.test('a control plane that refuses connections breaks the connection', async t => {
  const { address } = await refusingAddress(t);
  const explanation = await clientOf(t, address).explain('orders');
  const message = new RegExp(`${address}.*ECONNREFUSED`);
  assertBroken(t, explanation, 'connection', 'SERVER_UNREACHABLE', message);
  const states = explanation.links.map(({ state }) => state);
  t.strictSame(states, ['ok', 'broken', ...Array(7).fill('unchecked')]);
});

t.test('a control plane that says nothing is named when the wait ends', async t => {
  const { address } = await startSilentListener(t);
  const explanation = await clientOf(t, address).explain('orders', { timeoutMs: 50 });
  assertBroken(t, explanation, 'connection', 'SERVER_UNREACHABLE', address);
});

t.test('a Delta-only control plane is met with the api_type to try', async t => {
  const { xds } = await startMesh(t, { controlPlane: { apiTypes: ['DELTA_GRPC'] } });
  const message = /UNIMPLEMENTED.*"api_type": "DELTA_GRPC"/;
  assertBroken(t, await xds.explain('orders'), 'connection', 'STREAM_FAILED', message);
});

testBothVariants(t, 'a misspelt target names the Listener and the server', async (t, apiType) => {
  const { controlPlane, xds, clock } = await startMesh(t, { apiType, manualClock: true });
  const explaining = xds.explain('ordres');
  await controlPlane.waitForSubscription(ListenerType, 'ordres');
  let explanation;
  void explaining.then(result => (explanation = result));
  await until(() => (clock.advance(15_000), explanation));
  const message = new RegExp(`Listener "ordres".*${controlPlane.address}.*snapshot cache`);
  assertBroken(t, explanation, 'references', 'RESOURCE_NOT_FOUND', message);
  t.equal(linkOf(explanation, 'connection').state, 'ok');
});

t.test('two slashes are explained as an authority', async t => {
  const { xds } = await startMesh(t);
  const message = /"orders" was read as an authority/;
  assertBroken(t, await xds.explain('xds://orders'), 'bootstrap', 'TARGET_INVALID', message);
});

t.test('with no virtual host, the domains on offer are listed', async t => {
  const { controlPlane, xds } = await startMesh(t);
  const virtualHost = { domains: ['shop', '*.shop'] };
  await controlPlane.push(service('orders', [], { routes: { virtualHost } }));
  for (const target of ['orders', 'http://orders']) {
    assertBroken(t, await xds.explain(target), 'route', 'NO_VIRTUAL_HOST', '"shop", "*.shop"');
  }
});

testBothVariants(t, 'a Listener rejected at first sight names its field', async (t, apiType) => {
  const { controlPlane, xds } = await startMesh(t, { apiType });
  await controlPlane.push(invalid('orders'));
  const message = /Listener "orders".*http_filters/;
  assertBroken(t, await xds.explain('orders'), 'ack', 'RESOURCE_INVALID', message);
});

testBothVariants(t, 'a Listener that was removed is named', async (t, apiType) => {
  const serverFeatures = ['fail_on_data_errors'];
  const { controlPlane, xds, client } = await startMesh(t, { apiType, serverFeatures });
  await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
  await client.whoAnswers('orders');
  await controlPlane.remove(listener('orders'));
  const message = /Listener "orders" was removed/;
  assertBroken(t, await xds.explain('orders'), 'references', 'RESOURCE_REMOVED', message);
});

t.test('no endpoints, none healthy and all refusing are told apart', async t => {
  const { controlPlane, xds } = await startMesh(t);
  const [a, b] = [await refusingAddress(t), await refusingAddress(t)];
  await controlPlane.push(
    service('empty', []),
    service('sick', [{ address: a.address, health: 'UNHEALTHY' }]),
    service('down', [a, b]),
  );
  for (const [name, code, message] of [
    ['empty', 'NO_ENDPOINTS', /Cluster "empty" has no endpoints/],
    ['sick', 'NO_HEALTHY_ENDPOINTS', /Cluster "sick".*UNHEALTHY/],
    ['down', 'ENDPOINTS_UNREACHABLE', /Cluster "down".*its 2 endpoints.*ECONNREFUSED/],
  ]) {
    assertBroken(t, await xds.explain(name), 'endpoints', code, message);
  }
  const unprobed = await xds.explain('down', { probe: false });
  t.notOk(unprobed.broken, 'with no probe, nothing is claimed');
  t.match(unprobed.clusters[0].endpoints, [{ state: 'unknown' }, { state: 'unknown' }]);
});

t.test("the process's own connections tell of refusals, with no probe", async t => {
  const { controlPlane, xds, client } = await startMesh(t);
  await controlPlane.push(service('orders', [await refusingAddress(t)]));
  await client.failure('orders');
  const explanation = await xds.explain('orders', { probe: false });
  assertBroken(t, explanation, 'endpoints', 'ENDPOINTS_UNREACHABLE', /ECONNREFUSED/);
});

t.test('a broken cluster of a split is reported with its share', async t => {
  const { controlPlane, xds } = await startMesh(t);
  await controlPlane.push(
    listener('orders'),
    routes('orders', { blue: 9, green: 1 }),
    edsCluster('blue', [await startBackend(t, 'blue')]),
    edsCluster('green', []),
  );
  const { broken, clusters } = await xds.explain('orders');
  t.match(broken, { code: 'NO_ENDPOINTS', message: '"green"', share: 0.1 });
  t.match(clusters, [{ name: 'blue', error: undefined }, { error: { code: 'NO_ENDPOINTS' } }]);
});

t.test('an aggregate that has failed over is a warning, until its last member fails', async t => {
  const { controlPlane, xds } = await startMesh(t);
  const spare = await startBackend(t, 'spare');
  await controlPlane.push(listener('orders'), routes('orders'), aggregate('orders', 'a', 'b'));
  await controlPlane.push(edsCluster('a', [await refusingAddress(t)]), edsCluster('b', [spare]));
  await xds.ready('orders');
  const explanation = await xds.explain('orders');
  t.notOk(explanation.broken);
  t.match(linkOf(explanation, 'endpoints'), { state: 'warning', notes: [/"a" cannot connect/] });
  t.match(explanation.clusters[0].endpoints, [
    { member: 'a', state: 'down', share: 0 },
    { member: 'b', state: 'up', share: 1 },
  ]);
  await controlPlane.push(endpoints('b', []));
  const message = /aggregate cluster "orders".*"a".*"b"/;
  assertBroken(t, await xds.explain('orders'), 'endpoints', 'ENDPOINTS_UNREACHABLE', message);
});

t.test('a rejected update and a lost control plane are warnings while calls go on', async t => {
  const { controlPlane, xds, client } = await startMesh(t);
  const blue = await startBackend(t, 'blue');
  await controlPlane.push(service('orders', [blue], { cluster: { track_timeout_budgets: true } }));
  await client.whoAnswers('orders');
  await controlPlane.push(endpoints('orders', [blue, blue]));
  await controlPlane.stop();
  await until(() => xds.dump().servers[0].error);
  const explanation = await xds.explain('orders');
  t.notOk(explanation.broken);
  t.match(linkOf(explanation, 'ack'), {
    state: 'warning',
    notes: [/lb_endpoints\[1\].*last good version/, /Cluster "orders" has skipped settings/],
  });
  t.match(linkOf(explanation, 'connection'), { state: 'warning', notes: [/last sent is in use/] });
});

t.test('a TTL is noted, and its expiry breaks the version', async t => {
  const { controlPlane, xds, client, clock } = await startMesh(t, { manualClock: true });
  const [a, b, c, assignment] = service('orders', [await startBackend(t, 'blue')]);
  await controlPlane.push(a, b, c, withTtl(assignment, 30_000));
  await client.whoAnswers('orders');
  t.match(linkOf(await xds.explain('orders'), 'version').notes, [/expires in 30 s/]);
  clock.advance(30_000);
  assertBroken(t, await xds.explain('orders'), 'version', 'RESOURCE_EXPIRED', /TTL of 30 s/);
});

t.test('an abort or a close ends the wait, and names what had not come', async t => {
  const { controlPlane, xds } = await startMesh(t, { manualClock: true });
  await controlPlane.push(listener('orders'), routes('orders'), cluster('orders'));
  const controller = new AbortController();
  const explaining = xds.explain('orders', { signal: controller.signal });
  await controlPlane.waitForSubscription(EndpointsType, 'orders');
  controller.abort();
  assertBroken(t, await explaining, 'references', 'WAIT_ABORTED', 'ClusterLoadAssignment "orders"');
  await controlPlane.waitForUnsubscription(EndpointsType, 'orders');

  const cut = xds.explain('orders');
  await controlPlane.waitForSubscription(EndpointsType, 'orders');
  await xds.close();
  assertBroken(t, await cut, 'connection', 'CLIENT_CLOSED', /closed/);
  assertBroken(t, await xds.explain('orders'), 'connection', 'CLIENT_CLOSED', /closed/);
});

t.test('certificates that are missing break the identity', async t => {
  const { controlPlane } = await startMesh(t);
  const config = { ca_certificate_file: scratch(t)('absent.pem') };
  const certificate_providers = { mesh: { plugin_name: 'file_watcher', config } };
  const xds = clientOf(t, controlPlane.address, { certificate_providers });
  const validation_context = { ca_certificate_provider_instance: { instance_name: 'mesh' } };
  const overrides = { cluster: tlsSocket({ validation_context }) };
  await controlPlane.push(service('orders', [await startBackend(t, 'blue')], overrides));
  assertBroken(t, await xds.explain('orders'), 'identity', 'CERTIFICATE_UNAVAILABLE', 'absent.pem');
});

t.test('failing handshakes break the identity, and the key stays out of it', async t => {
  const { controlPlane, xds, dial } = await startMesh(t);
  const ca = createAuthority();
  const { cert, key } = ca.issue({ uri: ['spiffe://shop/web'] });
  const secured = tlsSocket({
    tls_certificates: [
      { certificate_chain: { inline_string: cert }, private_key: { inline_string: key } },
    ],
    validation_context: { trusted_ca: { inline_string: ca.cert } },
  });
  await controlPlane.push(
    service('orders', [await startBackend(t, 'plain')], { cluster: secured }),
  );
  t.match(linkOf(await xds.explain('orders'), 'identity').summary, 'no handshake was tried');
  const credentials = new XdsChannelCredentials(grpc.credentials.createInsecure());
  await dial('orders', { credentials }).failure();
  const explanation = await xds.explain('orders');
  assertBroken(t, explanation, 'identity', 'HANDSHAKE_FAILED', /Cluster "orders".*plaintext/);
  t.notMatch(JSON.stringify(explanation), key.split('\n')[1]);
});

t.test('drops, limits and filters break the policy only if they refuse everything', async t => {
  const { controlPlane, xds } = await startMesh(t);
  const blue = [await startBackend(t, 'blue')];
  const drops = numerator => ({
    endpoints: { policy: { drop_overloads: [{ category: 'lb', drop_percentage: { numerator } }] } },
  });
  const aborts = numerator =>
    withFilter('chaos', 'fault.v3.HTTPFault', {
      abort: { grpc_status: 14, percentage: { numerator } },
    });
  await controlPlane.push(
    service('dropped', blue, drops(100)),
    service('thinned', blue, drops(25)),
    service('aborted', blue, aborts(100)),
    service('flaky', blue, aborts(5)),
    service('full', blue, { cluster: { circuit_breakers: { thresholds: [{ max_requests: 0 }] } } }),
  );
  assertBroken(t, await xds.explain('dropped'), 'policy', 'DROPPED', '"lb"');
  assertBroken(t, await xds.explain('aborted'), 'policy', 'FILTER_FAILED', /"chaos".*UNAVAILABLE/);
  assertBroken(t, await xds.explain('full'), 'policy', 'CIRCUIT_OPEN', 'max_requests is 0');
  const thinned = await xds.explain('thinned');
  t.match(linkOf(thinned, 'policy'), { state: 'warning', notes: [/drops 25%/] });
  t.equal(thinned.clusters[0].endpoints[0].share, 0.75);
  const flaky = await xds.explain('flaky');
  t.match(linkOf(flaky, 'policy'), { state: 'warning', notes: [/"chaos" refuses 5%/] });
});

t.test('a fraction that no later route takes is reported with its share', async t => {
  const { controlPlane, xds } = await startMesh(t);
  await controlPlane.push(service('orders', [await startBackend(t, 'blue')]));
  const match = { prefix: '', runtime_fraction: { default_value: { numerator: 75 } } };
  await controlPlane.push(routes('orders', [route('orders', { match })]));
  t.match((await xds.explain('orders')).broken, { link: 'route', code: 'NO_ROUTE', share: 0.25 });
});
