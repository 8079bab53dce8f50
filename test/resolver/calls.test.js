'use strict';

const t = require('tap');
const { status } = require('@grpc/grpc-js');
const { RouteConfigurationType } = require('xds-mesh');
const { endpoints, route, routes, service } = require('xds-mesh/testing');
const { accept } = require('../routing/filter-configs');
const { startBackend } = require('../support/backend');
const { startMesh, testBothVariants } = require('../support/mesh');

const QUICK = { base_interval: '0.001s' };

async function start(t, apiType, channelOptions) {
  const mesh = await startMesh(t, { apiType });
  const blue = await startBackend(t, 'blue');
  await mesh.controlPlane.push(service('orders', [blue]));
  const caller = mesh.dial('orders', { channelOptions });
  await caller.whoAnswers();
  const set = (...resources) => accept(mesh.controlPlane, ...resources);
  const nack = async resource => (await mesh.controlPlane.push(resource)).errorDetail?.message;
  /** How many times a call is sent while the backend fails with `code`. */
  const attempts = async (code, options) => {
    const before = blue.calls.length;
    blue.failWith(code);
    await caller.failure(options);
    blue.succeed();
    return blue.calls.length - before;
  };
  return { ...mesh, blue, caller, set, nack, attempts };
}

const retrying = (own, hosts) =>
  routes('orders', [route('orders', { action: { retry_policy: own } })], {
    virtualHost: { retry_policy: hosts },
  });

testBothVariants(
  t,
  'a route retries the statuses that it lists, and no others',
  async (t, apiType) => {
    const { set, attempts } = await start(t, apiType);
    const names = [
      'cancelled',
      'deadline-exceeded',
      'internal',
      'resource-exhausted',
      'unavailable',
    ];
    const codes = names.map(name => status[name.toUpperCase().replace('-', '_')]);
    for (const [index, name] of names.entries()) {
      await set(retrying({ retry_on: `5xx, ${name.toUpperCase()}`, retry_back_off: QUICK }));
      const counts = [];
      for (const code of [...codes, status.UNKNOWN]) counts.push(await attempts(code));
      t.same(counts, [1, 1, 1, 1, 1, 1].with(index, 2), name);
    }
  },
);

testBothVariants(
  t,
  "a route's policy replaces its virtual host's, up to five attempts",
  async (t, apiType) => {
    const { set, attempts } = await start(t, apiType);
    const policy = (num_retries, retry_on = 'unavailable') => ({
      retry_on,
      num_retries,
      retry_back_off: QUICK,
    });
    for (const [own, hosts, expected] of [
      [undefined, undefined, 1],
      [undefined, policy(3), 4],
      [policy(2), policy(3), 3],
      [policy(2, '5xx'), policy(3), 1],
      [policy(2 ** 32 - 1), undefined, 5],
    ]) {
      await set(retrying(own, hosts));
      t.equal(await attempts(status.UNAVAILABLE), expected, JSON.stringify({ own, hosts }));
    }
  },
);

testBothVariants(t, "Istio's default policy hides a failing endpoint", async (t, apiType) => {
  const { blue, caller, set } = await start(t, apiType);
  const green = await startBackend(t, 'green');
  await set(
    endpoints('orders', [blue, green]),
    retrying({
      retry_on: 'connect-failure,refused-stream,unavailable,cancelled,retriable-status-codes',
      num_retries: 2,
      retry_host_predicate: [{ name: 'envoy.retry_host_predicates.previous_hosts' }],
      host_selection_retry_max_attempts: 5,
    }),
  );
  await caller.untilAnswers(['blue', 'green']);
  blue.failWith(status.UNAVAILABLE);
  for (let i = 0; i < 3; i++) t.equal(await caller.whoAnswers(), 'green');
  t.equal(green.lastCall.metadata['grpc-previous-rpc-attempts'], '1');
});

t.test('the shortest and the longest backoffs are both kept to', async t => {
  const { set, attempts } = await start(t);
  const backingOff = base_interval =>
    retrying({ retry_on: 'unavailable', retry_back_off: { base_interval } });
  await set(backingOff('0.000000100s'));
  t.equal(await attempts(status.UNAVAILABLE), 2);
  await set(backingOff('315576000000s'));
  t.ok(
    (await attempts(status.UNAVAILABLE, { timeoutMs: 200 })) <= 1,
    'it does not overflow to none',
  );
});

t.test('a channel or a backend can refuse retries', async t => {
  const policy = retrying({ retry_on: 'unavailable' });
  const disabled = await start(t, undefined, { 'grpc.enable_retries': 0 });
  await disabled.set(policy);
  t.equal(await disabled.attempts(status.UNAVAILABLE), 1);
  const { blue, set, attempts } = await start(t);
  await set(policy);
  blue.setTrailers({ 'grpc-retry-pushback-ms': '-1' });
  t.equal(await attempts(status.UNAVAILABLE), 1);
});

t.test('an invalid retry policy is rejected by its field', async t => {
  const { nack } = await start(t);
  for (const [policy, pattern] of [
    [{ num_retries: 0 }, /retry_policy\.num_retries must be at least 1/],
    [{ retry_back_off: {} }, /retry_back_off\.base_interval is required/],
    [{ retry_back_off: { base_interval: '0s' } }, /base_interval must be above zero/],
    [{ retry_back_off: { base_interval: '-1s' } }, /base_interval is negative/],
    [{ retry_back_off: { ...QUICK, max_interval: '0s' } }, /max_interval must be above zero/],
    [{ retry_back_off: { base_interval: '2s', max_interval: '1s' } }, /max_interval is less/],
  ]) {
    t.match(await nack(retrying(policy)), pattern);
    t.match(await nack(retrying(undefined, policy)), pattern);
  }
});

testBothVariants(t, 'a route that needs an optional plugin is passed over', async (t, apiType) => {
  const { caller, set, nack, resource } = await start(t, apiType);
  const extension = { name: 'rls', typed_config: { '@type': 'type.googleapis.com/acme.Lookup' } };
  const using = (action, ...cluster_specifier_plugins) =>
    routes('orders', [{ match: { prefix: '' }, route: action }, route('orders')], {
      cluster_specifier_plugins,
    });
  const named = { cluster_specifier_plugin: 'rls' };
  await set(using(named, { extension, is_optional: true }));
  t.equal(await caller.whoAnswers(), 'blue');
  t.match(resource(RouteConfigurationType, 'orders').skipped, [/cluster_specifier_plugin$/]);
  await set(using({ inline_cluster_specifier_plugin: { extension } }));
  t.match((await caller.failure()).details, 'inline_cluster_specifier_plugin');
  await set(using({ inline_cluster_specifier_plugin: { extension, is_optional: true } }));
  t.equal(await caller.whoAnswers(), 'blue');
  t.match(await nack(using(named, { extension })), /plugins\[0\] .*acme\.Lookup.*is_optional/);
  t.match(await nack(using(named)), /"rls", which is not declared/);
});

testBothVariants(t, "percent escapes in a target's name are decoded, once", async (t, apiType) => {
  const { controlPlane, client } = await startMesh(t, { apiType });
  const blue = await startBackend(t, 'blue');
  for (const [written, name] of [
    ['shop%2Fcaf%C3%A9%20x', 'shop/café x'],
    ['a%2541', 'a%41'],
    ['100%', '100%'],
    ['orders%3A80', 'orders:80'],
  ]) {
    await controlPlane.push(
      service(name, [blue], { routes: { virtualHost: { domains: [name] } } }),
    );
    t.equal(await client.whoAnswers(written), 'blue', written);
  }
  t.equal(blue.lastCall.authority, 'orders:80');
});
